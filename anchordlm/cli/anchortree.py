"""The `anchortree` command."""

import json
from pathlib import Path

from rich.console import Console
from rich.text import Text

from anchordlm.anchortree.settings import AnchorTree
from anchordlm.anchortree.syntax import MARKDOWN, MAX_CHARACTERS, SUFFIXES, leaves
from anchordlm.anchortree.weights import weight
from anchordlm.cli.text import plain
from anchordlm.utils.errors import InputError
from anchordlm.utils.validation import validate

_LIGHTEST, _HEAVIEST = (255, 244, 204), (240, 110, 20)


def show_weights(path: Path, language: str | None, decay: float, as_json: bool) -> None:
    validate(AnchorTree, {"decay": decay}, "--")
    language = language.lower() if language else {**SUFFIXES, ".txt": "python"}.get(path.suffix.lower() or ".py")
    if language is None:
        raise InputError(f"The suffix of {path} names no language that is known. Give one with --language.")
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except UnicodeDecodeError:
        raise InputError(f"{path} isn't UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from None
    weighed = [(leaf.start, leaf.end, weight(leaf, decay)) for leaf in leaves(text, language)]
    if as_json:
        for start, end, value in weighed:
            print(json.dumps({"text": text[start:end], "start": start, "end": end, "weight": value}))
        return
    console, shown, done = Console(highlight=False, soft_wrap=True), Text(), 0
    for start, end, value in weighed:
        if value:
            shown.append_text(plain(text[done:start], "dim")).append_text(plain(text[start:end], _colour(value)))
            if not console.color_system or console.no_color:
                shown.append(f"[{value:.2f}]")
            done = end
    for line in shown.append_text(plain(text[done:], "dim")).split():
        console.print(line)
    if not done:
        where = "fenced code" if language == MARKDOWN else "code"
        console.print(f"No keyword or identifier was found in {where}, so every weight is 0.")
    elif console.color_system and not console.no_color:
        console.print(Text.assemble("\nweight 0 ", *((f" {fifth / 5} ", _colour(fifth / 5)) for fifth in range(1, 6))))


def _colour(value: float) -> str:
    parts = (round(light + value * (heavy - light)) for light, heavy in zip(_LIGHTEST, _HEAVIEST, strict=True))
    return "black on rgb({},{},{})".format(*parts)
