"""The interface of a left-to-right baseline, the settings of a remote one, and how a baseline fills a hole.

At a hole, a baseline continues the text before it. It sees neither the suffix nor the length, so it has less to go on
than a backbone. Only a chat endpoint is shown both sides.
"""

import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol, Self

from pydantic import Field, model_validator

from anchordlm.core.canvas import Hole, Prompt
from anchordlm.core.decoding import Decoding
from anchordlm.utils.validation import Settings


class Completion(NamedTuple):
    """A left-to-right model's text, with its length in tokens and its cost where those are known."""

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


class LeftToRightModel(Protocol):
    """A model that answers prompts with no anchors, to compare the backbones with."""

    source: dict[str, str | None]  # revision, device and dtype
    measured: tuple[str, ...]  # which of "seconds" and "peak_memory" this process can measure
    chunk: int  # how many prompts to run between two saves

    def write(
        self, prompts: Sequence[Prompt], decoding: Decoding, seeds: Sequence[int]
    ) -> Sequence[Completion | NoReply]:
        """Answer each prompt. Only `length`, `temperature` and `top_p` are read from `decoding`."""


class Endpoint(Settings):
    """How to reach a baseline behind an OpenAI-compatible API, with `engine: endpoint`.

    If a request fails on every retry, that row of the results is left unfinished. Run `compare` again to resume it. A
    reply with no text, as when a model spends its `length` on thinking, gets the status `no_reply`.
    """

    url: str
    """The API's base address, such as `https://host/v1`. Requests go to `/chat/completions`, or with `chat: false` to
    `/completions`.
    """
    key_variable: str | None = None
    """The environment variable that holds the API key. No other variable is read, and the key is never saved."""
    concurrency: int = Field(default=4, gt=0, le=256)
    """The most requests that each process has open at once."""
    requests_per_minute: float | None = Field(default=None, gt=0)
    """A rate limit for each process, retries included. By default there is none."""
    retries: int = Field(default=7, ge=0)
    """How often a request is sent again after a broken connection, a rate limit or a server error. Seven retries take
    about two minutes, or longer if the server's `Retry-After` asks for it.
    """
    timeout: float = Field(default=300.0, gt=0)
    """The seconds to wait for a reply."""
    length_field: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    """The field that carries `decoding.length`. OpenAI's reasoning models need `max_completion_tokens`."""
    body: dict[str, Any] = Field(default_factory=dict)
    """More fields for each request. A value of `null` removes that field."""

    @model_validator(mode="after")
    def _holds_no_secret(self) -> Self:
        """Check the settings, without repeating in a message a value that may be an API key."""
        if not re.fullmatch(r"https?://[^\s@?]+", self.url):
            raise ValueError(
                "url must look like https://host/v1, with no password or query. A key goes by key_variable."
            )
        if self.key_variable and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", self.key_variable):
            raise ValueError("key_variable is the name of an environment variable, such as MY_API_KEY, not the key.")
        if set_here := [key for key in ("temperature", "top_p", "seed") if self.body.get(key) is not None]:
            raise ValueError(f"body sets {set_here[0]}, so the results would misstate it. Use decoding and seeds.")
        return self


def left_side(hole: Hole) -> str:
    """Return a hole's prefix without its trailing white space, which most tokenizers join to the text after it."""
    return hole.prefix.rstrip()


def is_filled(hole: Hole, continuation: str) -> bool:
    """Tell whether a continuation has filled the hole, so that more text would change nothing."""
    text = filling(hole, continuation)
    return text != "" and filling(hole, continuation + "more") == text


def filling(hole: Hole, continuation: str) -> str:
    """Return the part of a continuation of `left_side` that fills the hole. A hole that ends a line takes one line."""
    removed = hole.prefix[len(left_side(hole)) :]
    if "\n" in removed:
        continuation, removed = continuation.partition("\n")[2].lstrip("\n"), removed.rpartition("\n")[2]
    continuation = continuation.removeprefix(removed)
    return continuation.partition("\n")[0] if hole.suffix.startswith(("\n", "\r\n")) else continuation
