"""A try: one run of a task's examples on a draft, in the sandbox, and what a reviser may read of it.

A try never reads the task's tests or reference. Only the main thread of Python is traced, up to a limit on steps.
The traced lines come from the draft's own process, so a draft could falsify them, though not its status.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from typing import NamedTuple

from anchordlm.core.task import Task
from anchordlm.rewards.execution import verdicts
from anchordlm.rewards.programs import program
from anchordlm.rewards.replies import without_end_tokens
from anchordlm.rewards.sandbox.protocol import Observation, Status, Verdict, loads

_LINE = re.compile(r"([^\r\n]*)(?:\r\n|\r|\n|\Z)")  # as Python's compiler counts them
_SYNTAX_LINE = re.compile(r" \(line (\d+)\)$")


class ExampleResult(NamedTuple):
    """How one example went. Lines count from 1 in `text.split("\\n")` of the draft."""

    status: Status
    error: str = ""  # the exception's class name, such as "NameError"; empty if there is none, or an assert failed
    detail: str = ""  # a short line for a person, with the exception's message
    error_line: int | None = None  # the innermost line of the draft at which it was raised, or the syntax error's
    got: str | None = None  # for a failed assert or doctest: the start of the repr of the draft's side
    expected: str | None = None  # and of the other side
    lines: frozenset[int] = frozenset()  # that ran during this example; of a very long run, during its first part
    last_line: int | None = None  # the last of them to run, which is usually a return; None if it isn't known


class Try(NamedTuple):
    """A result for each example. Those of pytest files come last, one for each test that wasn't skipped."""

    results: tuple[ExampleResult, ...]

    @property
    def passed(self) -> bool:
        """Whether there are examples, and all of them passed."""
        return self.share == 1

    @property
    def share(self) -> float:
        """The share of the examples that passed, or 0 if there are none."""
        return sum(result.status is Status.PASSED for result in self.results) / max(1, len(self.results))

    def after(self, earlier: "Try") -> "Try":
        """Fail each test that has gone since an earlier try, as when an edit skips it or deletes its parameter."""
        gone = ExampleResult(Status.WRONG_ANSWER, detail="a test that ran before no longer runs")
        return Try(self.results + (gone,) * (len(earlier.results) - len(self.results)))


def try_examples(tasks: Sequence[Task], texts: Sequence[str]) -> list[Try]:
    """Run each task's examples on its text, in parallel. A try that was made before isn't made again."""
    rows = [row for row, (task, _) in enumerate(zip(tasks, texts, strict=True)) if task.examples]
    visible, drafts = [_examples_only(tasks[row]) for row in rows], [texts[row] for row in rows]
    tries = [Try(())] * len(tasks)
    traced = verdicts(visible, drafts, every=True, traced=True)
    for row, task, text, verdict in zip(rows, visible, drafts, traced, strict=True):
        tries[row] = Try(tuple((_python_results if task.is_python else _statuses)(task, text, verdict)))
    return tries


def _examples_only(task: Task) -> Task:
    """Return the task with its examples as its tests, and with nothing that a policy mustn't see."""
    return replace(task, tests=task.examples, cases=None, reference=None, alternatives=(), answer=None, verifier=None)


def _python_results(task: Task, text: str, verdict: Verdict) -> list[ExampleResult]:
    in_text = _text_lines(task, text)
    if verdict.outputs:
        reports = loads(verdict.outputs)
        return [_result(Status(status), detail, Observation(*seen), in_text) for status, detail, seen in reports]
    result = ExampleResult(verdict.status, detail=verdict.detail)
    if verdict.status is Status.SYNTAX_ERROR:
        line = in_text.get(int(place[1])) if (place := _SYNTAX_LINE.search(verdict.detail)) else None
        detail = _SYNTAX_LINE.sub(f" (line {line})" if line else "", verdict.detail)
        result = ExampleResult(verdict.status, "SyntaxError", detail, line)
    return [result] * len(task.tests)


def _result(status: Status, detail: str, seen: Observation, in_text: dict[int, int]) -> ExampleResult:
    lines = [in_text[line] for line in seen.lines if line in in_text]
    error_line = next((in_text[line] for line in seen.raised_at if line in in_text), None)
    last_line = lines[0] if lines and (seen.is_complete or status is Status.TIMEOUT) else None
    ran = frozenset(filter(None, [*lines, error_line]))
    return ExampleResult(status, seen.error, detail, error_line, seen.got, seen.expected, ran, error_line or last_line)


def _statuses(task: Task, text: str, whole: Verdict) -> list[ExampleResult]:
    """In the other languages all examples are one program. If that fails, run each alone to tell which fail."""
    if len(task.tests) == 1 or whole.status not in (Status.WRONG_ANSWER, Status.EXCEPTION):
        return [ExampleResult(whole.status, detail=whole.detail)] * len(task.tests)
    alone: list[Verdict] = []
    for test in task.tests:
        is_out_of_time = alone and alone[-1].status is Status.TIMEOUT
        alone += alone[-1:] if is_out_of_time else verdicts([replace(task, tests=(test,))], [text])
    if all(verdict.status is Status.PASSED for verdict in alone):
        alone[-1] = whole
    return [ExampleResult(verdict.status, detail=verdict.detail) for verdict in alone]


def _text_lines(task: Task, text: str) -> dict[int, int]:
    """Map the numbers of the program's lines to those of the lines of the text that they came from."""
    source, text = program(task, text, keeps_demos=True), task.until_stop(text)
    if task.project:
        return _lines_of_copy(source, task.project.start, without_end_tokens(text))
    if task.hole:
        return _lines_of_copy(source, len(task.hole.prefix), without_end_tokens(text, task.hole.prefix))
    if source.endswith(text):
        return _lines_of_copy(source, len(source) - len(text), text)
    return _matching_lines(source, text, task.starter)


def _lines_of_copy(source: str, start: int, text: str) -> dict[int, int]:
    """Map the lines of a program that has the text as it is, from the character `start` on."""
    first = len(_LINE.findall(source[:start] + ".")) - 1
    numbers, number = {}, 1
    for offset, line in enumerate(_LINE.finditer(text)):
        if line[1].strip():
            numbers[first + offset] = number
        number += line[0].endswith("\n")
    return numbers


def _matching_lines(source: str, text: str, starter: str) -> dict[int, int]:
    """Map the lines of a program that was taken out of a reply, or indented again.

    Both are read backwards, since of two equal blocks the program has the last.
    """
    code, reply = ([line.strip() for line in reversed(lines)] for lines in (_LINE.findall(source), text.split("\n")))
    given = set(map(str.strip, starter.split("\n")))
    pairs: list[tuple[int, int]] = []
    for kind, start, end, at, stop in SequenceMatcher(None, code, reply).get_opcodes():
        if kind == "equal":
            pairs += zip(range(start, end), range(at, stop), strict=True)
            continue
        for index in range(start, end):  # it may share its line with a fence, a quote's mark or prose
            if code[index] and code[index] not in given:
                found = next((place for place in range(at, stop) if code[index] in reply[place]), None)
                if found is not None:
                    pairs.append((index, found))
                    at = found + 1
    return {len(code) - index: len(reply) - place for index, place in pairs if code[index]}
