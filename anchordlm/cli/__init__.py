"""The `anchordlm` program: it sets up the process, runs a command, and prints a user's mistake as one line."""

import logging
import os
import signal
import sys

from tqdm import tqdm

from anchordlm.cli.commands import app
from anchordlm.utils.errors import InputError
from anchordlm.utils.logging import is_main_process, visible
from anchordlm.utils.process import set_up_process

__all__ = ["app", "main"]


def main() -> None:
    set_up_process()
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # a model may write any character
    log = logging.getLogger("anchordlm")
    log.addHandler(_TqdmHandler())
    log.setLevel(logging.INFO if is_main_process() else logging.ERROR)
    log.propagate = False
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a background job ignores Ctrl-C
        signal.signal(signal.SIGINT, _interrupt)
    try:
        app(prog_name="anchordlm")
    except (InputError, OSError) as error:
        cause = f"{error.filename}: {error.strerror}." if isinstance(error, OSError) and error.filename else error
        print(visible(f"Error: {cause}"), file=sys.stderr)
        sys.exit(2)


def _interrupt(*_: object) -> None:
    """Handle the first Ctrl-C. A reward may catch it, or hang in another thread, so the second ends the process."""
    signal.signal(signal.SIGINT, lambda *_: os._exit(128 + signal.SIGINT))
    raise KeyboardInterrupt


class _TqdmHandler(logging.Handler):
    """Writes log lines above the progress bars."""

    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stderr)
