"""A hole's text and an anchor's are right under any tokenizer."""

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from anchordlm import Anchor, AnchorError, Decoding, Hole, denoise, load_backbone
from anchordlm.backbones.codec import Codec

SPECIAL = ["[UNK]", "[MASK]", "[SEP]"]
WORDS = ["1", "they", "were", "play", "ball", "ing", "."]


def wrapped(tokenizer):
    names = dict(zip(("unk_token", "mask_token", "sep_token"), SPECIAL, strict=True))
    return Codec(PreTrainedTokenizerFast(tokenizer_object=tokenizer, **names), 99)


def wordpiece():
    tokenizer = Tokenizer(models.WordPiece({word: at for at, word in enumerate([*SPECIAL, *WORDS, "##ing"])}))
    tokenizer.normalizer, tokenizer.decoder = normalizers.BertNormalizer(), decoders.WordPiece()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return wrapped(tokenizer), {" play": "play", "ing": "##ing"}


def sentencepiece():
    pieces = [*SPECIAL, *(f"▁{word}" for word in WORDS[:-1]), "▁", "ing", "."]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.normalizer = normalizers.Strip(left=False)
    return wrapped(tokenizer), {" play": "▁play", "ing": "ing"}


@pytest.fixture(params=[wordpiece, sentencepiece])
def words(request):
    return request.param()


@pytest.mark.parametrize(
    ("prefix", "filled", "suffix", "whole"),
    [
        ("they were", [" play"], ".", "they were play."),
        ("they were play", ["ing"], " ball", "they were playing ball"),
        ("they were ", [" play", "ing"], "ball", "they were playing ball"),
        ("they were", [" play"], "1", "they were play 1"),
        ("", [" play"], " ball", "play ball"),
    ],
)
def test_a_filled_hole_is_the_whole_less_what_was_given(words, prefix, filled, suffix, whole):
    codec, tokens = words
    ids = codec.tokenizer.convert_tokens_to_ids([tokens[piece] for piece in filled])
    canvas = codec.canvas(Hole(prefix, suffix, len(ids)), 9)
    assert prefix + codec.text(canvas, ids) + suffix == whole == codec.decode([*canvas.before, *ids, *canvas.after])
    assert codec.pieces(ids, follows_text=True) == filled


@pytest.mark.parametrize(
    ("anchors", "message"),
    [
        ([Anchor(" 🦒", 0)], "would turn"),
        ([Anchor("Play", 0)], "would turn"),
        ([Anchor("ing", 1), Anchor("play", 0)], "would put a space between"),
    ],
)
def test_an_anchor_that_would_not_appear_as_given_is_refused(words, anchors, message):
    with pytest.raises(AnchorError, match=message):
        words[0].pin(anchors, 4)
    assert words[0].decode(words[0].pin([Anchor("play", 0), Anchor(" ball", 1)], 2)) == "play ball"


def test_an_anchor_after_the_end_token_is_reported_as_cut_off(model_folder):
    backbone = load_backbone(model_folder("bert"), "cpu")
    backbone.model.get_output_embeddings().bias.data[backbone.codec.end_id] = 99
    first, late = Anchor("x", 0), Anchor("n", 5)
    (rollout,) = denoise(backbone, ["a"], Decoding(length=8), [[first, late]])
    assert (rollout.text, rollout.anchors, rollout.cut_off) == ("x", [first], [late])


@pytest.mark.hub
@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "FacebookAI/xlm-roberta-base"])
def test_real_tokenizers_that_drop_spaces(name):
    backbone = load_backbone(name, "cpu")
    (filled,) = denoise(backbone, [Hole("The capital of Italy is", ".", 1)])
    assert filled.text.lower() == " rome"
    with pytest.raises(AnchorError):
        backbone.codec.pin([Anchor(" 🦒", 0)], 4)
