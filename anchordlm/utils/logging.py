"""Progress bars and log lines, on standard error, and the escaping of text from users and models."""

import logging
import os
import re
import sys

from tqdm import tqdm

from anchordlm.utils.errors import shortened

# Control characters but tab and newline, marks that reorder text, lone surrogates, and what XML forbids.
_UNSHOWABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def visible(text: str) -> str:
    """Replace each character that a terminal or a page can't show safely with its escape, such as \\x1b."""
    return _UNSHOWABLE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def _sanitize(record: logging.LogRecord) -> bool:
    """Shorten and escape a log line, since a label or a model's output may be huge or hold terminal codes."""
    record.msg, record.args = visible(shortened(record.getMessage())), ()
    return True


log = logging.getLogger("anchordlm")
log.addFilter(_sanitize)


def is_main_process() -> bool:
    """Return whether this process prints. Under torchrun only the first does."""
    return os.environ.get("RANK", "0") == "0"


def bar(name: str, total: int, done: int = 0) -> tqdm:
    """Make a progress bar, which only the main process shows. It is seldom redrawn when it goes to a file."""
    return tqdm(
        desc=visible(name),
        total=total,
        initial=done,
        file=sys.stderr,
        disable=not is_main_process(),
        leave=None,  # a bar within another goes once it is full
        dynamic_ncols=True,
        smoothing=0.05,
        mininterval=0.2 if sys.stderr.isatty() else 30,
        maxinterval=60,
        bar_format="{desc:<15} {percentage:3.0f}%|{bar}| {n}/{total} [{elapsed} spent, {remaining} left]",
    )
