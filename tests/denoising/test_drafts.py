"""A draft on the canvas: only its gaps change, and their predictions are those of a plain forward pass."""

import random
import re
from copy import copy
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from anchordlm import Decoding, Hole, Task, denoise, revise
from anchordlm.backbones.codec import Codec
from anchordlm.core.canvas import Gap
from anchordlm.denoising.drafts import Draft, denoise_gaps, predict_gaps
from anchordlm.policy.reviser.policy import ReviserPolicy
from anchordlm.policy.settings import PolicySettings

CODE = "def add(a, b):\n    return a + b\n"
TEXTS = [
    CODE,
    "def f(x):\r\n\tif x:\r\n\t\treturn 'é中文🦒'  # e\u0301\r\n\treturn 0",
    "Here it is:\n\n```python\ndef f(x):\n    return [x]\n```\nIt's done.<end>",
    "  They were playing ball, weren't they?  ",
    "中文中文 ",
    " \n",
    "",
]
FAMILIES = ["llada", "llada_moe", "dream", "dreamon", "a2d_qwen3", "llada2", "sdar", "sdar_moe", "stable_diffcoder"]
FAMILIES += ["nemotron"]
SPECIAL = {"unk_token": "[UNK]", "mask_token": "[MASK]", "sep_token": "[SEP]"}


def trained_tokenizer(kind):
    """Each is small enough for the tiny backbone's embeddings. The byte-level one has tokens that cut characters."""
    options = {"special_tokens": [*SPECIAL.values()], "show_progress": False}
    if kind == "bytes":
        alphabet = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        spelled = [alphabet.pre_tokenize_str(text)[0][0] for text in ("".join(TEXTS) + "1#", "中文")]
        merges = [(spelled[1][2], spelled[1][3]), ("d", "e"), ("de", "f")]
        tokens = [*SPECIAL.values(), *sorted(set(spelled[0])), *map("".join, merges)]
        tokenizer = Tokenizer(models.BPE({token: at for at, token in enumerate(tokens)}, merges, unk_token="[UNK]"))
        tokenizer.pre_tokenizer, tokenizer.decoder = alphabet, decoders.ByteLevel()
    elif kind == "wordpiece":
        letters = sorted(set("abcdefghijklmnopqrstuvwxyz01():,+"))
        tokens = [*SPECIAL.values(), "def", "return", "play", "##ing", *letters, *(f"##{each}" for each in letters)]
        tokenizer = Tokenizer(models.WordPiece({token: at for at, token in enumerate(tokens)}))
        tokenizer.normalizer, tokenizer.decoder = normalizers.BertNormalizer(), decoders.WordPiece()
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    else:
        tokenizer = Tokenizer(models.BPE(unk_token="[UNK]"))
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        tokenizer.train_from_iterator([*TEXTS[:4], "1"], trainers.BpeTrainer(vocab_size=100, **options))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **SPECIAL)


@pytest.fixture(scope="module", params=["bytes", "wordpiece", "sentencepiece"])
def any_tokens(request, backbone):
    return replace(backbone, codec=Codec(trained_tokenizer(request.param), 400))


def random_gaps(text, rng):
    cuts = sorted(rng.choices(range(len(text) + 1), k=2 * rng.randint(1, 3)))
    cuts[-1] = rng.choice([cuts[-1], len(text)])
    return [Gap(start, end, rng.choice([0, 1, 2, 7])) for start, end in zip(cuts[::2], cuts[1::2], strict=True)]


def assert_only_the_gaps_changed(text, gaps, revised):
    ends = [0, *(at for gap in gaps for at in gap[:2]), len(text)]
    kept = [text[start:end] for start, end in zip(ends[::2], ends[1::2], strict=True)]
    between = [".*" if gap.length else "" for gap in gaps]
    pattern = "".join(re.escape(span) + gap for span, gap in zip(kept, [*between, ""], strict=True))
    assert re.fullmatch(pattern, revised, re.DOTALL), (text, gaps, revised)
    return kept


def test_text_outside_the_gaps_stays_byte_for_byte(any_tokens):
    rng, codec = random.Random(0), any_tokens.codec
    drafts = [Draft(codec, prompt, text) for text in TEXTS for prompt in ("play", Hole("a = ", "\nb", 3))]
    rows = [(draft, random_gaps(draft.text, rng)) for draft in drafts for _ in range(8)]
    rollouts = denoise_gaps(any_tokens, rows, Decoding(steps=2, temperature=1), range(len(rows)), None)
    for (draft, gaps), rollout in zip(rows, rollouts, strict=True):
        kept = assert_only_the_gaps_changed(draft.text, gaps, rollout.text)
        assert [anchor.text for anchor in rollout.anchors] == list(filter(None, kept))
        assert len(rollout.set_at) == len(rollout.token_ids)
        assert bool(rollout.forward_passes) == any(gap.length for gap in gaps)
    assert sum(rollout.text != draft.text for (draft, _), rollout in zip(rows, rollouts, strict=True)) > 80


@pytest.mark.parametrize("language", ["python", "text"])
def test_a_reviser_changes_only_its_gaps_in_any_text(any_tokens, language):
    menu = ["deletions", "words", "lengths", "lines", "tails"]
    settings = PolicySettings(kind="reviser", reviser={"menu": menu})
    policy = ReviserPolicy.new(settings, any_tokens, Decoding(length=8, steps=1))
    policy.network.rule[0] = -99  # so that it doesn't keep a sound draft
    tasks = [Task(f"{text}", "play", draft=text, language=language) for text in TEXTS]
    tasks.append(Task("hole", "<hole>", draft="a + 1", hole=Hole("a = 0\nb = ", "\n", 3), language=language))
    for task, rollout in zip(tasks, revise(any_tokens, tasks, policy, tries=2), strict=True):
        texts = [*(revision.draft for revision in rollout.revisions), rollout.text]
        assert texts[0] == task.draft
        for revision, after in zip(rollout.revisions, texts[1:], strict=True):
            assert_only_the_gaps_changed(revision.draft, revision.gaps, after)


def test_the_tokens_of_any_span_spell_it_even_where_a_token_cuts_a_character(backbone):
    for codec in (backbone.codec, Codec(trained_tokenizer("bytes"), 400)):
        for text in TEXTS[1], TEXTS[4]:
            draft = Draft(codec, "", text)
            for start in range(len(text) + 1):
                for end in (start, min(start + 1, len(text)), min(start + 3, len(text)), len(text)):
                    assert codec.decode(draft.tokens(start, end)) == text[start:end]


def test_a_filling_has_no_space_that_only_the_tokenizer_adds(any_tokens):
    draft, ids = Draft(any_tokens.codec, "", CODE), any_tokens.codec.encode("a")
    after_indent, after_word = Gap(19, 25, 1), Gap(25, 27, 1)
    assert draft.filling(after_indent, ids) == draft.filling(Gap(0, 3, 1), ids) == "a"
    assert draft.filling(after_word, ids) == (" a" if any_tokens.codec.adds_space else "a")


def test_the_sampler_fills_a_gap_as_it_fills_a_hole_and_a_tail_as_it_ends_a_response(backbone):
    draft, decoding = Draft(backbone.codec, "x:", CODE), Decoding(length=5, steps=3)
    rows = [(draft, [Gap(8, 12, 5)]), (draft, [Gap(8, len(CODE), 5)])]
    hole, tail = denoise(backbone, [Hole(f"x:{CODE[:8]}", CODE[12:], 5), f"x:{CODE[:8]}"], decoding)
    revised = denoise_gaps(backbone, rows, decoding, [0, 0], None)
    assert [each.text for each in revised] == [CODE[:8] + hole.text + CODE[12:], CODE[:8] + tail.text]
    assert revised[0].forward_passes == 3 and revised[0].flops == hole.flops


@pytest.mark.parametrize("family", ["modernbert", *FAMILIES])
def test_every_masked_family_predicts_gaps_as_a_whole_pass_does_and_fills_them(conformance, backbone, family):
    backbone = backbone if family == "modernbert" else conformance(family)
    codec, rows = backbone.codec, [[Gap(4, 7, 1), Gap(9, 9, 2), Gap(11, 12, 0), Gap(28, 29, 4)], [Gap(0, 3, 2)]]
    draft = Draft(codec, "x:", CODE)
    for gaps, predictions in zip(rows, predict_gaps(backbone, [(draft, gaps) for gaps in rows]), strict=True):
        ids = list(codec.canvas("x:", 1).before)
        for earlier, gap in pairwise([Gap(0, 0, 0), *gaps]):
            ids += codec.encode(CODE[earlier.end : gap.start]) + [codec.mask_id] * gap.length
        ids = torch.tensor([*ids, *codec.encode(CODE[gaps[-1].end :]), *draft.closing])
        if codec.causal_context:  # it reads all before the first mask from left to right, and `logits` doesn't
            canvas, pins = draft.start(gaps)
            assert [*canvas.before, *(codec.mask_id if pin is None else pin for pin in pins)] == ids.tolist()[
                : -len(canvas.after)
            ]
            continue
        logits = backbone.logits(ids[None])[0, ids == codec.mask_id].clone()
        expected = backbone.writable(logits, torch.ones(len(logits), dtype=torch.bool)).log_softmax(-1)
        for gap, rows_of_gap in zip(gaps, expected.split([gap.length for gap in gaps]), strict=True):
            found, own = predictions[gap], draft.ids[: gap.length]
            torch.testing.assert_close(found.log_probs, rows_of_gap.gather(1, found.tokens), atol=1e-4, rtol=0)
            torch.testing.assert_close(found.log_probs[:, 0], rows_of_gap.amax(-1), atol=1e-4, rtol=0)
            entropy = torch.distributions.Categorical(logits=rows_of_gap).entropy() if gap.length else found.entropy
            torch.testing.assert_close(found.entropy, entropy, atol=1e-4, rtol=0)
            total = rows_of_gap[range(gap.length), own].sum().item()
            assert found.log_prob(own) == pytest.approx(max(total, -30), abs=1e-3)

    rows.append([Gap(2, 3, 1), Gap(20, len(CODE), 11)])  # more blocks than steps
    decoding = Decoding(length=8, steps=2, block=codec.block or 4).over(backbone.decoding)
    rollouts = denoise_gaps(backbone, [(draft, gaps) for gaps in rows], decoding, [0] * 3, None)
    for gaps, rollout in zip(rows, rollouts, strict=True):
        assert_only_the_gaps_changed(CODE, gaps, rollout.text)
        assert rollout.text != CODE
    (revised,) = revise(backbone, [Task("t", "x:", draft=CODE, examples="assert add(9, 4) == 9")], tries=60)
    assert revised.text.endswith("return a\n")


def test_gaps_that_outgrow_the_context_lose_the_far_ends_or_take_more_passes(backbone):
    codec = copy(backbone.codec)
    draft = Draft(codec, "x:", CODE)
    codec.context = draft.size
    longer = [Gap(at, at, 9) for at in (1, 10, 20, 30)]
    parts = draft.split(longer)
    assert [gap for part in parts for gap in part] == longer and len(parts) > 1
    for gaps in parts:
        canvas, pins = draft.start(gaps)
        assert canvas.size == codec.context and canvas.before and pins.count(None) == 9 * len(gaps)


def test_packed_groups_stay_apart_and_those_with_no_room_are_left_out(backbone):
    draft = Draft(backbone.codec, "", "0123456789" * 2)
    groups = [[Gap(at, at + 1, 2)] for at in (9, 0, 3, 4, 15)]
    assert [[gap.start for gap in row] for row in draft.pack(groups, 4)] == [[0, 9, 15], [3], [4]]
    assert [[gap.start for gap in row] for row in draft.pack(groups, 4, most=2)] == [[0, 9, 15], [3]]
