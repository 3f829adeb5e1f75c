"""The harness's --model_args and generation kwargs, as our settings. Nothing here loads weights."""

from collections.abc import Container, Mapping
from typing import Any

from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import warning_once
from pydantic import Field

from anchordlm.backbones.description import describe
from anchordlm.backbones.loading import check_options
from anchordlm.backbones.settings import BackboneSettings
from anchordlm.core.decoding import Decoding
from anchordlm.denoising.sampler import check_decoding
from anchordlm.policy.card import read_policy_card
from anchordlm.policy.locating import describe_own_backbone, find_policy
from anchordlm.utils.digests import digest
from anchordlm.utils.errors import InputError, suggest
from anchordlm.utils.hub import model_digests, model_identity
from anchordlm.utils.logging import log
from anchordlm.utils.validation import Settings, validate

_BACKBONE_KEYS = BackboneSettings.model_fields.keys() - {"model", "size"}
# Generation kwargs of left-to-right models, each with the values at which it changes nothing.
_NEUTRAL = {
    "num_beams": (1,),
    "num_return_sequences": (1,),
    "repetition_penalty": (1,),
    "length_penalty": (1,),
    "top_k": (-1, 0),
    "use_cache": (True, False),
    "skip_special_tokens": (True,),
}


class _Own(Settings):
    pretrained: str | None = None
    policy: str | None = None
    device: str = "auto"
    draws: int = Field(default=128, gt=0)
    max_length: int | None = Field(default=None, gt=0)
    truncate: bool = False
    max_batch_size: int | None = Field(default=None, gt=0)
    trust_remote_code: bool = False  # the harness adds it for a data set's sake; no model's code is ever run


class Arguments:
    """Checked model_args: our own keys, a recipe's `backbone` keys and its `decoding` keys, side by side."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        known = {*_Own.model_fields, *_BACKBONE_KEYS, *Decoding.model_fields}
        for key in given:
            if key not in known:
                raise InputError(f"Unknown key '{key}' in model_args. {suggest(key, known)}")
        harness_keys = validate(_Own, _among(given, _Own.model_fields))
        self.policy = find_policy(harness_keys.policy) if harness_keys.policy else None
        self.draws, self.max_length, self.truncate = harness_keys.draws, harness_keys.max_length, harness_keys.truncate
        # cuda:0 is the harness's default, even with no GPU.
        self.device = "auto" if harness_keys.device == "cuda:0" else harness_keys.device

        card = read_policy_card(self.policy) if self.policy else None
        if harness_keys.pretrained:
            options: dict[str, Any] = {"model": harness_keys.pretrained}
        elif card:
            options = {"model": card.backbone, **card.backbone_options}
        else:
            raise InputError("Name a backbone with pretrained=NAME in model_args, or a policy with policy=FOLDER.")
        options |= _among(given, _BACKBONE_KEYS)
        if isinstance(size := options.get("batch_size"), str):  # the flag's value comes as text
            options["batch_size"] = None if size.startswith("auto") else int(size) if size.isdecimal() else size
        self.backbone = backbone = validate(BackboneSettings, options)
        self.batch_size = backbone.batch_size or harness_keys.max_batch_size

        self._stated = _among(given, Decoding.model_fields)
        validate(Decoding, self._stated)
        if card:
            card.check_base_model()
        if card and not harness_keys.pretrained:
            option = "pretrained= in model_args, the equal of --backbone"
            self.checkpoint = describe_own_backbone(card, backbone.options, option)
        else:
            self.checkpoint = describe(backbone.model, backbone.family, backbone.adapter, backbone.chat)
        check_options(self.checkpoint, backbone.quantize, backbone.compile, backbone.cuda_graphs)
        if (self.max_length or 0) > self.checkpoint.codec.context:
            raise InputError(
                f"max_length can't exceed the backbone's context of {self.checkpoint.codec.context} tokens."
            )
        self._recommended = card.decoding.over(self.checkpoint.decoding) if card else self.checkpoint.decoding
        decoding = self._decoding({})
        if "length" in self._stated:  # otherwise it is a task's to give
            decoding.check_steps(decoding.length)

    def generation(self, kwargs: dict[str, Any]) -> tuple[Decoding, list[str]]:
        """A request's decoding and stop strings. model_args win over the task, and the task over recommendations."""
        asked = dict(normalize_gen_kwargs(kwargs, self._recommended.length))
        until = [stop for stop in asked.pop("until") if stop]
        asked.setdefault("length", asked.pop("max_gen_toks"))
        if asked.pop("do_sample"):
            asked.setdefault("temperature", 1.0)
        decoding = self._decoding(_among(asked, Decoding.model_fields))
        for key in sorted(asked.keys() - Decoding.model_fields.keys()):
            is_moot = key in ("top_k", "min_p") and not decoding.temperature
            if not is_moot and asked[key] not in (None, "None", *_NEUTRAL.get(key, (0,))):
                raise InputError(
                    f"The task or --gen_kwargs asks for {key}={asked[key]!r}, and the sampler has no such setting. To "
                    f"run without it, give --gen_kwargs {key}=None."
                )
        decoding.check_steps(decoding.length)
        if (
            self.policy
            and "length" not in self._stated
            and decoding.length != (trained_length := self._recommended.length)
        ):
            warning_once(
                log,
                f"The task asks for {decoding.length} tokens, and the policy was trained on a canvas of "
                f"{trained_length}. To keep its canvas, add length={trained_length} to model_args.",
            )
        return decoding, until

    def identity(self) -> str:
        """Return a digest of all that a request's result depends on, besides the request and the seed."""
        checkpoint = self.checkpoint
        models = [
            model_identity(checkpoint.weights, checkpoint.revision),
            *model_digests(checkpoint.adapter, self.policy),
        ]
        reading = (
            checkpoint.traits,
            checkpoint.codec.tokenizer.chat_template,
            self.backbone.quantize,
            self.backbone.dtype,
        )
        decoding = self._recommended.model_dump(), sorted(self._stated.items())
        return digest([models, reading, decoding, self.draws, self.max_length, self.truncate])

    def _decoding(self, asked: dict[str, Any]) -> Decoding:
        decoding = validate(Decoding, asked | self._stated).over(self._recommended)
        check_decoding(decoding, self.checkpoint.codec, self.checkpoint.family is not None)
        return decoding


def _among(given: Mapping[str, Any], keys: Container[str]) -> dict[str, Any]:
    return {key: value for key, value in given.items() if key in keys}
