"""Check and convert what the harness passes in: model_args and generation kwargs to settings, and texts to canvases.

Nothing here loads weights.
"""

import json
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

from jinja2 import TemplateError
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import warning_once
from pydantic import Field

from anchordlm.backbones.codec import Codec
from anchordlm.backbones.loading import check_options
from anchordlm.backbones.settings import BackboneSettings
from anchordlm.backbones.spec import describe
from anchordlm.core.canvas import Canvas, Hole, Prompt
from anchordlm.core.chat import Chat, apply_template
from anchordlm.core.decoding import Decoding
from anchordlm.denoising.sampler import check_decoding
from anchordlm.policy.card import PolicyCard, describe_own_backbone, read_policy_card
from anchordlm.policy.loading import find_policy
from anchordlm.policy.reviser.policy import check_can_revise
from anchordlm.utils.digests import digest
from anchordlm.utils.errors import InputError, suggest
from anchordlm.utils.hub import model_digests, model_identity
from anchordlm.utils.logging import log
from anchordlm.utils.validation import Settings, validate

_CHAT_PREFIX = '{"anchordlm_chat": '
_DOCUMENT_WINDOW = 2048  # tokens, unless max_length is given; each masked token takes a row of logits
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


class _HarnessKeys(Settings):
    pretrained: str | None = None
    policy: str | None = None
    device: str = "auto"
    draws: int = Field(default=128, gt=0)
    max_length: int | None = Field(default=None, gt=0)
    truncate: bool = False
    max_batch_size: int | None = Field(default=None, gt=0)
    trust_remote_code: bool = False  # the harness adds it for data sets; a model's code is never run


class ModelArgs:
    """Checked model_args: our own keys, a recipe's `backbone` keys and its `decoding` keys, side by side."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        known = {*_HarnessKeys.model_fields, *_BACKBONE_KEYS, *Decoding.model_fields}
        for key in given:
            if key not in known:
                raise InputError(f"Unknown key '{key}' in model_args. {suggest(key, known)}")
        keys = validate(_HarnessKeys, _only(given, _HarnessKeys.model_fields))
        self.policy = find_policy(keys.policy) if keys.policy else None
        self.draws, self.max_length, self.truncate = keys.draws, keys.max_length, keys.truncate
        self.device = "auto" if keys.device == "cuda:0" else keys.device  # the harness's default, even with no GPU
        card = read_policy_card(self.policy) if self.policy else None
        self.backbone = backbone = _backbone_settings(keys.pretrained, card, given)
        self.batch_size = backbone.batch_size or keys.max_batch_size
        self._given_decoding = _only(given, Decoding.model_fields)
        validate(Decoding, self._given_decoding)

        if card:
            card.check_base_model()
        if card and card.composer:
            raise InputError(
                "A composer pins what a task's constraints require, and the harness's requests have none. Leave "
                "policy= out, or give rows with `constraints` to `anchordlm generate --policy`."
            )
        self.revises = bool(card and card.revises)
        if card and not keys.pretrained:
            option = "pretrained= in model_args, the equal of --backbone"
            self.spec = describe_own_backbone(card, backbone.options, option)
        else:
            self.spec = describe(backbone.model, backbone.family, backbone.adapter, backbone.chat)
        check_options(self.spec, backbone.quantize, backbone.compile, backbone.cuda_graphs)
        if self.revises:
            check_can_revise(self.spec.codec)
        context = self.spec.codec.context
        if self.max_length and self.max_length > context:
            raise InputError(f"max_length can't exceed the backbone's context of {context} tokens.")
        self._recommended = card.decoding.over(self.spec.decoding) if card else self.spec.decoding
        decoding = self._decoding({})
        if "length" in self._given_decoding:  # otherwise each task gives it
            decoding.check_steps(decoding.length)

    def generation(self, kwargs: dict[str, Any]) -> tuple[Decoding, list[str]]:
        """Return a request's decoding and stop strings. model_args win over the task, and the task over defaults."""
        default_length = self._recommended.length
        asked = dict(normalize_gen_kwargs(kwargs, default_length))
        until = [stop for stop in asked.pop("until") if stop]
        asked.setdefault("length", asked.pop("max_gen_toks"))
        if asked.pop("do_sample"):
            asked.setdefault("temperature", 1.0)
        decoding = self._decoding(_only(asked, Decoding.model_fields))
        for key in sorted(asked.keys() - Decoding.model_fields.keys()):
            is_moot = key in ("top_k", "min_p") and not decoding.temperature
            if not is_moot and asked[key] not in (None, "None", *_NEUTRAL.get(key, (0,))):
                raise InputError(
                    f"The task or --gen_kwargs asks for {key}={asked[key]!r}, and the sampler has no such setting. To "
                    f"run without it, give --gen_kwargs {key}=None."
                )
        decoding.check_steps(decoding.length)
        if self.policy and "length" not in self._given_decoding and decoding.length != default_length:
            warning_once(
                log,
                f"The task asks for {decoding.length} tokens, and the policy was trained on a canvas of "
                f"{default_length}. To keep its canvas, add length={default_length} to model_args.",
            )
        return decoding, until

    def identity(self) -> str:
        """Return a digest of all that a request's result depends on, besides the request and the seed."""
        spec, backbone = self.spec, self.backbone
        weights = model_identity(spec.weights, spec.revision)
        models = [weights, *model_digests(spec.adapter, self.policy)]
        loading = spec.traits, spec.codec.tokenizer.chat_template, backbone.quantize, backbone.dtype
        given = sorted(item for item in self._given_decoding.items() if item[0] != "tries")
        decoding = self._recommended.without_tries(), given
        tries = [self._decoding({}).tries] if self.revises else []  # nothing else reads it
        return digest([models, loading, decoding, self.draws, self.max_length, self.truncate, *tries])

    def _decoding(self, asked: dict[str, Any]) -> Decoding:
        decoding = validate(Decoding, asked | self._given_decoding).over(self._recommended)
        check_decoding(decoding, self.spec.codec, self.spec.is_decoder)
        return decoding


def _backbone_settings(pretrained: str | None, card: PolicyCard | None, given: Mapping[str, Any]) -> BackboneSettings:
    if pretrained:
        options: dict[str, Any] = {"model": pretrained}
    elif card:
        options = {"model": card.backbone, **card.backbone_options}
    else:
        raise InputError("Name a backbone with pretrained=NAME in model_args, or a policy with policy=FOLDER.")
    options |= _only(given, _BACKBONE_KEYS)
    size = options.get("batch_size")
    if isinstance(size, str) and size.startswith("auto"):  # the flag's value comes as text
        options["batch_size"] = None
    elif isinstance(size, str) and size.isdecimal():
        options["batch_size"] = int(size)
    return validate(BackboneSettings, options)


def _only(given: Mapping[str, Any], keys: Container[str]) -> dict[str, Any]:
    return {key: value for key, value in given.items() if key in keys}


class Continuation(NamedTuple):
    """A canvas, and the tokens whose likelihood on it is wanted."""

    canvas: Canvas
    ids: tuple[int, ...]


def write_chat(messages: list[dict[str, str]], add_generation_prompt: bool) -> str:
    """Encode a chat as JSON for the harness to carry. In a rendered chat, a policy couldn't find the user's words."""
    return json.dumps({"anchordlm_chat": messages, "add_generation_prompt": add_generation_prompt}, ensure_ascii=False)


def policy_prompt(context: str) -> str:
    """Return what a policy reads: the text, or a chat's last message from the user."""
    if not context.startswith(_CHAT_PREFIX):
        return context
    messages = json.loads(context)["anchordlm_chat"]
    return next((message["content"] for message in reversed(messages) if message["role"] == "user"), "")


class Layout:
    """Lays texts out in rows of at most `max_length` tokens.

    A longer context is refused, or with `truncate` loses its start. A task writes its whole prompt, so only a chat gets
    the chat template.
    """

    def __init__(self, codec: Codec, max_length: int | None, truncate: bool = False) -> None:
        self._truncate = truncate
        self._codec, self._max_length = codec, max_length or codec.context
        self._bare = codec.canvas(Hole("", ""), 1)  # the special tokens that the model needs around any text
        self._opening = codec.canvas(Hole("1", ""), 1).before[: -len(codec.encode("1"))]
        self._window = max_length or min(codec.context, _DOCUMENT_WINDOW)

    def response(self, context: str, length: int) -> Canvas:
        if context.startswith(_CHAT_PREFIX):
            return self._fit((), self._chat(context), length, (), self._max_length)
        return self._text(self._codec.encode(context), length, self._max_length)

    def prompt(self, context: str, length: int) -> Prompt:
        """Return the prompt for a reviser, which lays out its own rows. Refuse one that would differ from ours."""
        prompt = Chat(json.loads(context)["anchordlm_chat"]) if context.startswith(_CHAT_PREFIX) else context
        if self._codec.canvas(prompt, length) != self.response(context, length):
            raise InputError(
                "A reviser reads the whole prompt, through the backbone's chat template if it has one. Add "
                "--apply_chat_template, or chat=false to model_args, and leave truncate out."
            )
        return prompt

    def continuation(self, context: str, text: str) -> Continuation:
        """Lay out `text` to be scored. A plain context is tokenized with it, and a token that spans both is scored."""
        if context.startswith(_CHAT_PREFIX) or not text:
            ids = self._codec.encode(text)
            return Continuation(self.response(context, len(ids)), tuple(ids))
        whole, given = self._codec.encode(context + text), self._codec.encode(context.rstrip())
        start = next((at for at, pair in enumerate(zip(whole, given, strict=False)) if pair[0] != pair[1]), len(given))
        return Continuation(self._text(whole[:start], len(whole[start:]), self._max_length), tuple(whole[start:]))

    def document(self, text: str) -> list[Continuation]:
        """Cut a text into windows that score each token once. The last also sees as much earlier text as fits."""
        ids, step = self._codec.encode(text), max(1, self._window - (self._bare.size - 1))
        windows = []
        for start in range(0, len(ids), step):
            part = tuple(ids[start : start + step])
            room = self._window - len(self._opening) - len(part) - len(self._bare.after)
            windows.append(Continuation(self._text(ids[max(0, start - room) : start], len(part), self._window), part))
        return windows

    def _chat(self, context: str) -> list[int]:
        try:
            return apply_template(self._codec.tokenizer, json.loads(context)["anchordlm_chat"])
        except (InputError, TemplateError) as error:
            raise InputError(
                f"{error} Try it without --system_instruction, or with --fewshot_as_multiturn false."
            ) from None

    def _text(self, ids: Sequence[int], length: int, limit: int) -> Canvas:
        return self._fit(self._opening if ids else self._bare.before, ids, length, self._bare.after, limit)

    def _fit(
        self, opening: tuple[int, ...], ids: Sequence[int], length: int, closing: tuple[int, ...], limit: int
    ) -> Canvas:
        room = limit - len(opening) - length - len(closing)
        if room < min(1, len(ids)):
            raise InputError(
                f"{length} tokens to write or score leave no room for a prompt in a row of {limit}. Lower length in "
                f"model_args, or raise max_length; the backbone's context is {self._codec.context} tokens."
            )
        if len(ids) > room and not self._truncate:
            raise InputError(
                f"A prompt of {len(ids)} tokens and {length} to write or score don't fit in a row of {limit}; the "
                f"backbone's context is {self._codec.context}. Use fewer shots, a lower length or a higher max_length, "
                "or add truncate=true to model_args to cut the start of such prompts."
            )
        return Canvas((*opening, *ids[max(0, len(ids) - room) :]), length, closing, is_hole=False)
