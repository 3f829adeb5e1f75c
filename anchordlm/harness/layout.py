"""The harness's texts as canvases. There a task writes the whole prompt, so no template is added unasked."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from jinja2 import TemplateError

from anchordlm.backbones.codec import Codec
from anchordlm.core.canvas import Canvas, Hole
from anchordlm.core.chat import apply_template
from anchordlm.utils.errors import InputError

_CHAT = '{"anchordlm_chat": '
_WINDOW = 2048  # of a document, unless max_length is given; each masked token takes a row of logits


class Scored(NamedTuple):
    """A canvas, and the tokens whose likelihood on it is wanted."""

    canvas: Canvas
    ids: tuple[int, ...]


def write_chat(messages: list[dict[str, str]], add_generation_prompt: bool) -> str:
    """A chat passes through the harness as JSON: once rendered, the user's words couldn't be found for a policy."""
    return json.dumps({"anchordlm_chat": messages, "add_generation_prompt": add_generation_prompt}, ensure_ascii=False)


def question(context: str) -> str:
    """What a policy reads: the text, or a chat's last message from the user."""
    if not context.startswith(_CHAT):
        return context
    messages = json.loads(context)["anchordlm_chat"]
    return next((message["content"] for message in reversed(messages) if message["role"] == "user"), "")


class Layout:
    """Rows of at most `max_length` tokens. A longer context is refused, or with `truncate` loses its start."""

    def __init__(self, codec: Codec, max_length: int | None, truncate: bool = False) -> None:
        self._truncate = truncate
        self._codec, self._most = codec, max_length or codec.context
        self._bare = codec.canvas(Hole("", ""), 1)  # the least that the model needs around a text
        self._opening = codec.canvas(Hole("1", ""), 1).before[: -len(codec.encode("1"))]
        self._window = max_length or min(codec.context, _WINDOW)

    def response(self, context: str, length: int) -> Canvas:
        if context.startswith(_CHAT):
            return self._fit((), self._chat(context), length, (), self._most)
        return self._text(self._codec.encode(context), length, self._most)

    def continuation(self, context: str, text: str) -> Scored:
        """Plain text is tokenized whole, and scored from the first token that the context's own words don't fix."""
        if context.startswith(_CHAT) or not text:
            ids = self._codec.encode(text)
            return Scored(self.response(context, len(ids)), tuple(ids))
        whole, given = self._codec.encode(context + text), self._codec.encode(context.rstrip())
        start = next((at for at, pair in enumerate(zip(whole, given, strict=False)) if pair[0] != pair[1]), len(given))
        return Scored(self._text(whole[:start], len(whole[start:]), self._most), tuple(whole[start:]))

    def document(self, text: str) -> list[Scored]:
        """Each token is in one window. The last sees as much of the text before it as it has room for."""
        ids, step = self._codec.encode(text), max(1, self._window - (self._bare.size - 1))
        parts = {start: tuple(ids[start : start + step]) for start in range(0, len(ids), step)}
        return [
            Scored(self._text(ids[max(0, start - self._room(len(part))) : start], len(part), self._window), part)
            for start, part in parts.items()
        ]

    def _room(self, length: int) -> int:
        return self._window - len(self._opening) - length - len(self._bare.after)

    def _chat(self, context: str) -> list[int]:
        try:
            return apply_template(self._codec.tokenizer, json.loads(context)["anchordlm_chat"])
        except (InputError, TemplateError) as error:
            raise InputError(
                f"{error} Try it without --system_instruction, or with --fewshot_as_multiturn false."
            ) from None

    def _text(self, ids: Sequence[int], length: int, most: int) -> Canvas:
        return self._fit(self._opening if ids else self._bare.before, ids, length, self._bare.after, most)

    def _fit(
        self, opening: tuple[int, ...], ids: Sequence[int], length: int, closing: tuple[int, ...], most: int
    ) -> Canvas:
        room = most - len(opening) - length - len(closing)
        if room < bool(ids):
            raise InputError(
                f"{length} tokens to write or score leave no room for a prompt in a row of {most}. Lower length in "
                f"model_args, or raise max_length; the backbone's context is {self._codec.context} tokens."
            )
        if len(ids) > room and not self._truncate:
            raise InputError(
                f"A prompt of {len(ids)} tokens and {length} to write or score don't fit in a row of {most}; the "
                f"backbone's context is {self._codec.context}. Use fewer shots, a lower length or a higher max_length, "
                "or add truncate=true to model_args to cut the start of such prompts."
            )
        return Canvas((*opening, *ids[max(0, len(ids) - room) :]), length, closing, is_hole=False)
