"""How to reach a model behind an API."""

import re
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from anchordlm.utils.validation import Settings


class Endpoint(Settings):
    url: str
    key_variable: str | None = None
    concurrency: int = Field(default=4, gt=0, le=256)
    requests_per_minute: float | None = Field(default=None, gt=0)
    retries: int = Field(default=7, ge=0)  # they span two minutes
    timeout: float = Field(default=300.0, gt=0)
    length_field: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    body: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _holds_no_secret(self) -> Self:
        """These messages don't repeat the value, which may be a key."""
        if not re.fullmatch(r"https?://[^\s@?]+", self.url):
            raise ValueError(
                "url must look like https://host/v1, with no password or query. A key goes by key_variable."
            )
        if self.key_variable and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", self.key_variable):
            raise ValueError("key_variable is the name of an environment variable, such as MY_API_KEY, not the key.")
        if set_here := [key for key in ("temperature", "top_p", "seed") if self.body.get(key) is not None]:
            raise ValueError(f"body sets {set_here[0]}, so the results would misstate it. Use decoding and seeds.")
        return self
