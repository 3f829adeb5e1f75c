"""Progress bars and log lines, on standard error."""

import logging
import os
import sys

from tqdm import tqdm

from anchordlm.utils.text import shortened, visible


def _as_text(record: logging.LogRecord) -> bool:
    """A label or a model's output may hold escape codes."""
    record.msg, record.args = visible(shortened(record.getMessage())), ()
    return True


log = logging.getLogger("anchordlm")
log.addFilter(_as_text)


def bar(name: str, total: int, done: int = 0) -> tqdm:
    """A bar with the time left. It redraws seldom when it goes to a file."""
    return tqdm(
        desc=visible(name),
        total=total,
        initial=done,
        file=sys.stderr,
        disable=os.environ.get("RANK", "0") != "0",
        leave=None,  # a bar within another goes once it is full
        dynamic_ncols=True,
        smoothing=0.05,
        mininterval=0.2 if sys.stderr.isatty() else 30,
        maxinterval=60,
        bar_format="{desc:<16}{percentage:3.0f}%|{bar}| {n}/{total} [{elapsed} spent, {remaining} left]",
    )
