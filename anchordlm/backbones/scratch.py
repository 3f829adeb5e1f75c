"""Small tokenizers and models with random weights, for `model: scratch`."""

from collections.abc import Iterable

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, ModernBertConfig, PreTrainedConfig, PreTrainedTokenizerFast

from anchordlm.backbones.settings import Size

# A line break with its indent (escaped, in an anchor), a word, a run of punctuation, or any one character.
_PIECES = r'(\n|\\n) *| ?\w+| ?"| ?[^\s\w"\\]+|[\s\S]'
_CONTEXT = 32_768  # positions are rotary, so this costs nothing


def train_tokenizer(texts: Iterable[str], size: Size) -> PreTrainedTokenizerFast:
    """Train a byte-level BPE tokenizer, which can spell any text."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_PIECES), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size.vocabulary,
        special_tokens=["<pad>", "<end>", "<mask>", "<answer>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        eos_token="<end>",
        mask_token="<mask>",
        model_max_length=_CONTEXT,
        chat_template="{% for message in messages %}{{ message.content }}{% endfor %}<answer>",
    )


def backbone_config(size: Size, tokenizer: PreTrainedTokenizerFast) -> ModernBertConfig:
    """Return a masked LM's config. A first layer with a local `window` helps it learn to copy from its prompt."""
    local = {"local_attention": 2 * size.window, "local_rope_theta": 100.0} if size.window and size.layers > 1 else {}
    return ModernBertConfig.from_dict(
        {
            **shape(size, tokenizer),
            **local,
            "layer_types": ["sliding_attention" if local else "full_attention"]
            + ["full_attention"] * (size.layers - 1),
            "global_rope_theta": 1000.0,
            "initializer_range": size.width**-0.5,
            "cls_token_id": None,
            "sep_token_id": None,
        }
    )


def decoder_config(kind: str, size: Size, tokenizer: PreTrainedTokenizerFast, **more: object) -> PreTrainedConfig:
    heads = {"num_key_value_heads": size.heads, "head_dim": size.width // size.heads}
    return AutoConfig.for_model(kind, **shape(size, tokenizer), **heads, tie_word_embeddings=True, **more)


def reasoner_config(size: Size, tokenizer: PreTrainedTokenizerFast) -> PreTrainedConfig:
    """Return the config of a causal LM that looks facts up in its prompt. Slow rotation lets it match far words."""
    first = "sliding_attention" if size.window and size.layers > 1 else "full_attention"
    local = {"use_sliding_window": True, "sliding_window": size.window} if first == "sliding_attention" else {}
    layers = [first] + ["full_attention"] * (size.layers - 1)
    start = {"initializer_range": size.width**-0.5, "rope_theta": 100_000.0}
    return decoder_config("qwen3", size, tokenizer, layer_types=layers, **local, **start)


def shape(size: Size, tokenizer: PreTrainedTokenizerFast) -> dict[str, object]:
    return {
        "vocab_size": len(tokenizer),
        "hidden_size": size.width,
        "intermediate_size": 2 * size.width,
        "num_hidden_layers": size.layers,
        "num_attention_heads": size.heads,
        "max_position_embeddings": _CONTEXT,
        "pad_token_id": tokenizer.pad_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "bos_token_id": None,
    }
