"""Run `python ARGUMENTS` in this process, and write down where its time went: timed.py FILE CLOCK ARGUMENTS.

A timer looks at the main thread's stack a hundred times a second. So the job runs unchanged, and imports all that it
needs by itself.
"""

import json
import resource
import runpy
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from types import FrameType

_INTERVAL = 0.01
_BACKBONE = ("Backbone.trunk", "Backbone.head", "outputs_at")  # every forward pass of a backbone is made in these
_TORCH = ("Module._call_impl", "Tensor.backward", "Optimizer.profile_hook_step.<locals>.wrapper")


def activity(frame: FrameType | None) -> str:
    """Name what a stack is doing."""
    names = set()
    while frame:
        names.add(frame.f_code.co_qualname)
        frame = frame.f_back
    if "_find_and_load" in names:
        return "imports"
    if names.intersection(_BACKBONE):
        return "backbone"
    return "models" if names.intersection(_TORCH) else "rest"


class Watch:
    """Adds up the seconds of each activity. It also keeps the peak memory, whose count an evaluation resets."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock, self.mark, self.peak = clock, clock(), 0
        self.seconds = Counter[str]()

    def look(self, _signal: int, frame: FrameType | None) -> None:
        start, self.mark = self.mark, self.clock()
        self.seconds[activity(frame)] += self.mark - start  # type: ignore[assignment]
        self.peak = max(self.peak, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def main(file: str, clock: str, program: str, *arguments: str) -> None:
    watch = Watch(time.process_time if clock == "cpu" else time.perf_counter)
    signal.signal(signal.SIGALRM, watch.look)
    signal.setitimer(signal.ITIMER_REAL, _INTERVAL, _INTERVAL)
    try:
        sys.argv = [*arguments] if program == "-m" else [program, *arguments]
        if program == "-m":
            runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(program, run_name="__main__")
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        Path(file).write_text(json.dumps({**watch.seconds, "mebibytes": watch.peak / 2**10}))


if __name__ == "__main__":
    main(*sys.argv[1:])
