"""All that is known of a backbone before its weights load, read from its checkpoint's small files."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from transformers import PreTrainedConfig

from anchordlm.backbones.architectures import Architecture, MaskedLM, StockDecoder
from anchordlm.backbones.backbone import ADDED_FILES, DENOISER_PREFIX, WEIGHT_HEAD_PREFIX
from anchordlm.backbones.codec import Codec
from anchordlm.backbones.families import CAUSAL, Family, choose_family
from anchordlm.backbones.gemma import DiffusionGemma
from anchordlm.backbones.settings import SCRATCH, Size
from anchordlm.backbones.tokenizer_check import check_tokenizer
from anchordlm.core.decoding import Decoding
from anchordlm.utils.errors import InputError, UnreachableError
from anchordlm.utils.hub import ModelFiles, explain_load_errors, in_hub_cache, model_identity, weights_digest
from anchordlm.utils.logging import log
from anchordlm.utils.storage import BEFORE_RL

# The fields of a `Family` that a checkpoint in the stock layout still needs.
_TRAITS = (
    *("name", "stock_type", "end_tokens", "filler", "shift", "block", "context"),
    *("causal_context", "expand_token", "framed", "thinking"),
)


class DenoiserSpec(NamedTuple):
    """The second stage of a two-stage backbone."""

    shape: dict[str, Any]
    file: str | None  # None until it is saved
    coupling: str = "hidden"


@dataclass(frozen=True)
class BackboneSpec:
    weights: str  # the hub id or folder of the whole model
    adapter: str | None
    family: Family | None  # None for a masked LM
    config: PreTrainedConfig
    codec: Codec
    decoding: Decoding  # the recommended one
    denoiser: DenoiserSpec | None = None
    options: dict[str, Any] = field(default_factory=dict)  # the `family` and `chat` that it was read with
    weight_head: str | None = None  # its file
    revision: str | None = None  # the commit of `weights`, if that is a hub id
    adapter_revision: str | None = None
    make_record: Callable[[], Any] | None = None  # digests what it is about to be trained on, to be saved with it

    @property
    def architecture(self) -> Architecture:
        return _architecture(self.family)

    @property
    def is_decoder(self) -> bool:
        """Whether it belongs to a family, and is no masked LM."""
        return self.family is not None

    @property
    def is_causal_lm(self) -> bool:
        """Whether it is a causal LM, which `finetune` is to convert."""
        return self.family is not None and self.family.name == CAUSAL

    @property
    def parts(self) -> list[ModelFiles]:
        """The files of the whole model and of any adapter. A model from scratch has none."""
        named = ((self.weights, self.revision), (self.adapter, self.adapter_revision))
        return [ModelFiles(name, commit) for name, commit in named if name and name != SCRATCH]

    @property
    def traits(self) -> dict[str, Any]:
        """What a saved backbone's card says of its family, so that it loads without the family being named."""
        if self.family is None:
            return {}
        traits = {key: getattr(self.family, key) for key in _TRAITS} | {"mask_token": self.codec.mask_id}
        if self.is_causal_lm:
            traits["name"] = "converted"
        if self.family.diffusion:
            traits["diffusion"] = self.codec.diffusion
        return {"family": traits}


def _architecture(family: Family | None) -> Architecture:
    if family is None:
        return MaskedLM()
    return DiffusionGemma(family) if family.stock_type == "diffusion_gemma" else StockDecoder(family)


def describe(
    name: str,
    family: Family | str | None = None,
    adapter: str | None = None,
    chat: bool | None = None,
    revision: str | None = None,
) -> BackboneSpec:
    """Read a checkpoint's small files.

    `name` may itself be an adapter, whose base model is then looked up. `revision` is that of the whole model.
    """
    files, adapter_files = _open_model(name, adapter, revision)
    # An adapter of ours says how its base model is read, and has its own decoding and denoiser.
    adapter_card = adapter_files.read_card("backbone") if adapter_files else {}
    given = {key: value for key, value in (("family", family), ("chat", chat)) if value is not None}
    options, card = adapter_card.get("base_options", {}) | given, files.read_card("backbone") | adapter_card
    # A folder counts as trusted here, since a policy that was loaded with trust_remote_code may hold the adapter.
    if adapter_files and not Path(adapter_files.name).is_dir() and family is None and ":" in options.get("family", ""):
        _refuse_code_from_hub(adapter_files.name, options["family"], "give it as `family`")

    def holder(key: str) -> ModelFiles:
        return adapter_files if adapter_files and key in adapter_card else files

    published = _read_config(files)
    if traits := card.get("family"):
        if code := traits.get("diffusion"):
            _refuse_code_from_hub(holder("family").name, code, "copy the model to a folder of your own and give that")
        chosen: Family | None = Family(**traits)
    else:
        chosen = choose_family(options.get("family"), published, files.name)
    with explain_load_errors(f"the config and tokenizer of '{files.name}'"):
        config, codec, recommended = _architecture(chosen).read(files, published)
        check_tokenizer(files.name, config, published, codec.tokenizer)
        _apply_family(codec, chosen, options.get("chat"))
        codec.canvas("", 1)  # so that a broken template fails here
    decoding = Decoding(**card.get("decoding", {})).over(recommended)
    if chosen and "decoding" not in card:  # leave room for a prompt
        decoding = decoding.model_copy(update={"length": min(decoding.length, codec.context // 2)})
    if codec.block:
        _warn_of_blocks(files.name, codec.block)
    if adapter_files and "base" in adapter_card:
        _check_base(files, adapter_files.name, adapter_card["base"])
    denoiser = weight_head = None
    if "denoiser" in card:
        file = _required(holder("denoiser"), ADDED_FILES[DENOISER_PREFIX], "is a two-stage backbone")
        denoiser = DenoiserSpec(card["denoiser"], file, card.get("coupling", "hidden"))
    if "predicts_weights" in card:
        weight_head = _required(holder("predicts_weights"), ADDED_FILES[WEIGHT_HEAD_PREFIX], "predicts anchor weights")
        codec.predicts_weights = True
    spec = BackboneSpec(files.name, None, chosen, config, codec, decoding, denoiser, options, weight_head, files.commit)
    return replace(spec, adapter=adapter_files.name, adapter_revision=adapter_files.commit) if adapter_files else spec


def describe_scratch(family: str | None, size: Size, tokenizer: Any, canvas_size: int = 64) -> BackboneSpec:
    """Describe a new, small model. `canvas_size` is for an architecture that denoises a fixed number of tokens."""
    chosen = choose_family(family, {}, SCRATCH)
    config, codec, decoding = _architecture(chosen).from_scratch(size, tokenizer, canvas_size)
    _apply_family(codec, chosen, chat=True)
    return BackboneSpec(SCRATCH, None, chosen, config, codec, decoding)


def _read_config(files: ModelFiles) -> dict[str, Any]:
    files.fetch_small_files()
    if (published := files.read_json("config.json")) is not None:
        return published
    fix = "Give a hub id, or the folder of a model or an adapter."
    if Path(files.name).is_dir():
        raise InputError(f"'{files.name}' has no config.json. {fix}")
    raise UnreachableError(f"'{files.name}' is no folder, and no model that the hub or its cache has. {fix}")


def _refuse_code_from_hub(name: str, code: str, fix: str) -> None:
    """Refuse the code that a model's card names, if the model is on the hub or in the hub's cache."""
    folder = Path(name).resolve()
    if not folder.is_dir() or any(in_hub_cache(str(path)) for path in (folder, *folder.parents)):
        raise InputError(f"'{name}' comes from the hub, and would run the code {code}. If you trust that, {fix}.")


def _apply_family(codec: Codec, family: Family | None, chat: bool | None) -> None:
    """Give the codec the family's own noise process, and drop its chat template unless that is to be used."""
    if family:
        codec.diffusion = family.diffusion_name or codec.diffusion
        chat = family.chat if chat is None else chat
    if chat is False:
        codec.tokenizer.chat_template = None


def _required(files: ModelFiles, file: str, because: str) -> str:
    if not (path := files.find(file)):
        raise InputError(f"'{files.name}' {because}, but has no {file}. Restore it from a copy.")
    return path


def _open_model(name: str, adapter: str | None, revision: str | None) -> tuple[ModelFiles, ModelFiles | None]:
    """Return the files of the whole model, and of any adapter.

    A base model on the hub is taken at the revision that its adapter was trained on, where that is recorded.
    """
    adapter_files = files = ModelFiles.open(adapter or name)
    if not adapter:
        files.read_card("backbone")  # this refuses a run's or a policy's folder, and says which it is
        if not (base := base_model(files)):
            return ModelFiles.open(name, revision) if revision else files, None
        name = base
    if (peft_config := adapter_files.read_json("adapter_config.json")) is None:
        raise InputError(f"'{adapter}' has no adapter_config.json. Name a folder or hub id that PEFT saved.")
    trained_on, _, commit = adapter_files.read_card("backbone").get("base", "").partition("@")
    if not revision and name in (trained_on, peft_config.get("base_model_name_or_path")):
        revision = commit or peft_config.get("revision")
    return ModelFiles.open(name, revision), adapter_files


def base_model(files: ModelFiles) -> str | None:
    """Return the base model of an adapter, or None for a whole model."""
    if (peft_config := files.read_json("adapter_config.json")) is None or files.find("config.json"):
        return None
    if not (base := peft_config.get("base_model_name_or_path")):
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


@cache
def _warn_of_blocks(name: str, block: int) -> None:
    log.warning(
        "%s attends in blocks of %d tokens. An anchor can't steer the blocks before its own, and neither can the text "
        "after a hole.",
        name,
        block,
    )
