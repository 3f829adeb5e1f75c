"""All that a checkpoint's small files tell: its stock config, its codec and its recommended decoding."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from transformers import CONFIG_MAPPING, MODEL_FOR_MASKED_LM_MAPPING, AutoConfig, PreTrainedConfig

from anchordlm.backbones import denoiser, gemma_files, scratch, weight_head
from anchordlm.backbones.codec import Codec
from anchordlm.backbones.families import CAUSAL, choose_family
from anchordlm.backbones.family import Config, Family
from anchordlm.backbones.settings import SCRATCH, Size
from anchordlm.core.decoding import Decoding
from anchordlm.utils.errors import InputError, UnreachableError
from anchordlm.utils.hub import ModelFiles, context_limit, in_hub_cache, model_identity, reading, weights_digest
from anchordlm.utils.logging import log
from anchordlm.utils.storage import BEFORE_RL

# What a maker's config says of its own code, or of running it causally.
_NOT_OURS = {"model_type", "architectures", "auto_map", "attn_implementation", "sliding_window", "layer_types"}
_TRAITS = (
    *("name", "stock_type", "end_tokens", "filler", "shift", "block", "context"),
    *("causal_context", "expand_token", "framed", "thinking"),
)
_THINKING = "{%- set enable_thinking = true %}"


class Denoiser(NamedTuple):
    shape: dict[str, Any]
    file: str | None
    coupling: str = "hidden"


@dataclass(frozen=True)
class Description:
    weights: str  # the hub id or folder of the whole model
    adapter: str | None
    family: Family | None  # None for a masked LM
    config: PreTrainedConfig
    codec: Codec
    decoding: Decoding
    denoiser: Denoiser | None = None
    options: dict[str, Any] = field(default_factory=dict)  # what `weights` had to be described with
    weight_head: str | None = None  # its file
    revision: str | None = None  # the commit of `weights`, if that is a hub id
    adapter_revision: str | None = None
    make_record: Callable[[], Any] | None = None  # digests what it is about to be trained on, to be saved with it

    @property
    def parts(self) -> list[ModelFiles]:
        """The files of the whole model and of any adapter. A model from scratch has none."""
        named = ((self.weights, self.revision), (self.adapter, self.adapter_revision))
        return [ModelFiles(name, commit) for name, commit in named if name and name != SCRATCH]

    @property
    def traits(self) -> dict[str, Any]:
        """For the card of a checkpoint that is saved in the stock layout, so that it loads without its family."""
        if self.family is None:
            return {}
        traits = {key: getattr(self.family, key) for key in _TRAITS} | {"mask_token": self.codec.mask_id}
        return {"family": traits | ({"name": "converted"} if self.family.name == CAUSAL else {})}


def describe(
    name: str,
    family: Family | str | None = None,
    adapter: str | None = None,
    chat: bool | None = None,
    revision: str | None = None,
) -> Description:
    """Read a checkpoint's small files.

    `name` may itself be an adapter, whose base model is then looked up. `revision` is that of the whole model.
    """
    files, adapter_files = open_model(name, adapter, revision)
    name, adapter = files.name, adapter_files.name if adapter_files else None
    # An adapter of ours says how its base model is read, and has its own decoding and denoiser.
    adapter_card = adapter_files.read_card("backbone") if adapter_files else {}
    options = adapter_card.get("base_options", {}) | {
        key: each for key, each in (("family", family), ("chat", chat)) if each is not None
    }
    family, chat, card = options.get("family"), options.get("chat"), files.read_card("backbone") | adapter_card
    files.fetch_small_files()
    if (theirs := files.read_json("config.json")) is None:
        cause = (
            "has no config.json" if Path(name).is_dir() else "is no folder, and no model that the hub or its cache has"
        )
        kind = InputError if Path(name).is_dir() else UnreachableError
        raise kind(f"'{name}' {cause}. Give a hub id, or the folder of a model or an adapter.")
    chosen = Family(**card["family"]) if "family" in card else choose_family(family, theirs, name)
    its_own = chosen.decoding if chosen else Decoding()
    with reading(f"the config and tokenizer of '{name}'"):
        if chosen is None:
            config, codec = _masked_lm(files, theirs)
        elif chosen.has_uniform_noise:
            config, codec, its_own = gemma_files.read(files, chosen)
        else:
            config = _stock_config(name, chosen, theirs)
            codec = _codec(files, chosen, theirs, config)
        if chat is False or (chat is None and chosen and not chosen.chat):
            codec.tokenizer.chat_template = None
        codec.canvas("", 1)  # a broken template shows now
    decoding = Decoding(**card.get("decoding", {})).over(its_own)
    if chosen and "decoding" not in card:  # leave room for a prompt
        decoding = decoding.model_copy(update={"length": min(decoding.length, codec.context // 2)})
    if codec.block:
        _warn_of_blocks(name, codec.block)
    if adapter and "base" in adapter_card:
        _check_base(files, adapter, adapter_card["base"])

    def part(key: str, file: str, what: str) -> str | None:
        holder = adapter_files if adapter_files and key in adapter_card else files
        if key in card and not holder.find(file):
            raise InputError(f"'{holder.name}' {what}, but has no {file}. Restore it from a copy.")
        return holder.find(file) if key in card else None

    stage = part("denoiser", denoiser.FILE, "is a two-stage backbone")
    second = Denoiser(card["denoiser"], stage, card.get("coupling", "hidden")) if stage else None
    head = part("predicts_weights", weight_head.FILE, "predicts anchor weights")
    codec.predicts_weights = bool(head)
    commits = files.commit, adapter_files.commit if adapter_files else None
    return Description(name, adapter, chosen, config, codec, decoding, second, options, head, *commits)


def open_model(
    name: str, adapter: str | None = None, revision: str | None = None
) -> tuple[ModelFiles, ModelFiles | None]:
    """Return the files of the whole model, and of any adapter.

    A base model on the hub is taken at the revision that its adapter was trained on, where that is recorded.
    """
    adapter_files = files = ModelFiles.open(adapter or name)
    if not adapter:
        files.read_card("backbone")  # a run or a policy is refused as such
        if not (base := base_model(files)):
            return ModelFiles.open(name, revision) if revision else files, None
        name = base
    if (theirs := adapter_files.read_json("adapter_config.json")) is None:
        raise InputError(f"'{adapter}' has no adapter_config.json. Name a folder or hub id that PEFT saved.")
    trained_on, _, commit = adapter_files.read_card("backbone").get("base", "").partition("@")
    if not revision and name in (trained_on, theirs.get("base_model_name_or_path")):
        revision = commit or theirs.get("revision")
    return ModelFiles.open(name, revision), adapter_files


def base_model(files: ModelFiles) -> str | None:
    """Return the base model of an adapter, or None for a whole model."""
    if (theirs := files.read_json("adapter_config.json")) is None or files.find("config.json"):
        return None
    if not (base := theirs.get("base_model_name_or_path")):
        raise InputError(
            f"The adapter '{files.name}' names no base model. Give that as the model, and this as `adapter`."
        )
    beside = Path(files.name).resolve().parent / BEFORE_RL / "backbone"  # a run's own start, wherever the run has moved
    return str(beside) if Path(base).parts[-2:] == beside.parts[-2:] and beside.is_dir() else base


def _check_base(files: ModelFiles, adapter: str, trained_on: str) -> None:
    """Refuse other weights than those that an adapter was trained on, which `trained_on` identifies.

    A folder and a hub model may hold the same weights, so between those two the weights themselves are compared.
    """
    if trained_on in (model_identity(files.name, files.commit), "@".join(in_hub_cache(files.name) or ())):
        return
    hub_id, _, commit = trained_on.partition("@")
    expected = _weights_digest(ModelFiles(hub_id, commit)) if commit else trained_on
    if _weights_digest(files) != expected:
        original = f"{hub_id} at the revision {commit}" if commit else "the folder with its original weights"
        raise InputError(
            f"'{files.name}' has other weights than those that the adapter '{adapter}' was trained on. Give "
            f"{original} as the model, with this one as `adapter`, or train the adapter again."
        )


def _weights_digest(files: ModelFiles) -> str | None:
    files.fetch_weights()
    config = files.find("config.json")
    return weights_digest(Path(config).parent) if config else None


def describe_scratch(family: str | None, size: Size, tokenizer: Any, canvas: int = 64) -> Description:
    """A new, small model: a masked LM, or one of a family's class. `canvas` is for one with uniform noise."""
    if (chosen := choose_family(family, {}, SCRATCH)) is None:
        codec = Codec(tokenizer, tokenizer.model_max_length)
        return Description(SCRATCH, None, None, scratch.backbone_config(size, tokenizer), codec, Decoding())
    if chosen.has_uniform_noise:
        config = gemma_files.new_config(size, tokenizer, canvas)
        codec = gemma_files.codec_for(config, tokenizer, [])
        return Description(SCRATCH, None, chosen, config, codec, gemma_files.recommended(config))
    if "moe" in chosen.stock_type:
        raise InputError(f"A backbone from scratch has no experts, so it can't be of the family {chosen.name}.")
    if chosen.expand_token or chosen.framed or chosen.causal_context:
        raise InputError(f"Training from scratch doesn't teach the rules of {chosen.name}. Use llada or dream.")
    start = {"initializer_range": size.width**-0.5, "rope_theta": 1000.0}  # as for the masked LM
    config = scratch.decoder_config(chosen.stock_type, size, tokenizer, is_causal=False, use_cache=False, **start)
    codec = Codec(tokenizer, tokenizer.model_max_length, shift=chosen.shift, block=chosen.block)
    return Description(SCRATCH, None, chosen, config, codec, Decoding())


def _masked_lm(files: ModelFiles, theirs: Config) -> tuple[PreTrainedConfig, Codec]:
    kind = theirs.get("model_type", "nameless")
    is_causal = theirs.get("is_encoder_decoder") or theirs.get("is_decoder")
    if kind in CONFIG_MAPPING and CONFIG_MAPPING[kind] in MODEL_FOR_MASKED_LM_MAPPING and not is_causal:
        config, tokenizer = files.read_config_and_tokenizer()
        if not config.is_encoder_decoder:
            return config, Codec(tokenizer, context_limit(config, tokenizer))
    raise InputError(
        f"'{files.name}' is a {kind} model, not a masked LM or a diffusion family that is known. If it is a diffusion "
        "model, name its family in backbone.family, or describe it as docs/backbones.md shows. To convert a causal LM "
        "by training, set backbone.family=causal; to compare with one, give it engine: transformers."
    )


def _stock_config(name: str, family: Family, theirs: Config) -> PreTrainedConfig:
    for key, value in family.requires.items():
        if theirs.get(key) is not None and theirs[key] != value and (theirs[key] or value):
            raise InputError(
                f"'{name}' has {key}={theirs[key]!r}, and the family {family.name} needs {value!r}. If another family "
                "in docs/backbones.md fits it, name that in backbone.family."
            )
    if theirs.get("use_sliding_window"):
        raise InputError(f"'{name}' has use_sliding_window=True, which isn't supported.")
    try:
        fields = {key: value for key, value in family.config(theirs).items() if key not in _NOT_OURS}
        aliases = CONFIG_MAPPING[family.stock_type].attribute_map
        sizes = (aliases.get(key, key) for key in ("hidden_size", "num_hidden_layers", "vocab_size"))
        shape = {key: fields[key] for key in sizes}  # never a default
        return AutoConfig.for_model(family.stock_type, **fields | shape | {"is_causal": False, "use_cache": False})
    except KeyError as error:
        raise InputError(f"The config of '{name}' doesn't fit the family {family.name}: it lacks {error}.") from None


def _codec(files: ModelFiles, family: Family, theirs: Config, config: PreTrainedConfig) -> Codec:
    name = files.name
    kind = "PreTrainedTokenizerFast" if files.find("tokenizer.json") else family.tokenizer
    if is_new := family.name == CAUSAL:
        tokenizer = files.read_config_and_tokenizer()[1]
        tokenizer.add_special_tokens({"mask_token": family.mask_token})
    else:
        tokenizer = files.read_tokenizer(getattr(transformers, kind))
    tokenizer.chat_template = tokenizer.chat_template or family.template
    if family.thinking and isinstance(tokenizer.chat_template, str):
        tokenizer.chat_template = _THINKING + tokenizer.chat_template.removeprefix(_THINKING)
    vocabulary = tokenizer.get_vocab()
    # Never generation_config.json, where some makers have it wrong.
    named = vocabulary.get(family.mask_token)
    by_number = family.mask_token if isinstance(family.mask_token, int) else None
    known = [
        token for token in (named, theirs.get("mask_token_id"), tokenizer.mask_token_id, by_number) if token is not None
    ]
    if not known or not 0 <= known[0] < config.vocab_size + is_new:
        raise InputError(
            f"The mask token of '{name}' is unknown: its tokenizer and config declare no valid one, and it has no "
            f"{family.mask_token!r}. Set mask_token_id in its config.json, or mask_token in a Family of your own."
        )
    context = min(family.context or config.max_position_embeddings, config.max_position_embeddings)
    ends = [vocabulary[token] for token in (*family.end_tokens, family.filler) if token in vocabulary]
    if family.expand_token and family.expand_token not in vocabulary:
        raise InputError(
            f"The tokenizer of '{name}' has no {family.expand_token}, which the family {family.name} needs. If it is "
            "of another family, name that in backbone.family."
        )
    if family.framed and None in (tokenizer.bos_token_id, tokenizer.eos_token_id):
        raise InputError(f"The family {family.name} needs bos_token and eos_token in the tokenizer_config of '{name}'.")
    codec = Codec(
        tokenizer,
        context,
        known[0],
        ends,
        family.shift,
        family.block,
        causal_context=family.causal_context,
        expand_id=vocabulary.get(family.expand_token),
        framed=family.framed,
    )
    codec.end_id = vocabulary.get(family.filler, codec.end_id)
    return codec


@cache
def _warn_of_blocks(name: str, block: int) -> None:
    log.warning(
        "%s attends in blocks of %d tokens. An anchor can't steer the blocks before its own, and neither can the text "
        "after a hole.",
        name,
        block,
    )
