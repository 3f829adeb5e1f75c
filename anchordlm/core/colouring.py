"""Draw a rollout's text for a notebook, coloured by the step that wrote each part.

Colours are opaque and carry black text, so they read the same on any theme. None is the only cue: an anchor is also
bold and boxed, and other text has its step's number above it.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from anchordlm.utils.html import as_text, output, paragraph

ANCHOR = 0  # the step of a pinned token
_FIRST_COLOUR, _LAST_COLOUR = (226, 240, 255), (84, 150, 240)
_PINNED = "background:#ffd84d;color:#000;font-weight:bold;border:1px solid #6b4e00;border-radius:2px"
_FAINT = "opacity:.7"
_LABEL = "position:absolute;left:0;top:-1.15em;font-size:.62em;line-height:1;white-space:pre;user-select:none"
_CODE = "font-family:Menlo,Consolas,monospace;white-space:pre-wrap;overflow-wrap:anywhere"
_CANVAS = f"{_CODE};line-height:2.2;margin:0;padding:.4em 0 0;background:none"
_CONTEXT_LINES, _CONTEXT_CHARACTERS = 4, 400  # that are shown on each side of a hole
_MOST_EDITS = 20


class Span(NamedTuple):
    text: str
    step: int | None  # None where the backbone wrote it at a step that isn't known


class Picture(NamedTuple):
    """What is drawn of one rollout."""

    spans: Sequence[Span]
    facts: Sequence[str]
    prefix: str = ""
    suffix: str = ""
    edits: Sequence[tuple[str, str]] = ()  # each span of a draft that was unpinned, and what took its place


def draw(pictures: Sequence[Picture], total: int | None = None) -> str:
    """Return the pictures above one legend. With a `total`, they are the first of a list, and get their indices."""
    parts = [_rollout(picture, "" if total is None else f"[{index}] ") for index, picture in enumerate(pictures)]
    if total and total > len(pictures):
        parts.append(paragraph(f"These are the first {len(pictures)} of {total:,}. Slice the list to see others."))
    return output(*parts, _legend(pictures))


def _rollout(picture: Picture, index: str) -> str:
    last = max((span.step or 0 for span in picture.spans), default=0)
    runs = (Span("".join(span.text for span in run), step) for step, run in groupby(picture.spans, lambda s: s.step))
    before = "\n".join(picture.prefix.split("\n")[-_CONTEXT_LINES - 1 :])[-_CONTEXT_CHARACTERS:]
    after = "\n".join(picture.suffix.split("\n")[: _CONTEXT_LINES + 1])[:_CONTEXT_CHARACTERS]
    text = "".join(
        [
            _styled(before if before == picture.prefix else f"…{before}", _FAINT),
            *(html for run in runs for html in _coloured(run, last)),
            _styled(after if after == picture.suffix else f"{after}…", _FAINT),
        ]
    )
    facts = paragraph(as_text(index + " · ".join(picture.facts)), f"font-size:.85em;{_FAINT}")
    return f'<div style="margin-bottom:.8em">{facts}<pre style="{_CANVAS}">{text}</pre>{_edits(picture.edits)}</div>'


def _coloured(span: Span, last: int) -> Iterator[str]:
    """Yield a span line by line. One of line breaks alone gets a sign, so that there is something to colour."""
    lines = span.text.replace("\r\n", "\n").split("\n")
    style = _PINNED if span.step == ANCHOR else _shade(((span.step or 1) - 1) / max(1, last - 1))
    for number, line in enumerate(lines):
        if number:
            yield "\n"
        if line:
            yield _labelled(line, span.step, style)
        elif not number and span.text and not any(lines):
            yield _labelled("↵", span.step, f"{style};user-select:none")


def _labelled(text: str, step: int | None, style: str) -> str:
    if not step:
        return _styled(text, style)
    spare = max(0.0, 0.62 * len(str(step)) + 0.7 - len(text))  # keeps a long number clear of the next one
    label = f'<sup style="{_LABEL}">{step}</sup>'
    return f'<span style="position:relative;margin-right:{spare:.1f}ch">{label}{_styled(text, style)}</span>'


def _shade(share: float) -> str:
    parts = (round(first + share * (last - first)) for first, last in zip(_FIRST_COLOUR, _LAST_COLOUR, strict=True))
    return "background:rgb({},{},{});color:#000".format(*parts)


def _styled(text: str, style: str) -> str:
    return f'<span style="{style}">{as_text(text)}</span>'


def _edits(edits: Sequence[tuple[str, str]]) -> str:
    def code(text: str) -> str:
        return _styled(repr(text), _CODE) if text else "nothing"

    lines = [f"Replaced {code(old)} with {code(new)}" for old, new in edits[:_MOST_EDITS]]
    if len(edits) > _MOST_EDITS:
        lines.append(f"and {len(edits) - _MOST_EDITS:,} more")
    return "".join(paragraph(line, "font-size:.85em") for line in lines)


def _legend(pictures: Iterable[Picture]) -> str:
    steps = {span.step for picture in pictures for span in picture.spans}
    keys = [f"{_styled('anchor', _PINNED)} pinned beforehand"] if ANCHOR in steps else []
    if steps - {ANCHOR, None}:
        shades = _styled(" early ", _shade(0)) + _styled(" late ", _shade(1))
        keys.append(f"{shades} written by the backbone, at the step shown above it")
    elif None in steps:
        keys.append(f"{_styled(' text ', _shade(0))} written by the backbone")
    return paragraph(" &emsp; ".join(keys), "font-size:.85em")
