"""How each kind of model is read, built, loaded and checked: masked LMs and stock decoders. See also gemma.py."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping
from transformers.core_model_loading import Split, WeightConverter

from anchordlm.backbones import attention, scratch
from anchordlm.backbones.backbone import Backbone, logits_at
from anchordlm.backbones.codec import Codec
from anchordlm.backbones.families import CAUSAL, Config, Family
from anchordlm.backbones.quantizing import TORCHAO
from anchordlm.backbones.settings import Size
from anchordlm.core.decoding import Decoding
from anchordlm.utils.errors import InputError
from anchordlm.utils.hub import ModelFiles, context_limit

Setup = tuple[PreTrainedConfig, Codec, Decoding]  # a model's config, its codec and its recommended decoding
# The keys of a published config that refer to its makers' own code, or to running it causally.
_IGNORED_KEYS = {"model_type", "architectures", "auto_map", "attn_implementation", "sliding_window", "layer_types"}
_THINKING = "{%- set enable_thinking = true %}"


class Architecture(ABC):
    """All that depends on which transformers class runs a backbone."""

    backbone_class = Backbone
    has_unused_parameters = False  # whether a training step can leave a trained weight without a gradient

    @abstractmethod
    def read(self, files: ModelFiles, published: Config) -> Setup:
        """Read a checkpoint's small files. `published` is its config.json."""

    @abstractmethod
    def from_scratch(self, size: Size, tokenizer: Any, canvas_size: int) -> Setup:
        """Describe a new, small model."""

    @abstractmethod
    def build(self, config: PreTrainedConfig) -> PreTrainedModel:
        """Make a model with random weights."""

    @abstractmethod
    def load(self, name: str, config: PreTrainedConfig, to_train: bool, **options: Any) -> Any:
        """Call the class's `from_pretrained` with these options and any of its own."""

    def check_options(self, **options: object) -> None:  # noqa: B027
        """Refuse any of these options, of loading or of training, that is turned on and doesn't apply."""

    def check_runs(self, backbone: Backbone) -> None:  # noqa: B027
        """Refuse a loaded model that the sampler would run wrongly."""

    def check_trains(self, model: PreTrainedModel, codec: Codec, name: str) -> None:  # noqa: B027
        """Refuse a pretrained model that can't be trained, or whose result wouldn't load."""

    def is_frozen(self, weight_name: str) -> bool:
        return False

    def takes_lora(self, layer_name: str) -> bool:
        return True


class MaskedLM(Architecture):
    """A model such as BERT, which runs on its own class with its own attention."""

    def read(self, files: ModelFiles, published: Config) -> Setup:
        kind = published.get("model_type", "nameless")
        is_causal = published.get("is_encoder_decoder") or published.get("is_decoder")
        if kind in CONFIG_MAPPING and CONFIG_MAPPING[kind] in MODEL_FOR_MASKED_LM_MAPPING and not is_causal:
            config, tokenizer = files.read_config_and_tokenizer()
            if not config.is_encoder_decoder:
                return config, Codec(tokenizer, context_limit(config, tokenizer)), Decoding()
        raise InputError(
            f"'{files.name}' is a {kind} model, not a masked LM or a diffusion family that is known. If it is a "
            "diffusion model, name its family in backbone.family, or describe it as docs/backbones.md shows. To "
            "convert a causal LM by training, set backbone.family=causal; to compare with one, give it engine: "
            "transformers."
        )

    def from_scratch(self, size: Size, tokenizer: Any, canvas_size: int) -> Setup:
        return scratch.backbone_config(size, tokenizer), Codec(tokenizer, tokenizer.model_max_length), Decoding()

    def build(self, config: PreTrainedConfig) -> PreTrainedModel:
        return AutoModelForMaskedLM.from_config(config, attn_implementation=None)

    def load(self, name: str, config: PreTrainedConfig, to_train: bool, **options: Any) -> Any:
        return AutoModelForMaskedLM.from_pretrained(name, **options)

    def check_options(self, **options: object) -> None:
        if options.get("compile") or options.get("cuda_graphs"):
            raise InputError(
                "compile and cuda_graphs are for the diffusion families, not for masked LMs. Turn them off."
            )

    def check_runs(self, backbone: Backbone) -> None:
        _check_sees_ahead(backbone)


@dataclass(frozen=True)
class StockDecoder(Architecture):
    """A family's model, which runs on a stock causal class such as Llama with our attention."""

    family: Family

    def read(self, files: ModelFiles, published: Config) -> Setup:
        config = self._stock_config(files.name, published)
        return config, self._codec(files, published, config), self.family.decoding

    def from_scratch(self, size: Size, tokenizer: Any, canvas_size: int) -> Setup:
        family = self.family
        if "moe" in family.stock_type:
            raise InputError(f"A backbone from scratch has no experts, so it can't be of the family {family.name}.")
        if family.expand_token or family.framed or family.causal_context:
            raise InputError(f"Training from scratch doesn't teach the rules of {family.name}. Use llada or dream.")
        start = {"initializer_range": size.width**-0.5, "rope_theta": 1000.0}  # as for the masked LM
        config = scratch.decoder_config(family.stock_type, size, tokenizer, is_causal=False, use_cache=False, **start)
        return config, Codec(tokenizer, tokenizer.model_max_length, shift=family.shift, block=family.block), Decoding()

    def build(self, config: PreTrainedConfig) -> PreTrainedModel:
        return AutoModelForCausalLM.from_config(config, attn_implementation=attention.NAME)

    def load(self, name: str, config: PreTrainedConfig, to_train: bool, **options: Any) -> Any:
        ours = {"config": deepcopy(config), "key_mapping": dict(self.family.keys)}
        with self._splitting_qkv():
            return AutoModelForCausalLM.from_pretrained(name, attn_implementation=attention.NAME, **ours, **options)

    def check_options(self, **options: object) -> None:
        if self.family.fused_qkv and options.get("quantize") in TORCHAO:
            raise InputError(
                f"torchao can't load the family {self.family.name}, whose checkpoints join the queries, keys and "
                "values in one tensor. Use quantize=8bit or 4bit."
            )

    @torch.no_grad()
    def check_runs(self, backbone: Backbone) -> None:
        _check_sees_ahead(backbone)
        # The sampler applies the head by itself, so it would miss any scaling or capping that follows the head.
        ids, columns = torch.tensor([[[backbone.codec.mask_id] * 2], [[0, 1]]], device=backbone.device)
        whole = backbone.model(input_ids=ids).logits[0]
        in_parts = backbone.head(backbone.trunk(input_ids=ids, position_ids=columns).hidden[0])
        if (whole - in_parts).abs().max() > 0.05 * whole.abs().max():
            raise InputError(f"The stock class of '{backbone.name}' scales or caps its logits, which isn't supported.")

    def check_trains(self, model: PreTrainedModel, codec: Codec, name: str) -> None:
        backbone = Backbone(model, codec, Decoding(), name)
        ids = torch.full((1, 3), backbone.codec.mask_id, device=backbone.device)
        first = ids.new_zeros(1)
        try:
            if len(logits_at(backbone.model, ids, attention.annealed(torch.ones_like(ids), 0.5), first, first)) != 1:
                raise ValueError("its head doesn't read its trunk's output")
        except (ValueError, RuntimeError, TypeError, IndexError) as error:
            raise InputError(
                f"The class of '{backbone.name}' can't be trained as a diffusion model ({error}). Use one that goes "
                "through transformers' attention interface, such as llama, qwen3 or gpt2."
            ) from error
        self.check_runs(backbone)

    def _stock_config(self, name: str, published: Config) -> PreTrainedConfig:
        family = self.family
        for key, value in family.requires.items():
            if published.get(key) is not None and published[key] != value and (published[key] or value):
                raise InputError(
                    f"'{name}' has {key}={published[key]!r}, and the family {family.name} needs {value!r}. If another "
                    "family fits it, name that in backbone.family."
                )
        if published.get("use_sliding_window"):
            raise InputError(f"'{name}' has use_sliding_window=True, which isn't supported.")
        try:
            fields = {key: value for key, value in family.config(published).items() if key not in _IGNORED_KEYS}
            aliases = CONFIG_MAPPING[family.stock_type].attribute_map
            sizes = (aliases.get(key, key) for key in ("hidden_size", "num_hidden_layers", "vocab_size"))
            shape = {key: fields[key] for key in sizes}  # these must be given, and not left to the class's defaults
            return AutoConfig.for_model(family.stock_type, **fields | shape | {"is_causal": False, "use_cache": False})
        except KeyError as error:
            raise InputError(
                f"The config of '{name}' doesn't fit the family {family.name}: it lacks {error}."
            ) from None

    def _codec(self, files: ModelFiles, published: Config, config: PreTrainedConfig) -> Codec:
        family, tokenizer = self.family, self._tokenizer(files)
        vocabulary = tokenizer.get_vocab()
        # generation_config.json is never read, since some makers have the mask token wrong there.
        declared = (vocabulary.get(family.mask_token), published.get("mask_token_id"), tokenizer.mask_token_id)
        mask_id = next((token for token in declared if token is not None), family.mask_token)
        known_tokens = config.vocab_size + 1 if family.name == CAUSAL else config.vocab_size
        if not isinstance(mask_id, int) or not 0 <= mask_id < known_tokens:
            raise InputError(
                f"The mask token of '{files.name}' is unknown: its tokenizer and config declare no valid one, and it "
                f"has no {family.mask_token!r}. Set mask_token_id in its config.json, or mask_token in a Family of "
                "your own."
            )
        if family.expand_token and family.expand_token not in vocabulary:
            raise InputError(
                f"The tokenizer of '{files.name}' has no {family.expand_token}, which the family {family.name} needs. "
                "If it is of another family, name that in backbone.family."
            )
        if family.framed and None in (tokenizer.bos_token_id, tokenizer.eos_token_id):
            raise InputError(
                f"The family {family.name} needs bos_token and eos_token in the tokenizer_config of '{files.name}'."
            )
        codec = Codec(
            tokenizer,
            min(family.context or config.max_position_embeddings, config.max_position_embeddings),
            mask_id,
            [vocabulary[token] for token in (*family.end_tokens, family.filler) if token in vocabulary],
            family.shift,
            family.block,
            causal_context=family.causal_context,
            expand_id=vocabulary.get(family.expand_token),
            framed=family.framed,
        )
        codec.end_id = vocabulary.get(family.filler, codec.end_id)
        return codec

    def _tokenizer(self, files: ModelFiles) -> Any:
        family = self.family
        if family.name == CAUSAL:
            tokenizer = files.read_config_and_tokenizer()[1]
            tokenizer.add_special_tokens({"mask_token": family.mask_token})
        else:
            kind = "PreTrainedTokenizerFast" if files.find("tokenizer.json") else family.tokenizer
            tokenizer = files.read_tokenizer(getattr(transformers, kind))
        tokenizer.chat_template = tokenizer.chat_template or family.template
        if family.thinking and isinstance(tokenizer.chat_template, str):
            tokenizer.chat_template = _THINKING + tokenizer.chat_template.removeprefix(_THINKING)
        return tokenizer

    @contextmanager
    def _splitting_qkv(self) -> Iterator[None]:
        """Have transformers split a fused query, key and value tensor as it loads."""
        if not self.family.fused_qkv:
            yield
            return
        stock_type, parts = self.family.stock_type, [f"self_attn.{name}_proj.weight" for name in "qkv"]
        stock = get_checkpoint_conversion_mapping(stock_type) or []
        split = WeightConverter(self.family.fused_qkv, parts, [Split(dim=0)])
        register_checkpoint_conversion_mapping(stock_type, [split, *stock], overwrite=True)
        try:
            yield
        finally:
            register_checkpoint_conversion_mapping(stock_type, stock, overwrite=True)


def _check_sees_ahead(backbone: Backbone) -> None:
    """Refuse a model whose attention is causal. It would load without complaint, and no anchor could steer it."""
    ordinary = [token for token in range(len(backbone.tokenizer))[-2000:] if token not in backbone.codec.special_ids]
    mask = backbone.codec.mask_id
    first, second = (backbone.logits(torch.tensor([[mask, token]]))[0, 0] for token in (ordinary[0], ordinary[-1]))
    if torch.equal(first, second):
        raise InputError(
            f"The attention of '{backbone.name}' is causal: a later token doesn't change an earlier prediction. "
            "Use a stock class that goes through transformers' attention interface, such as llama or qwen3."
        )
