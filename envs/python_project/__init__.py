"""A folder of Python as tasks: hide the body, or one line, of each function that has doctests or tests."""

import threading
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Literal, NamedTuple

from anchordlm.core.task import Project, Splits, Task
from anchordlm.envs import Count, Share
from anchordlm.envs.decontamination import Mark, main_mark
from anchordlm.envs.infill import HoleLength, make_hole
from anchordlm.envs.python_project.files import File, ProjectFiles
from anchordlm.envs.python_project.source import HoleCutter, functions
from anchordlm.envs.python_project.tests import MakeTask, ProjectTests, Test, TriedHoles, in_parallel, try_holes
from anchordlm.envs.user_data import Texts, check_shares, split_by_hash
from anchordlm.rewards.parsing import syntax_error
from anchordlm.utils.digests import derive_seed
from anchordlm.utils.errors import InputError
from anchordlm.utils.files import HOLE
from anchordlm.utils.logging import log

_MAX_CAUSES_LOGGED = 8  # for leaving a test out


class _Tested(NamedTuple):
    """A function that a test names."""

    file: File
    name: str
    tests: list[Test]


def python_project(
    data: str,
    unit: Literal["body", "line"] = "body",
    length: HoleLength = "known",
    max_program_chars: Count = 4000,
    exclude: Texts | None = None,
    test_share: Share = 0.2,
    validation_share: Share = 0.1,
) -> Splits:
    """Your own Python project. Each tested function becomes a hole, graded by the project's tests.

    A function is a task if a doctest covers it, or if a pytest test runs it and the test code names it. The prompt
    shows the function with the imports, constants and helpers that it uses from its file. Doctests are hidden. A prompt
    never shows a function from another split. A file's functions share a split, if the splits' sizes allow it.

    pytest runs in the sandbox, with your conftests and settings. By default it collects `test_*.py`, `*_test.py`,
    `test.py` and `tests.py`. Options for plug-ins that aren't loaded, such as `--cov`, are ignored. Install the
    project's dependencies beside `anchordlm`. Tests can't read the project's data files. A task's id is `PATH::NAME`,
    or `PATH::NAME:N` for the function's Nth line.

    Loading runs every test, which can take hours in a large project. It leaves out tests that fail, are skipped or
    can't fail. A hole is left out if its tests pass with nothing in it, if it has over 1,000 tests, or if its file has
    over 200,000 characters. Exclude flaky tests: they change the tasks between loads, and a run then can't resume.

    Args:
        data: The project's folder, with at most 20,000 Python files.
        unit: Hide the whole `body` after the docstring, or each `line` in turn.
        length: As in `infill`.
        max_program_chars: The limit on a prompt and its reference together.
        exclude: Patterns to skip, such as `scripts` or `*_old.py`. Hidden folders, virtual environments and build
            output are always skipped.
        test_share: The share of tasks for testing.
        validation_share: The share of tasks for validation.
    """
    folder = Path(data).expanduser()
    if not folder.is_dir():
        hint = " Unpack it, or name the folder that holds it." if folder.exists() else ""
        raise InputError(f"env.data must be a folder of Python files, and {data} is no folder.{hint}")
    check_shares(test_share, validation_share)  # before any test is run
    files = ProjectFiles(folder, exclude or ())
    tests = ProjectTests(files)
    if tests.left_out:
        log.warning(_describe_left_out(tests.left_out))
    sources = [file for file in files.by_path.values() if not file.is_for_tests and tests.may_test(file)]
    tested = [each for _, found in in_parallel("reading", partial(_tested_in, tests), sources) for each in found]
    maker = _TaskMaker(files, unit, length, max_program_chars)
    tasks, left_out, dropped = _gather([tried for _, tried in in_parallel("trying holes", maker.make, tested)])
    causes = "; ".join(f"{count:,} {cause}" for cause, count in left_out.items())
    if not tasks:
        raise InputError(_why_no_task(data, causes, tests.left_out | dropped))
    if dropped:
        log.warning(_describe_left_out(dropped))
    if causes:
        log.info("%s gives %s tasks. Of its other holes, %s.", folder.resolve().name, f"{len(tasks):,}", causes)
    splits = split_project(tasks, maker.shown, test_share, validation_share)
    if not splits.train:
        log.warning(
            "Too few functions in %s have tasks (%s), or too many are shown in one another's prompts, to leave one "
            "for training. Add files, or set env.test_share=0 and env.validation_share=0.",
            data,
            len({task.problem for task in tasks}),
        )
    return splits


def _tested_in(tests: ProjectTests, file: File) -> list[_Tested]:
    if error := syntax_error(file.source):
        log.warning("%s gives no task, since an answer in it would be refused: %s", file.path, error)
        return []
    tree = file.parse()
    return [_Tested(file, *pair) for pair in tests.by_function(list(functions(tree).values()), tree, file).items()]


class _TaskMaker:
    """Cuts the holes of one function at a time and tries them, so that few syntax trees are held at once."""

    def __init__(self, files: ProjectFiles, unit: str, length: HoleLength, max_program_chars: int) -> None:
        self.shown: dict[str, list[str]] = {}  # for each problem, those whose code is in its prompt
        self._files, self._unit, self._length, self._max_chars = files, unit, length, max_program_chars
        self._cutter, self._cutting = lru_cache(maxsize=4)(HoleCutter), threading.Lock()

    def make(self, tested: _Tested) -> TriedHoles:
        with self._cutting:
            holes = list(self._holes(tested))
        short = [make for task, make in holes if len(task.prompt) + len(task.reference or "") <= self._max_chars]
        tried = try_holes(short, tested.tests)
        tried.causes.extend(["are over env.max_program_chars"] * (len(holes) - len(short)))
        return tried

    def _holes(self, tested: _Tested) -> Iterator[tuple[Task, MakeTask]]:
        """Yield each hole's task with no tests yet, and the function that adds them."""
        file, problem = tested.file, f"{tested.file.path}::{tested.name}"
        cutter = self._cutter(file.without_doctests)
        function = cutter.functions[tested.name]
        self.shown[problem] = [f"{file.path}::{name}" for name in cutter.shown_with(function)]
        for lines in cutter.holes(function, self._unit):
            (start, end), hole = cutter.characters(lines), make_hole(*cutter.around(function, lines), self._length)
            task = Task(
                problem if self._unit == "body" else f"{problem}:{lines.start - function.node.lineno + 1}",
                hole.prefix + HOLE + hole.suffix,
                reference=file.without_doctests[start:end],
                hole=hole,
                problem=problem,
                metadata={"file": str(file.path), "function": tested.name},
            )
            yield task, partial(self._with_tests, task, file, start, end)

    def _with_tests(self, task: Task, file: File, start: int, end: int, tests: Sequence[Test]) -> Task:
        test_files = tuple(dict.fromkeys(test.file for test in tests if test.file))
        project = Project(str(file.path), start, end, *self._files.modules(file, test_files))
        return replace(task, tests=tuple(test.text for test in tests), project=project)


def _gather(results: Sequence[TriedHoles]) -> tuple[list[Task], Counter[str], dict[str, str]]:
    """Return the tasks, the number of left-out holes by cause, and the cause for each test that was dropped."""
    left_out = Counter(cause for tried in results for cause in tried.causes)
    tasks: dict[Mark, Task] = {}  # by their wording, so that no copy of a test task is trained on
    for task in (task for tried in results for task in tried.tasks):
        if tasks.setdefault(main_mark(task), task) is not task:
            left_out["repeat another's prompt"] += 1
    return list(tasks.values()), left_out, {name: cause for tried in results for name, cause in tried.dropped.items()}


def _describe_left_out(causes: dict[str, str]) -> str:
    """Name the tests that are left out. Of those with the same cause, only the first is named."""
    counts = Counter(causes.values())
    first = {cause: name for name, cause in reversed(causes.items())}
    lines = [f"Tests that are left out, {len(causes):,} in all:"]
    for cause, count in counts.most_common(_MAX_CAUSES_LOGGED):
        others = f" and {count - 1:,} more" if count > 1 else ""
        lines.append(f"  {first[cause]}{others}: {cause}")
    if len(counts) > _MAX_CAUSES_LOGGED:
        lines.append(f"  and others, for {len(counts) - _MAX_CAUSES_LOGGED:,} more causes")
    return "\n".join(lines)


def _why_no_task(data: str, causes: str, dropped: dict[str, str]) -> str:
    if causes:
        sentence = f"None of the holes in {data} can be a task: {causes}."
    elif dropped:
        sentence = f"No function in {data} has a doctest, or a test that can be used."
    else:
        sentence = f"No function in {data} has a doctest, or is named and run by a test in a file such as test_*.py."
    return f"{sentence} {_describe_left_out(dropped)}" if dropped else sentence


# Splitting

_TOLERANCE = 0.25  # of a split's size
_FEW = 2  # tasks; a split that is off by no more is near its size, however small it is
Shares = tuple[float, float, float]  # of train, validation and test


def split_project(
    tasks: list[Task], shown: Mapping[str, Collection[str]], test_share: float, validation_share: float
) -> Splits:
    """Split a project's tasks near the shares, so that no prompt shows the answer to a task of another split.

    Files stay whole if that comes near enough. Otherwise only the functions that show one another stay together.
    `shown` has, for each task's `problem`, the problems whose code is in its prompt.
    """
    shares = (1 - test_share - validation_share, validation_share, test_share)
    by_hash = split_by_hash(tasks, test_share, validation_share, lambda task: task.metadata["file"])
    if _is_near(by_hash, shares):
        return by_hash
    by_size = _pack(_group(tasks, {task.problem: task.metadata["file"] for task in tasks}), shares)
    if _is_near(by_size, shares):
        return by_size
    return _pack(_group(tasks, _components({task.problem for task in tasks}, shown)), shares)


def _is_near(splits: Splits, shares: Shares) -> bool:
    total, parts = len(splits.all), (splits.train, splits.validation, splits.test)
    return all(
        abs(len(part) - share * total) <= max(_TOLERANCE * share * total, _FEW)
        for part, share in zip(parts, shares, strict=True)
    )


def _group(tasks: Iterable[Task], group_of: Mapping[str, str]) -> list[list[Task]]:
    """Group the tasks, with the largest group first. A hash orders the groups of one size."""
    groups = defaultdict(list)
    for task in tasks:
        groups[group_of[task.problem]].append(task)
    return [groups[name] for name in sorted(groups, key=lambda name: (-len(groups[name]), derive_seed(name)))]


def _components(problems: set[str], shown: Mapping[str, Collection[str]]) -> dict[str, str]:
    """Map each problem to the first of those that it is linked to, through prompts that show one another."""
    linked = {problem: {problem} for problem in problems}
    for problem in problems:
        merged = linked[problem].union(*(linked[other] for other in problems.intersection(shown[problem])))
        linked.update(dict.fromkeys(merged, merged))
    return {problem: min(members) for problem, members in linked.items()}


def _pack(groups: list[list[Task]], shares: Shares) -> Splits:
    """Put each group in the split that lacks the most tasks. The last groups go to any empty split, test first."""
    total = sum(map(len, groups))
    parts: list[list[Task]] = [[], [], []]
    wanted = [index for index in (2, 1, 0) if shares[index] > 0]
    for number, group in enumerate(groups):
        left, empty = len(groups) - number, [index for index in wanted if not parts[index]]
        candidates = empty[:left] if len(empty) >= left else wanted
        parts[max(candidates, key=lambda index: shares[index] * total - len(parts[index]))] += group
    train, validation, test = (sorted(part, key=lambda task: task.task_id) for part in parts)
    return Splits(train, validation, test)
