"""A family says how to run a group of checkpoints on a stock transformers class. No code from the hub is run.

**No published diffusion LM has been run here on its real weights**, so run `anchordlm verify` first. Each family was
checked in some of these ways:

- *Logits* or *samples*: on a tiny random checkpoint in float32, ours match those of the makers' code.
- *Layout*: we gave a tiny checkpoint the family's config and name, and checked that it loads and attends as described.
- *Files*: a published checkpoint's config, tensor names, size, special tokens and chat template were checked.

A masked LM needs no family. ModernBERT and roberta-base were run on their real weights.

The family is recognised from config.json. Where configs are alike, the name of the repository or folder decides, so set
`backbone.family` if you rename one.

With *shifted logits*, the output at position i - 1 predicts token i.

In a family that runs *in blocks*, a token sees only its own block and earlier ones. **So an anchor can't steer earlier
blocks**, and neither can the text after a hole.
`train-backbone` can't train a family that runs in blocks.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from anchordlm.core.decoding import Decoding
from anchordlm.utils.errors import InputError, suggest
from anchordlm.utils.plugins import import_object, lasting_name_of

Config = dict[str, Any]
_NAMELESS = re.compile(r"snapshots|[0-9a-f]{40}|checkpoint-\w+")  # folders that take their parent's name
_CHATML = (
    "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content | trim }}\n<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{{ '' }}"
)
CAUSAL = "causal"
"""Any causal LM, which `finetune` converts into a diffusion LM. It gains a mask token and has shifted logits."""

_QWEN_ENDS = ("<|im_end|>", "<|endoftext|>")


@dataclass(frozen=True)
class Family:
    """Describes how to run a group of checkpoints on a stock transformers class.

    Name your own as `backbone.family=file.py:object`, or register it in the entry point group `anchordlm.families`.

    Attributes:
        name: The family's name.
        stock_type: The transformers `model_type` that runs it, such as `llama`.
        model_type: The `model_type` in its config.json. Without one, the family must be chosen by name.
        named: A regular expression for telling apart families with one `model_type`. It is searched for in the hub id
            or folder name, and in the config's `architectures`.
        config: A function from its config.json to the stock config's fields.
        requires: Values that its config must have, because the stock class can't vary them.
        keys: Renamings of its tensors, from regular expression to replacement.
        fused_qkv: If one tensor holds the query, key and value weights, its name after `keys` has renamed it.
        tokenizer: The tokenizer class, if there is no tokenizer.json.
        mask_token: The mask token or its id, if the files don't declare it.
        end_tokens: Further tokens that end a response.
        filler: The token that pads a response, if it isn't the end-of-text token.
        shift: Whether the output at position i - 1 predicts token i.
        block: The size of its attention blocks. Attention is full within a block and causal between blocks.
        causal_context: Whether the prompt and finished blocks attend causally, as in Nemotron.
        expand_token: The token that becomes two masks. It turns on DreamOn's rules.
        framed: Whether to add start and end tokens around the text.
        context: Its true context length, if the config overstates it.
        chat: Whether prompts go through the chat template.
        template: A chat template, for a tokenizer that has none.
        thinking: Whether the template's `enable_thinking` stays on.
        decoding: The recommended `Decoding`.
        diffusion: Your own noise process, as a subclass of `Diffusion` or `file.py:Class`.
    """

    name: str
    stock_type: str
    # How its checkpoints are recognised.
    model_type: str | None = None
    named: str = ""
    # How they are read.
    config: Callable[[Config], Config] = dict
    requires: Mapping[str, Any] = field(default_factory=dict)
    keys: Mapping[str, str] = field(default_factory=dict)
    fused_qkv: str | None = None
    tokenizer: str = "PreTrainedTokenizerFast"
    # How they are run.
    mask_token: str | int | None = None
    end_tokens: tuple[str, ...] = ()
    filler: str | None = None
    shift: bool = False
    block: int | None = None
    causal_context: bool = False
    expand_token: str | None = None
    framed: bool = False
    context: int | None = None
    chat: bool = True
    template: str | None = None
    thinking: bool = False
    decoding: Decoding = field(default_factory=Decoding)
    diffusion: type | str | None = None

    def __post_init__(self) -> None:
        if self.causal_context and (self.shift or not self.block):
            raise InputError(f"The family {self.name} has causal_context, so give it a block and no shift.")
        if isinstance(self.diffusion, str) and ":" not in self.diffusion:
            raise InputError(f"The diffusion of the family {self.name} must be a class, or file.py:Class.")

    @property
    def diffusion_name(self) -> str | None:
        """A name by which its own noise process, if it has one, can be imported from any folder."""
        if not isinstance(self.diffusion, str):
            return lasting_name_of(self.diffusion) if self.diffusion else None
        source, _, name = self.diffusion.rpartition(":")
        return f"{Path(source).resolve()}:{name}" if source.endswith(".py") else self.diffusion

    def recognises(self, config: Config, name: str) -> bool:
        parts = Path(name).resolve().parts if Path(name).is_dir() else [name]
        label = next((part for part in reversed(parts) if not _NAMELESS.fullmatch(part)), "")
        clues = " ".join([label, *(config.get("architectures") or [])])
        return self.model_type == config.get("model_type", "") and bool(re.search(self.named, clues, re.IGNORECASE))

    def rename(self, key: str) -> str:
        """Return the stock name of a published tensor or module."""
        for pattern, replacement in self.keys.items():
            key = re.sub(pattern, replacement, key)
        return key


def _llada(published: Config) -> Config:
    return {
        "hidden_size": published["d_model"],
        "num_hidden_layers": published["n_layers"],
        "num_attention_heads": published["n_heads"],
        "num_key_value_heads": published.get("n_kv_heads") or published["n_heads"],
        "intermediate_size": published.get("mlp_hidden_size") or published["mlp_ratio"] * published["d_model"],
        "vocab_size": published.get("embedding_size") or published["vocab_size"],
        "max_position_embeddings": published["max_sequence_length"],
        "tie_word_embeddings": published["weight_tying"],
        **{key: published[key] for key in ("rms_norm_eps", "rope_theta")},
    }


def _llada_moe(published: Config) -> Config:
    if not all(published.get("moe_layer_freq") or [1]):
        raise InputError("It has dense layers between its experts (moe_layer_freq), which isn't supported.")
    normalised = bool(published.get("norm_topk_prob"))
    return {**published, "moe_intermediate_size": published["expert_intermediate_size"], "norm_topk_prob": normalised}


def _llada2_2(_published: Config) -> Config:
    raise InputError(
        "LLaDA2.2 isn't supported: it routes experts by block (expert_capacity), which no stock class does, and it "
        "inserts and deletes tokens. Use LLaDA2.1."
    )


def _llada2(published: Config) -> Config:
    if published.get("expert_capacity"):
        return _llada2_2(published)
    experts = {"n_routed_experts": published["num_experts"], "n_shared_experts": published["num_shared_experts"]}
    return {**published, **experts, "use_qk_norm": published.get("use_qk_norm", True), "norm_topk_prob": True}


LLADA = Family(
    "llada",
    "llama",
    model_type="llada",
    config=_llada,
    requires={
        **{"block_type": "llama", "activation_type": "silu", "layer_norm_type": "rms"},
        **{"rope": True, "block_group_size": 1, "clip_qkv": None, "multi_query_attention": None},
        **dict.fromkeys(["alibi", "include_bias", "include_qkv_bias", "attention_layer_norm"], False),
        **dict.fromkeys(["input_emb_norm", "scale_logits"], False),
    },
    keys={
        r"^model\.transformer\.ff_out": "lm_head",
        r"transformer\.wte": "embed_tokens",
        r"transformer\.ln_f": "norm",
        r"transformer\.blocks": "layers",
        r"\.attn_norm": ".input_layernorm",
        r"\.ff_norm": ".post_attention_layernorm",
        **{rf"(?<=\d)\.{name}_proj": f".self_attn.{name}_proj" for name in "qkv"},
        r"\.attn_out": ".self_attn.o_proj",
        r"\.ff_proj": ".mlp.gate_proj",
        r"(?<=\d)\.up_proj": ".mlp.up_proj",
        r"\.ff_out": ".mlp.down_proj",
    },
    mask_token="<|mdm_mask|>",
    end_tokens=("<|eot_id|>",),
    decoding=Decoding(length=256, block=32),
)
"""LLaDA-8B and LLaDA-1.5, run as Llama with full attention. Verified: logits, samples and files (but not the
vocabulary).

In bfloat16 the results differ slightly, because the makers compute rotary embeddings in float32.
"""

ILLADA = Family(
    "illada",
    "llama",
    model_type="illada",
    requires={"layer_norm_eps": None},  # a value would turn its RMSNorm into LayerNorm
    mask_token=5,  # <[MASK]>, which neither its config nor its tokenizer declares
    decoding=Decoding(length=256, block=32),
)
"""iLLaDA-8B, run as Llama with full attention. Verified: layout only.

Its files were not seen. The details come from its makers' README and from other projects, which also report that its
template refuses system messages.
"""

LLADA_MOE = Family(
    "llada_moe",
    "qwen3_moe",
    model_type="llada",
    named="LLaDAMoE",
    config=_llada_moe,
    requires={
        **{"qk_layernorm": True, "partial_rotary_factor": 1, "routed_scaling_factor": 1, "clip_qkv": None},
        **{"moe_router_enable_expert_bias": False, "shared_expert_intermediate_size": None},
        "moe_router_score_function": "softmax",
    },
    mask_token="<|mask|>",
    end_tokens=("<|role_end|>",),
    decoding=Decoding(length=256, block=64),
)
"""LLaDA-MoE, run as Qwen3Moe with full attention. Verified: logits."""

LLADA2 = Family(
    "llada2",
    "glm4_moe",
    model_type="llada2_moe",
    config=_llada2,
    requires={"use_bias": False, "use_qkv_bias": False, "norm_head": False, "score_function": "sigmoid"},
    keys={
        r"\.word_embeddings": ".embed_tokens",
        r"\.attention\.dense": ".self_attn.o_proj",
        r"\.attention\.query_layernorm": ".self_attn.q_norm",
        r"\.attention\.key_layernorm": ".self_attn.k_norm",
        r"\.attention\.query_key_value": ".self_attn.query_key_value",
        r"\.gate\.expert_bias": ".gate.e_score_correction_bias",
    },
    fused_qkv="self_attn.query_key_value.weight",
    mask_token="<|mask|>",
    end_tokens=("<|role_end|>",),
    block=32,
    decoding=Decoding(length=256, block=32),
)
"""LLaDA2.0, run as Glm4Moe in blocks of 32. Verified: logits, and files except the vocabulary and token ids.

`llada2_1` is LLaDA2.1, which also edits tokens that it has set. Its default thresholds are those of its makers'
"quality mode". Its samples match a copy of their sampler. Anchors are never edited. LLaDA2.2 is refused, because no
stock class routes experts by block.
"""

DREAM = Family(
    "dream",
    "qwen2",
    model_type="Dream",
    tokenizer="Qwen2Tokenizer",
    mask_token="<|mask|>",
    end_tokens=(*_QWEN_ENDS, "<|dlm_pad|>"),
    shift=True,
    decoding=Decoding(length=256, order="entropy", schedule="proportional", tempered=True),
)
"""Dream-Coder and DiffuCoder, run as Qwen2 with full attention and shifted logits. Verified: logits and samples.

`dream_v0` is Dream-v0, with a context of 2,048. Its files were checked too. `diffucoder_chat` runs DiffuCoder's
Instruct and cpGRPO checkpoints, which get a chat template if they have none.
"""

OPEN_DCODER = Family(
    "open_dcoder",
    "qwen2",
    model_type="qwen2",  # so only its name tells it from a causal model
    named="open.?dcoder",
    tokenizer="Qwen2Tokenizer",
    mask_token="<M>",
    end_tokens=_QWEN_ENDS,
    shift=True,
    chat=False,
    decoding=Decoding(length=128),
)
"""Open-dCoder, run as Qwen2 with full attention, shifted logits and no chat template. Verified: layout only."""

A2D_QWEN2 = replace(
    OPEN_DCODER,
    name="a2d_qwen2",
    model_type="a2d-qwen2",
    named="",
    mask_token="<|mask|>",
    shift=False,
    chat=True,
    decoding=Decoding(length=256),
)
"""The mdlm version of dllm-hub's Qwen2.5-Coder, run as Qwen2 with full attention. Verified: layout only.

`a2d_qwen2_block` is the bd3lm version, in blocks of 32. It has not been run.
"""

A2D_QWEN3 = replace(A2D_QWEN2, name="a2d_qwen3", stock_type="qwen3", model_type="a2d-qwen3")
"""The mdlm version of dllm-hub's Qwen3, run as Qwen3 with full attention. Verified: logits.

`a2d_qwen3_block` is the bd3lm version, in blocks of 32. Only its layout was verified.
"""

SDAR = replace(
    A2D_QWEN3,
    name="sdar",
    model_type="sdar",
    requires={"block_size": 4},
    mask_token=151669,  # its files give this token two names
    block=4,
    thinking=True,  # its template is Qwen3's, and its makers never turn that off
    decoding=Decoding(length=256, block=4),
)
"""SDAR and TraDo, run as Qwen3 in blocks of 4. Verified: logits, samples and SDAR's files.

`sdar_b8`, `sdar_b16`, `sdar_b32` and `sdar_b64` have larger blocks. Only their layout was verified.
"""

SDAR_MOE = replace(SDAR, name="sdar_moe", stock_type="qwen3_moe", model_type="sdar_moe")
"""SDAR with experts, run as Qwen3Moe in blocks of 4. Verified: logits and samples.

`sdar_moe_b8` to `sdar_moe_b64` have larger blocks. Only their layout was verified.
"""

STABLE_DIFFCODER = Family(
    "stable_diffcoder",
    "llama",
    model_type="llama",
    named="Stable.?DiffCoder",
    mask_token=5,
    block=4,
    context=8192,
    decoding=Decoding(length=256, block=4),
)
"""Stable-DiffCoder, run as Llama in blocks of 4. Verified: logits and samples, against a copy of its makers' code."""

NEMOTRON = Family(
    "nemotron",
    "ministral3",
    model_type="nemotron_labs_diffusion",
    requires={"dlm_paradigm": "bidirectional", "block_size": 32, "sliding_window": None},
    keys={r"^encoder\.": "model.", r"^diffusion_head": "lm_head"},
    end_tokens=("<|im_end|>",),
    block=32,
    causal_context=True,
    decoding=Decoding(length=256, block=32),
)
"""Nemotron-Labs-Diffusion, run as Ministral3. Verified: samples, with a copy of its makers' sampler run on Ministral3.

It reads the prompt and finished blocks causally. Only the block being filled, of up to 32 tokens, attends both ways.
Each block's first token is predicted causally, in a step of its own. That step is skipped if the block holds an anchor
or the text after a hole, or if the block gets only one step.
"""

DREAMON = replace(
    DREAM,
    name="dreamon",
    named="DreamOn",
    expand_token="<|expand|>",
    framed=True,
    context=2048,
    chat=False,
    decoding=Decoding(order="entropy", tempered=True, resize=4),
)
"""DreamOn, run like `dream` with a context of 2,048 and no chat template. Verified: logits and samples.

It grows and shrinks a hole of unknown length while filling it, unless a policy has chosen the length. Anchors move with
the tokens around them. To shrink a hole, its makers' sampler deletes all masks to the right. Ours deletes them only up
to the next anchor.
"""


def _in_blocks(family: Family, suffix: str, named: str, size: int) -> Family:
    """Return the family's variant that was trained with blocks of `size`. Only a checkpoint's name tells it apart."""
    decoding = Decoding(length=256, block=size)
    return replace(family, name=f"{family.name}_{suffix}", named=named, requires={}, block=size, decoding=decoding)


# The first that recognises a checkpoint is used.
FAMILIES = [
    LLADA_MOE,
    LLADA,
    ILLADA,
    replace(LLADA2, name="llada2_2", named=r"LLaDA.?2[._]2(?!\d)", config=_llada2_2),
    replace(  # its makers' quality mode
        LLADA2,
        name="llada2_1",
        named=r"LLaDA.?2[._]1(?!\d)",
        decoding=Decoding(length=256, block=32, threshold=0.7, edit_threshold=0.5),
    ),
    LLADA2,
    DREAMON,
    replace(
        DREAM, name="diffucoder_chat", named="DiffuCoder.*(cpGRPO|Instruct)", template=_CHATML, filler="<|dlm_pad|>"
    ),
    replace(DREAM, name="dream_v0", named="Dream-v0", context=2048),
    DREAM,
    OPEN_DCODER,
    *(_in_blocks(family, "block", "bd3lm", 32) for family in (A2D_QWEN2, A2D_QWEN3)),
    A2D_QWEN2,
    A2D_QWEN3,
    *(
        _in_blocks(family, f"b{size}", rf"[-_]b{size}(?![a-z\d])", size)
        for family in (SDAR, SDAR_MOE)
        for size in (8, 16, 32, 64)
    ),
    SDAR,  # and TraDo, which is SDAR after RL
    SDAR_MOE,
    STABLE_DIFFCODER,
    NEMOTRON,
    Family("diffusion_gemma", "diffusion_gemma", model_type="diffusion_gemma", end_tokens=("<turn|>",)),
]


def choose_family(wanted: Family | str | None, config: Config, name: str) -> Family | None:
    """Return the `wanted` family, or else the first that recognises the checkpoint. A masked LM has none."""
    if isinstance(wanted, str) and ":" in wanted:
        wanted = import_object(wanted)
        if not isinstance(wanted, Family):
            raise InputError(f"The family is a {type(wanted).__name__}. It must be an anchordlm.Family.")
    if isinstance(wanted, Family):
        return wanted
    if wanted == CAUSAL:  # it keeps predicting each token from the position before, as Dream does
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES  # it imports torch

        is_masked_lm = "MaskedLM" in str(config.get("architectures"))
        if is_masked_lm or config.get("model_type") not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            raise InputError(f"The family causal converts a pretrained causal LM, and '{name}' isn't one.")
        return Family(CAUSAL, config["model_type"], mask_token="<|diffusion_mask|>", shift=True)
    known = [*(entry.load() for entry in entry_points(group="anchordlm.families")), *FAMILIES]
    if wanted is None:
        return next((family for family in known if family.recognises(config, name)), None)
    if named := [family for family in known if family.name == wanted]:
        return named[0]
    raise InputError(f"Unknown family '{wanted}'. {suggest(wanted, [CAUSAL, *(family.name for family in known)])}")
