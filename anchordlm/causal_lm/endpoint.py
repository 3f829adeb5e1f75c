"""A model behind an OpenAI-compatible API. It may be a closed diffusion model, but it can't be given anchors."""

import os
import re
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from math import ceil
from typing import Any

import requests
from requests.adapters import HTTPAdapter, Retry
from urllib3.exceptions import InvalidHeader

from anchordlm.causal_lm.baseline import Completion, Endpoint, NoReply, filling, left_side
from anchordlm.core.canvas import Hole, Prompt
from anchordlm.core.chat import as_messages, as_text
from anchordlm.core.decoding import Decoding
from anchordlm.utils.errors import InputError

_TRANSIENT = (408, 429, 500, 502, 503, 504, *range(520, 525), 529)  # the last are Cloudflare's, and "overloaded"
_FILL_PROMPT = "Reply with only the text that replaces <hole>, with its indentation.\n\n{0.prefix}<hole>{0.suffix}"
_FENCED = re.compile(r"```[^\n]*\n(.*?)\n?```", re.DOTALL)


def api_key(settings: Endpoint) -> str | None:
    """Read the API key, only from the variable that the recipe names, so that no key goes to the wrong server."""
    if settings.key_variable is None:
        return None
    key = os.environ.get(settings.key_variable, "").strip()
    if not re.fullmatch(r"[!-~]+", key):
        raise InputError(
            "endpoint.key_variable names an environment variable that holds no key. Set it to the API key."
        )
    return key


class Remote:
    """A `LeftToRightModel` that sends each prompt to an API, with retries and a limit on the rate."""

    measured: tuple[str, ...] = ()  # its time is mostly waiting

    def __init__(self, model: str, settings: Endpoint, chat: bool | None) -> None:
        self.model, self.settings = model, settings
        self.is_chat, self.key = chat is not False, api_key(settings)
        self.source: dict[str, str | None] = dict.fromkeys(["revision", "device", "dtype"])
        self.chunk = settings.concurrency  # a failure loses few of the replies that were paid for
        self.url = settings.url.rstrip("/") + ("/chat/completions" if self.is_chat else "/completions")
        wait_turn = self._wait_turn

        class Paced(Retry):
            def sleep(self, response: Any = None) -> None:
                """Wait for the backoff at least, or a short Retry-After would use up the retries within one quota."""
                time.sleep(max(self.get_backoff_time(), (response and self.get_retry_after(response)) or 0))
                wait_turn()

            def parse_retry_after(self, retry_after: str) -> float:
                if re.fullmatch(r"\d+\.\d+", retry_after):  # urllib3 reads only a date or whole seconds
                    retry_after = str(ceil(float(retry_after)))
                with suppress(InvalidHeader):
                    return super().parse_retry_after(retry_after)
                return 0

        retry = Paced(
            settings.retries,
            connect=min(settings.retries, 3),  # a wrong address shows in seconds
            allowed_methods=["POST"],
            status_forcelist=_TRANSIENT,
            backoff_factor=1,
            backoff_max=60,
            raise_on_status=False,
        )
        self.session = requests.Session()
        self.session.mount(self.url, HTTPAdapter(pool_maxsize=settings.concurrency, max_retries=retry))
        self._turn, self._next_start = threading.Lock(), 0.0

    def write(self, prompts: Sequence[Prompt], decoding: Decoding, seeds: Sequence[int]) -> list[Completion | NoReply]:
        with ThreadPoolExecutor(self.settings.concurrency) as pool:
            return list(pool.map(partial(self._write, decoding), prompts, seeds))

    def _request(self, decoding: Decoding, prompt: Prompt, seed: int) -> dict[str, Any]:
        if isinstance(prompt, Hole):
            prompt = _FILL_PROMPT.format(prompt) if self.is_chat else left_side(prompt)
        body = {
            "model": self.model,
            **({"messages": as_messages(prompt)} if self.is_chat else {"prompt": as_text(prompt)}),
            self.settings.length_field: decoding.length,
            "temperature": decoding.temperature,
            "top_p": decoding.top_p,
            "seed": seed % 2**31,
            **self.settings.body,
        }
        return {key: value for key, value in body.items() if value is not None}

    def _write(self, decoding: Decoding, prompt: Prompt, seed: int) -> Completion | NoReply:
        response = self._post(self._request(decoding, prompt, seed))
        try:
            reply = response.json()
            choice = reply["choices"][0]
            content = choice["message"].get("content") if self.is_chat else choice["text"]
            tokens = (reply.get("usage") or {}).get("completion_tokens")
            text, tokens = (content or "").encode(errors="replace").decode(), tokens and int(tokens)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise self._error(f"didn't answer as OpenAI's API does: {response.text}") from None
        self.source["revision"] = str(reply.get("system_fingerprint") or reply.get("model") or "") or None
        if content is None or (not text and choice.get("finish_reason") not in (None, "stop")):
            return NoReply(f"finish_reason: {choice.get('finish_reason')}", tokens)
        if isinstance(prompt, Hole) and self.is_chat:
            fenced = _FENCED.search(text)
            text = fenced[1] if fenced else text.strip("\n")
        elif isinstance(prompt, Hole):
            text = filling(prompt, text)
        return Completion(text, tokens)

    def _wait_turn(self) -> None:
        with self._turn:
            time.sleep(max(0, self._next_start - time.monotonic()))
            self._next_start = time.monotonic() + 60 / (self.settings.requests_per_minute or float("inf"))

    def _post(self, body: dict[str, Any]) -> requests.Response:
        self._wait_turn()
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        try:
            response = self.session.post(
                self.url, json=body, headers=headers, timeout=self.settings.timeout, allow_redirects=False
            )
        except requests.RequestException as error:
            raise self._error(f"can't be reached: {error}") from None
        if response.status_code != 200:
            raise self._error(f"answered {response.status_code}: {response.text}")
        return response

    def _error(self, cause: str) -> InputError:
        """Return an error with the key blanked out, since some servers echo it and the message goes into the report."""
        return InputError(f"{self.url} {cause.replace(self.key, '<key>') if self.key else cause:.400}")
