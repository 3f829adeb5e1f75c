"""Count the tokens of lines, to cut a context to a length. The count is the same for every backbone."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Annotated

from pydantic import Field
from tokenizers import Tokenizer

from anchordlm import InputError

Context = Annotated[int, Field(ge=16)]
Count = Callable[[str], int]
_CHARACTERS_A_TOKEN = 4


def line_counter(tokenizer: str | None) -> Count:
    """A line's tokens, with its line break. `tokenizer` is a hub id, a model's folder or a tokenizer.json."""
    if tokenizer is None:
        return lambda line: math.ceil((len(line) + 1) / _CHARACTERS_A_TOKEN)
    path = Path(tokenizer, "tokenizer.json") if Path(tokenizer).is_dir() else Path(tokenizer)
    try:
        loaded = Tokenizer.from_file(str(path)) if path.exists() else Tokenizer.from_pretrained(tokenizer)
    except Exception as error:  # the library raises the bare class
        raise InputError(
            f"Can't load the tokenizer '{tokenizer}' ({error!s:.120}). Give env.tokenizer a hub id or a folder with a "
            f"tokenizer.json, or null to count {_CHARACTERS_A_TOKEN} characters as a token."
        ) from None
    loaded.no_truncation()
    loaded.no_padding()
    return cache(lambda line: len(loaded.encode(line + "\n", add_special_tokens=False)))


def fitting(sizes: Iterable[int], budget: float) -> int:
    """How many of the first lines fit."""
    return bisect_right(list(accumulate(sizes)), budget)
