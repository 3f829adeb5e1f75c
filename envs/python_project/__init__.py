"""A folder of Python as tasks: hide the body, or one line, of each function that has doctests or tests."""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Literal, NamedTuple

from anchordlm import InputError, Splits, Task
from anchordlm.core.canvas import HOLE
from anchordlm.core.project import Project
from anchordlm.envs.decontamination import marks
from anchordlm.envs.infill import Count, HoleLength, make_hole
from anchordlm.envs.own import Share, Texts, deal
from anchordlm.envs.python_project.files import File, Files
from anchordlm.envs.python_project.functions import Layout, functions
from anchordlm.envs.python_project.sifting import Draft, Sifted, sift
from anchordlm.envs.python_project.splitting import split
from anchordlm.envs.python_project.tests import Test, Tests
from anchordlm.envs.python_project.trials import in_parallel
from anchordlm.rewards.parsing import syntax_error
from anchordlm.utils.logging import log

_LISTED = 8  # causes for leaving a test out, in the log


class _Tested(NamedTuple):
    """A function that a test names."""

    file: File
    name: str
    tests: list[Test]

    @property
    def problem(self) -> str:
        return f"{self.file.path}::{self.name}"


def python_project(
    data: str,
    unit: Literal["body", "line"] = "body",
    length: HoleLength = "known",
    max_program_chars: Count = 4000,
    exclude: Texts | None = None,
    test_share: Share = 0.2,
    validation_share: Share = 0.1,
) -> Splits:
    """Make tasks of a project's functions. `exclude` holds patterns of paths, such as `scripts` or `*_old.py`."""
    if not (folder := Path(data).expanduser()).is_dir():
        hint = " Unpack it, or name the folder that holds it." if folder.exists() else ""
        raise InputError(f"env.data must be a folder of Python files, and {data} is no folder.{hint}")
    deal([], test_share, validation_share)  # refuses bad shares before any test is run
    files = Files(folder, exclude or ())
    tests = Tests(files)
    if tests.left_out:
        log.warning(_listing(tests.left_out))
    sources = [file for file in files.by_path.values() if not file.is_for_tests and tests.may_test(file)]
    tested = [each for _, found in in_parallel("reading", partial(_tested_in, tests), sources) for each in found]
    maker = _TaskMaker(files, unit, length, max_program_chars)
    tasks, left_out, dropped = _gathered([sifted for _, sifted in in_parallel("trying holes", maker.make, tested)])
    causes = "; ".join(f"{count:,} {cause}" for cause, count in left_out.items())
    if not tasks:
        raise InputError(_why_no_task(data, causes, tests.left_out | dropped))
    if dropped:
        log.warning(_listing(dropped))
    if causes:
        log.info("%s gives %s tasks. Of its other holes, %s.", folder.resolve().name, f"{len(tasks):,}", causes)
    splits = split(tasks, maker.shown, test_share, validation_share)
    if not splits.train:
        log.warning(
            "Too few functions in %s have tasks (%s), or are apart from one another, to leave one for training. "
            "Add files, or set env.test_share=0 and env.validation_share=0.",
            data,
            len({task.problem for task in tasks}),
        )
    return splits


def _tested_in(tests: Tests, file: File) -> list[_Tested]:
    if error := syntax_error(file.source):
        log.warning("%s gives no task, since an answer in it would be refused: %s", file.path, error)
        return []
    tree = file.parse()
    return [_Tested(file, *pair) for pair in tests.of(list(functions(tree).values()), tree, file).items()]


class _TaskMaker:
    """Cuts the holes of one function at a time and tries them, so that few syntax trees are held at once."""

    def __init__(self, files: Files, unit: str, length: HoleLength, max_program_chars: int) -> None:
        self.shown: dict[str, list[str]] = {}  # for each problem, those whose code is in its prompt
        self._files, self._unit, self._length, self._max_chars = files, unit, length, max_program_chars
        self._layout, self._cutting = lru_cache(maxsize=4)(Layout), threading.Lock()

    def make(self, tested: _Tested) -> Sifted:
        with self._cutting:
            holes = list(self._holes(tested))
        drafts = [draft for task, draft in holes if len(task.prompt) + len(task.reference or "") <= self._max_chars]
        sifted = sift(drafts, tested.tests)
        sifted.causes.extend(["are over env.max_program_chars"] * (len(holes) - len(drafts)))
        return sifted

    def _holes(self, tested: _Tested) -> Iterator[tuple[Task, Draft]]:
        """Each hole's task with no tests yet, and the function that adds them."""
        file, problem = tested.file, tested.problem
        layout = self._layout(file.bare)
        function = layout.functions[tested.name]
        self.shown[problem] = [f"{file.path}::{name}" for name in layout.shown_with(function)]
        for lines in layout.holes(function, self._unit):
            (start, end), hole = layout.characters(lines), make_hole(*layout.around(function, lines), self._length)
            task = Task(
                problem if self._unit == "body" else f"{problem}:{lines.start - function.node.lineno + 1}",
                hole.prefix + HOLE + hole.suffix,
                reference=file.bare[start:end],
                hole=hole,
                problem=problem,
                metadata={"file": str(file.path), "function": tested.name},
            )
            yield task, partial(self._with_tests, task, file, start, end)

    def _with_tests(self, task: Task, file: File, start: int, end: int, tests: Sequence[Test]) -> Task:
        test_files = tuple(dict.fromkeys(test.file for test in tests if test.file))
        project = Project(str(file.path), start, end, *self._files.modules(file, test_files))
        return replace(task, tests=tuple(test.text for test in tests), project=project)


def _gathered(results: Sequence[Sifted]) -> tuple[list[Task], Counter[str], dict[str, str]]:
    """The tasks, the number of other holes by cause, and the cause for each test that was dropped."""
    left_out = Counter(cause for sifted in results for cause in sifted.causes)
    tasks: dict[tuple[str, str], Task] = {}  # by their wording, so that no copy of a test task is trained on
    for task in (task for sifted in results for task in sifted.tasks):
        if tasks.setdefault(next(marks(task, across_sets=False)), task) is not task:
            left_out["repeat another's prompt"] += 1
    return list(tasks.values()), left_out, {name: cause for sifted in results for name, cause in sifted.dropped.items()}


def _listing(causes: dict[str, str]) -> str:
    """Name the tests that are left out. Of those with one cause, the first stands for all."""
    counts = Counter(causes.values())
    first = {cause: name for name, cause in reversed(causes.items())}
    lines = [f"Tests that are left out, {len(causes):,} in all:"]
    for cause, count in counts.most_common(_LISTED):
        others = f" and {count - 1:,} more" if count > 1 else ""
        lines.append(f"  {first[cause]}{others}: {cause}")
    if len(counts) > _LISTED:
        lines.append(f"  and others, for {len(counts) - _LISTED:,} more causes")
    return "\n".join(lines)


def _why_no_task(data: str, causes: str, dropped: dict[str, str]) -> str:
    if causes:
        sentence = f"None of the holes in {data} can be a task: {causes}."
    elif dropped:
        sentence = f"No function in {data} has a doctest, or a test that can be used."
    else:
        sentence = f"No function in {data} has a doctest, or is named and run by a test in a file such as test_*.py."
    return f"{sentence} {_listing(dropped)}" if dropped else sentence
