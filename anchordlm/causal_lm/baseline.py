"""What every baseline offers, and how one that sees only the left side fills a hole."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from anchordlm.core.canvas import Hole, Prompt
from anchordlm.core.decoding import Decoding


class Completion(NamedTuple):
    text: str
    tokens: int | None = None
    flops: int | None = None
    token_ids: Sequence[int] | None = None  # what a local model wrote, with its end token


class NoReply(NamedTuple):
    """A server's reply that holds no text, as when a model spends all its tokens on thinking."""

    cause: str
    tokens: int | None
    text: str = ""
    flops: None = None
    token_ids: Sequence[int] = ()


class Baseline(Protocol):
    source: dict[str, str | None]  # revision, device and dtype
    measured: tuple[str, ...]  # those of seconds and peak_memory that this process can tell
    chunk: int  # prompts between two saves

    def write(
        self, prompts: Sequence[Prompt], decoding: Decoding, seeds: Sequence[int]
    ) -> Sequence[Completion | NoReply]:
        """Of `decoding`, only `length`, `temperature` and `top_p` apply."""


def left_side(hole: Hole) -> str:
    """Without its last white space, which most tokenizers join to what follows: a line break to its indent."""
    return hole.prefix.rstrip()


def is_filled(hole: Hole, continuation: str) -> bool:
    """Whether more text could change nothing."""
    return (text := filling(hole, continuation)) != "" and filling(hole, continuation + "more") == text


def filling(hole: Hole, continuation: str) -> str:
    """The part of a continuation of `left_side` that goes in the hole. One that ends a line takes one line."""
    removed = hole.prefix[len(left_side(hole)) :]
    if "\n" in removed:
        continuation, removed = continuation.partition("\n")[2].lstrip("\n"), removed.rpartition("\n")[2]
    continuation = continuation.removeprefix(removed)
    return continuation.partition("\n")[0] if hole.suffix.startswith(("\n", "\r\n")) else continuation
