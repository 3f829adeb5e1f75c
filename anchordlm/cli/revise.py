"""The terminal side of `revise`. Only the diff goes to standard output."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

from anchordlm.cli.output import plain
from anchordlm.core.canvas import Revision
from anchordlm.core.task import Task
from anchordlm.report.formatting import clip, counted, one_line
from anchordlm.rewards.sandbox.protocol import Status
from anchordlm.rewards.tries import Try, try_examples
from anchordlm.workflows.source_file import SourceFile, as_task, first_try, verdict_on

if TYPE_CHECKING:
    from anchordlm.workflows.revise import Models

_STDERR = Console(stderr=True, highlight=False, soft_wrap=True)  # shared, so that lines go above the clock
_MAX_LISTED = 5  # failing tests
_COLOURS = {"+": "green", "-": "red", "@": "cyan"}
_OUTSIDE_SANDBOX = ("FileNotFoundError", "PermissionError")


def revise_file(
    path: Path, tests: str, cpu_seconds: float, tries: int, write: bool, models: Callable[[], Models]
) -> bool:
    """Look for an edit that passes the tests, print its diff, and return whether they pass.

    `models` is called only if they fail at first, since it imports torch.
    """
    file = SourceFile.read(path)
    if write:
        file.check_writable()
    task = as_task(file, tests, cpu_seconds)
    progress = _Progress(task, tries, first_try(task))
    if progress.best.passed:
        _say(f"{path} already passes its {counted(len(progress.best.results), 'test')}, so there is nothing to revise.")
        return True
    _show_failures(str(path), progress.best)
    chosen = models()
    sections = ", ".join(f"{first}-{last}" for first, last in chosen.check(task, progress.best))
    _say(f"Loading {' and '.join(chosen.names)}.")
    revise = chosen.load(task)
    _say(f"Reading lines {sections} of {path}.")
    with _clock():
        revised = file.revised(revise([task], tries=tries, on_edit=progress.edited)[0].text)
    if not progress.best.passed:
        _say(f"The tests still fail after {counted(progress.edits, 'edit')}. {path} is unchanged.", "bold red")
        _show_failures("The best draft" if progress.has_improved else "It", progress.best)
        if progress.edits == tries:
            _say("More --tries may find one. The reviser mends small faults, of a few words on a line.")
        return False
    if (verdict := verdict_on(task, revised)).status is not Status.PASSED:
        _say(f"An edit passed once and then failed, so {path} is unchanged: {verdict.detail}", "bold red")
        return False
    _show_diff(file.diff(revised))
    if file.diff_folder != Path.cwd():
        _say(f"The diff applies in {file.diff_folder}.")
    if write:
        file.save(revised)
    _say(f"The tests pass. {path} is {'written' if write else 'unchanged; --write changes it'}.", "bold green")
    return True


class _Progress:
    """Prints each try, and keeps the best try so far."""

    def __init__(self, task: Task, tries: int, first: Try) -> None:
        self.task, self.tries, self.best = task, tries, first
        self.edits, self.has_improved = 0, False

    def edited(self, revision: Revision, is_kept: bool) -> None:
        (tried,) = try_examples([self.task], [revision.text])  # remembered, but for the last, which had no try
        tried = tried.after(self.best)
        self.edits += 1
        passed = sum(result.status is Status.PASSED for result in tried.results)
        _say(f"Try {self.edits} of {self.tries}: {passed} of {len(tried.results)} pass. {_change(revision)}")
        if is_kept or tried.share > self.best.share:
            self.best, self.has_improved = tried, True
        if is_kept and not tried.passed:
            _say("That is better. Reading the file again, with that edit.")


def _clock() -> Progress:
    """Show on a terminal that the work goes on, since reading a long file takes minutes on a CPU."""
    clock = Progress(
        SpinnerColumn(), TimeElapsedColumn(), console=_STDERR, transient=True, disable=not _STDERR.is_terminal
    )
    clock.add_task("", total=None)
    return clock


def _change(revision: Revision) -> str:
    """Describe an edit by the lines that it touches, as they are afterwards."""
    draft, text, start, end = revision.draft, revision.text, revision.gaps[0].start, revision.gaps[-1].end
    number, first = draft.count("\n", 0, start) + 1, draft.rfind("\n", 0, start) + 1
    new_end = end + len(text) - len(draft)
    if new_end == first and draft[start:end].endswith("\n"):
        return f"Line {number} is deleted: {clip(one_line(draft[start:end].strip()), 80)}"
    lines = text[first:new_end] + text[new_end:].partition("\n")[0]
    return f"Line {number}: {clip(one_line(lines.strip()), 100)}"


def _show_failures(subject: str, tried: Try) -> None:
    failures = [result for result in tried.results if result.status is not Status.PASSED]
    if failures[0].status is Status.SYNTAX_ERROR:
        _say(f"{subject} doesn't compile: {failures[0].detail}")
        return
    _say(f"{subject} fails {len(failures)} of {counted(len(tried.results), 'test')}:")
    for failure in failures[:_MAX_LISTED]:
        place = f", raised at line {failure.error_line}" if failure.error_line and failure.error else ""
        _say(f"  {one_line(failure.detail)}{place}")
    if len(failures) > _MAX_LISTED:
        _say(f"  and {len(failures) - _MAX_LISTED} more")
    if any(failure.status is Status.TIMEOUT for failure in failures):
        _say("If the tests are only slow, raise --cpu-seconds.")
    if any(failure.error in _OUTSIDE_SANDBOX for failure in failures):
        _say("The tests run in a sandbox, with no network and none of your files but the Python ones.")


def _show_diff(diff: bytes) -> None:
    """Print the diff's own bytes. A terminal gets it in colour instead, with any control characters escaped."""
    if not sys.stdout.isatty():
        sys.stdout.buffer.write(diff)
        sys.stdout.buffer.flush()
        return
    for line in diff.splitlines():
        text = line.decode(errors="replace")
        Console(highlight=False, soft_wrap=True).print(plain(text, _COLOURS.get(text[:1], "")))


def _say(text: str, style: str = "") -> None:
    _STDERR.print(plain(text, style))
