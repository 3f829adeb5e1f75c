"""Settings of the whole process, for our own programs. Importing the library applies none of them."""

import atexit
import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager


def set_up_process() -> None:
    """Make torch's threads and Python's collector cheaper. This must run before torch is imported."""
    # Torch's idle threads spin 300,000 times by default, and so hold a core that a waiting thread could use.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    # Torch and transformers create many long-lived objects, and collecting over them costs seconds at start and exit.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Collect no garbage during the imports of torch and transformers, and leave their objects out of later rounds."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
