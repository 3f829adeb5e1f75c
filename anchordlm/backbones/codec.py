"""Turn text into a backbone's canvases and back. This needs no weights."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import takewhile
from numbers import Integral
from typing import Any

from anchordlm.core.canvas import Anchor, Canvas, Hole, Prompt
from anchordlm.core.chat import Chat, apply_template, as_text
from anchordlm.core.task import Task
from anchordlm.utils.errors import AnchorError, ContextError, InputError

_CLOSING = " \t\r\n.,;:!?)]}%'-"  # a suffix that begins so needs no space before it
_END_TAG = "[/Answer]"  # dllm-hub's ModernBERT chat models end a turn with this plain text
# English function words that are no keywords in code.
_FUNCTION_WORDS = """a an the this that these those it its he him his she her they them their we us our you your me my
am are was were be been being has have had does did will would shall should can could may might must of to on at by into
onto than but so nor also too very there here which who whom whose what"""


class Codec:
    """A tokenizer, with what the sampler must know of its model. `Family` explains most of the arguments.

    The end token of a model with an `expand_id` ends nothing. It is the `delete_id`, and spells no text.
    A model with a `canvas_size` denoises that many tokens at a time, after an encoder has read what comes before them.
    """

    def __init__(
        self,
        tokenizer: Any,
        context: int,
        mask_id: int | None = None,
        end_ids: Iterable[int] = (),
        shift: bool = False,
        block: int | None = None,
        *,
        canvas_size: int | None = None,
        causal_context: bool = False,
        expand_id: int | None = None,
        framed: bool = False,
    ) -> None:
        if mask_id is None and tokenizer.mask_token_id is None:
            raise InputError(f"The tokenizer of '{tokenizer.name_or_path}' has no mask token. Use a masked LM.")
        self.tokenizer, self.context, self.shift, self.block = tokenizer, context, shift, block
        self.canvas_size, self.causal_context, self.expand_id = canvas_size, causal_context, expand_id
        self.diffusion = "masked"  # the name of its noise process, which `denoising.diffusion_of` looks up
        self.vocab_size = len(tokenizer)  # the tokens that noise is drawn from
        self.predicts_weights = False  # whether the model has a head for anchor weights
        self.mask_id: int = tokenizer.mask_token_id if mask_id is None else mask_id
        self.pad_id: int = tokenizer.pad_token_id if tokenizer.pad_token_id is not None else self.mask_id
        tokenizer_end = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        ends = [token for token in (tokenizer_end, *end_ids) if token is not None]
        self.end_id: int | None = next(iter(ends), None)  # what fills a canvas after the response
        self.delete_id = None if expand_id is None else tokenizer_end
        self.end_ids = frozenset(ends if expand_id is None else ())
        added = (index for index, token in tokenizer.added_tokens_decoder.items() if token.special)
        own = [self.mask_id] if expand_id is None else [self.mask_id, expand_id]
        self.special_ids = frozenset([*tokenizer.all_special_ids, *added, *ends, *own])
        # The tokens that the model expects around any text, such as [CLS] and [SEP].
        sample = tokenizer("1", return_special_tokens_mask=True)
        inner = [index for index, is_frame in enumerate(sample["special_tokens_mask"]) if not is_frame]
        self._opening, self._closing = sample["input_ids"][: inner[0]], sample["input_ids"][inner[-1] + 1 :]
        if framed:
            self._opening, self._closing = [tokenizer.bos_token_id], [tokenizer.eos_token_id]
        self._spell = partial(tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        self._word = sample["input_ids"][inner[0] : inner[-1] + 1]
        self._word_size = len(self._spell(self._word))
        # WordPiece and SentencePiece begin any text as a new word, and drop that word's space when they decode it.
        self.adds_space = self.continuation(self._word).startswith(" ")

    def encode(self, text: str) -> list[int]:
        """Return the text's tokens. The name of a special token is encoded as plain text."""
        return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Return the text's tokens, and the span of characters that each one covers."""
        if not self.tokenizer.is_fast:
            raise InputError("Labels need a tokenizer that gives offsets, and this backbone has no tokenizer.json.")
        encoding = self.tokenizer(
            text, add_special_tokens=False, split_special_tokens=True, verbose=False, return_offsets_mapping=True
        )
        return encoding["input_ids"], encoding["offset_mapping"]

    def decode(self, token_ids: Sequence[int], min_length: int = 0) -> str:
        """Return the text up to the end token. An end tag within the first `min_length` tokens is dropped."""
        text = self._spell(list(takewhile(lambda token: token not in self.end_ids, token_ids)))
        if _END_TAG not in (self.tokenizer.chat_template or ""):
            return text
        return text.replace(_END_TAG, "", self._spell(token_ids[:min_length]).count(_END_TAG)).partition(_END_TAG)[0]

    def continuation(self, token_ids: Sequence[int]) -> str:
        """Return what the tokens add to a text that they follow, with any space before them."""
        return self._spell([*self._word, *token_ids])[self._word_size :]

    def text(self, canvas: Canvas, token_ids: Sequence[int], min_length: int = 0) -> str:
        """Return a response, or what stands between a hole's prefix and suffix when the whole row is decoded."""
        if not (self.adds_space and (hole := canvas.hole)):
            return self.decode(token_ids, min_length)
        text = self.continuation(token_ids)
        if not hole.prefix or (hole.prefix[-1].isspace() and not self.continuation(canvas.before[-4:])[-1:].isspace()):
            text = text.removeprefix(" ")  # the text begins here, or the prefix has the space
        needs_space = hole.suffix[:1] not in _CLOSING and self.continuation(canvas.after[:4]).startswith(" ")
        return f"{text} " if needs_space and not text[-1:].isspace() else text

    def cut_off(self, anchors: Sequence[Anchor], token_ids: Sequence[int], min_length: int) -> list[Anchor]:
        """Return the anchors that lie after the end of the text."""
        later = [anchor for anchor in anchors if anchor.position >= min_length]
        whole = self.decode(token_ids, min_length) if later else ""
        return [anchor for anchor in later if self.decode(token_ids[: anchor.position], min_length) == whole]

    def start(self, anchor: Anchor, length: int) -> int:
        """Return the position of an anchor's first token, on a canvas of `length`."""
        return anchor.position if anchor.position >= 0 else length + anchor.position + 1 - len(self.encode(anchor.text))

    def end(self, anchor: Anchor, length: int) -> int:
        """Return the position after an anchor's last token, on a canvas of `length`."""
        return self.start(anchor, length) + len(self.encode(anchor.text))

    def fits(self, anchors: Sequence[Anchor], length: int) -> bool:
        try:
            self.pin(anchors, length)
        except AnchorError:
            return False
        return True

    def kept(self, token_ids: Sequence[int]) -> int:
        """Return the number of tokens up to and including the first end token."""
        return next((at + 1 for at, token in enumerate(token_ids) if token in self.end_ids), len(token_ids))

    def written(self, token_ids: list[int]) -> list[int]:
        """Return the tokens up to and including the first end token."""
        return token_ids[: self.kept(token_ids)]

    def pieces(self, token_ids: Sequence[int], follows_text: bool = False) -> list[str | None]:
        """Return each token's text, or None for an end token. A character goes to the token that completes it."""
        if follows_text and self.adds_space:
            return self.pieces([*self._word, *token_ids])[len(self._word) :]
        spell = self._spell
        pieces: list[str | None] = []
        context = done = 0  # a token is spelled after the piece before it, which decides any space between them
        for index, token in enumerate(token_ids):
            text = "" if token in self.end_ids else spell(token_ids[context : index + 1])
            if text.endswith("\N{REPLACEMENT CHARACTER}") and index - done < 3 and index + 1 < len(token_ids):
                pieces.append("")
            else:
                pieces.append(None if token in self.end_ids else text[len(spell(token_ids[context:done])) :])
                context, done = done, index + 1
        return pieces

    def anchor_tokens(self) -> list[bool]:
        """Return, for each token of the vocabulary, whether it spells part of a keyword, a name or a content word.

        One rule serves code and prose, so the sampler needn't know which it is writing. Special tokens spell nothing.
        """
        ids = [[token] for token in range(len(self.tokenizer))]
        words = self.tokenizer.batch_decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        skipped = set(_FUNCTION_WORDS.split())
        return [word.strip().isidentifier() and word.strip().lower() not in skipped for word in words]

    def prompts(self, items: Sequence[Prompt | Task]) -> list[Prompt]:
        """Turn a caller's list of strings, chats, holes or tasks into the prompts that the backbone is shown."""
        is_single = isinstance(items, str | Hole | Task)
        if is_single or not all(isinstance(item, str | list | Hole | Task) for item in items):
            raise InputError("prompts must be a list of strings, chats, Holes or Tasks. For one prompt, pass [prompt].")
        chats = (Chat(item) if isinstance(item, list) else item for item in items)
        return [self.prompt(item) if isinstance(item, Task) else item for item in chats]

    def prompt(self, task: Task) -> Prompt:
        """Return what the backbone is shown of a task. A hole of no stated length is as long as its reference."""
        if isinstance(shown := task.shown, Hole) and shown.length is None and task.reference:
            return Hole(shown.prefix, shown.suffix, len(self.encode(task.reference)))
        return shown

    def canvas(self, prompt: Prompt, length: int) -> Canvas:
        """Lay out a prompt with `length` positions to fill. A hole of unknown length is laid out at its longest."""
        if isinstance(prompt, Hole):
            length = prompt.lengths(length)[-1]
            if length < 1:
                raise InputError(f"A hole must be at least 1 token long, not {length}.")
            before, after = self._opening + self.encode(prompt.prefix), self._suffix(prompt.suffix) + self._closing
        elif self.tokenizer.chat_template:
            before, after = apply_template(self.tokenizer, prompt), []
        else:
            before, after = self._opening + self.encode(as_text(prompt)), self._closing
        # These models need a token before the first one that they predict.
        if (self.shift or self.canvas_size or self.causal_context) and not before:
            before = [self.pad_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id]
        hole = prompt if isinstance(prompt, Hole) else None
        canvas = Canvas(tuple(before), length, tuple(after), bool(hole), hole)
        if canvas.size > self.context:
            raise ContextError(
                f"The prompt ({canvas.size - length} tokens) and the canvas ({length}) exceed the backbone's "
                f"context of {self.context} tokens. Shorten the prompt or lower the length."
            )
        return canvas

    def _suffix(self, text: str) -> list[int]:
        """Encode a hole's suffix, without any token for a leading space that only the tokenizer adds."""
        ids = self.encode(text)
        is_added = self.adds_space and self.continuation(ids[:1]) == " " and not text.startswith(" ")
        return ids[1:] if is_added else ids

    def pin(self, anchors: Sequence[Anchor], length: int) -> tuple[int | None, ...]:
        """Return, for each of `length` positions, the token that an anchor puts there, or None.

        An anchor that wouldn't appear as it is given is refused.
        """
        pinned: list[int | None] = [None] * length
        ending_at: dict[int, Anchor] = {}
        for anchor in anchors:
            if not (
                isinstance(anchor, Anchor)
                and isinstance(anchor.text, str)
                and isinstance(anchor.position, int | Integral)
            ):
                raise AnchorError("malformed", f'{anchor!r} must look like Anchor("while", 12): text, then position.')
            ids = self.encode(anchor.text)
            end = (start := self.start(anchor, length)) + len(ids)
            if not ids:
                raise AnchorError("malformed", f"{anchor} has no tokens. Give it some text.")
            if start < 0 or end > length:
                raise AnchorError(
                    "out_of_range",
                    f"{anchor} covers positions {start} to {end - 1}, but the canvas has 0 to {length - 1}.",
                )
            if any(token is not None for token in pinned[start:end]):
                raise AnchorError("overlapping", f"{anchor} overlaps another anchor. Move one of them.")
            spelled = self.continuation(ids)
            if self._bare(spelled) != self._bare(anchor.text):
                raise AnchorError("malformed", f"The tokenizer would turn {anchor} into {spelled!r}. Give other text.")
            pinned[start:end], ending_at[end] = ids, anchor
        if self.adds_space:
            self._check_joins(anchors, ending_at, length)
        return tuple(pinned)

    def _check_joins(self, anchors: Sequence[Anchor], ending_at: dict[int, Anchor], length: int) -> None:
        """Refuse two touching anchors between which the tokenizer would put a space."""
        for anchor in anchors:
            before = ending_at.get(self.start(anchor, length))
            is_joined = before and not (before.text[-1].isspace() or anchor.text[0].isspace())
            if is_joined and self.continuation(self.encode(anchor.text)).startswith(" "):
                raise AnchorError(
                    "malformed",
                    f"The tokenizer would put a space between {before} and {anchor}. Make them one anchor, or begin "
                    "the second with a space.",
                )

    def _bare(self, text: str) -> str:
        """Strip the spaces around a text that this tokenizer adds or drops by itself."""
        return text.removeprefix(" ").removesuffix(" ") if self.adds_space else text
