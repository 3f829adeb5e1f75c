"""Note which lines of a draft run, in the answer's process. The judge reads the notes in observing.py.

They are kept in a file that is mapped into memory, so they outlast a process that is killed for its time. The file is
an array of integers. The first is the number of steps that may still be traced, and each other is that number as it
stood when the line of that number last ran. Once the steps are used up, the draft runs at full speed.
"""

import os
import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

from .protocol import PROJECT_ROOT, SETUP_FILE, Channel
from .rpc import Connection

RAISED_AT = "raised_at_lines"  # an exception's attribute, with the draft's lines in its traceback, innermost first
MAX_FRAMES = 50


class TracedConnection(Connection):
    """The answer's end of a connection, which traces the code in `file` whenever it serves the judge."""

    def __init__(self, channel: Channel, file: str) -> None:
        import mmap  # importing it at the top would slow every fork

        super().__init__(channel, is_judge=False)
        self._file, self._marks = file, memoryview(mmap.mmap(2, 0)).cast("i")
        os.dup2(1, 2)  # the file came in place of standard error
        self._note = _trace_function(self._marks, file)

    def traced(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function with the tracing on, and note in any exception where it was raised."""
        earlier = sys.gettrace()
        if self._marks[0] > 0:
            sys.settrace(self._note)
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            sys.settrace(None)
            lines, place = [], error.__traceback__
            while place:
                if place.tb_frame.f_code.co_filename == self._file:
                    lines.append(place.tb_lineno)
                place = place.tb_next
            if isinstance(error, RecursionError) and len(lines) > 1:  # name the call, not where the stack ran out
                lines.pop()
            vars(error).setdefault(RAISED_AT, tuple(dict.fromkeys(reversed(lines)))[:MAX_FRAMES])
            raise
        finally:
            sys.settrace(earlier)

    def _serve(self, request: str, handle: int, *details: Any) -> Any:
        if request == "call":  # `_call` drops the traceback, so the function is traced inside it
            return self._call(partial(self.traced, self.exported[handle]), *details)
        return self.traced(super()._serve, request, handle, *details)


def _trace_function(marks: memoryview, draft: str) -> Callable[[FrameType, str, Any], Any]:
    def note(frame: FrameType, event: str, argument: Any) -> Any:
        marks[0] = left = marks[0] - 1
        if left <= 0:
            sys.settrace(None)
            return None
        if (file := frame.f_code.co_filename) != draft:  # tracing slows the task's other code too, so its steps count
            return note if file.startswith((PROJECT_ROOT, SETUP_FILE)) else None
        if event != "call":
            marks[frame.f_lineno or 0] = left
        return note

    return note
