"""A folder of Python as tasks: hide the body, or one line, of each function that has doctests or tests."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Literal

from anchordlm import InputError, Splits, Task
from anchordlm.core.canvas import HOLE
from anchordlm.core.project import Project
from anchordlm.envs.decontamination import marks
from anchordlm.envs.infill import Count, HoleLength, make_hole
from anchordlm.envs.own import Share, Texts, deal
from anchordlm.envs.python_project.files import File, Files
from anchordlm.envs.python_project.functions import Layout, functions
from anchordlm.envs.python_project.sifting import Draft, sifted
from anchordlm.envs.python_project.tests import Test, Tests
from anchordlm.utils.logging import log


def python_project(
    data: str,
    unit: Literal["body", "line"] = "body",
    length: HoleLength = "known",
    max_program_chars: Count = 4000,
    exclude: Texts | None = None,
    test_share: Share = 0.2,
    validation_share: Share = 0.1,
) -> Splits:
    """The files are dealt out to the splits. `exclude` holds patterns of paths, such as `scripts` or `*_old.py`."""
    if not (folder := Path(data).expanduser()).is_dir():
        hint = " Unpack it, or name the folder that holds it." if folder.exists() else ""
        raise InputError(f"env.data must be a folder of Python files, and {data} is no folder.{hint}")
    files, left_out = Files(folder, exclude or ()), Counter[str]()
    tests = Tests(files)
    drafts: dict[tuple[str, str], Draft] = {}  # by their wording, so that no copy of a test task is trained on
    for file in (file for file in files.by_path.values() if not file.is_for_tests):
        for draft in _drafts(files, file, tests, unit, length):
            if len(draft.task.prompt) + len(draft.task.reference or "") > max_program_chars:
                left_out["are over env.max_program_chars"] += 1
            elif drafts.setdefault(next(marks(draft.task, across_sets=False)), draft) is not draft:
                left_out["repeat another's prompt"] += 1
    if not drafts and not left_out:
        raise InputError(f"No function in {data} has a doctest, or is named by a test in a file such as test_*.py.")
    tasks = sifted(list(drafts.values()), left_out)
    causes = "; ".join(f"{count:,} {cause}" for cause, count in left_out.items())
    if not tasks:
        raise InputError(f"None of the holes in {data} can be a task: {causes}.")
    if causes:
        log.info("%s gives %s tasks. Of its other holes, %s.", folder.resolve().name, f"{len(tasks):,}", causes)
    splits = deal(tasks, test_share, validation_share, lambda task: task.metadata["file"])
    if not splits.train:
        log.warning(
            "The split is by file, and too few files in %s have tasks (%s) to leave one for training. "
            "Add files, or set env.test_share=0 and env.validation_share=0.",
            data,
            len({task.metadata["file"] for task in tasks}),
        )
    return splits


def _drafts(files: Files, file: File, tests: Tests, unit: str, length: HoleLength) -> Iterator[Draft]:
    tested = {name: own for name, function in functions(file.tree).items() if (own := tests.of(function, file))}
    if not tested:
        return
    layout, project = Layout(file.bare), cache(partial(_project, files, file))
    for name, own in tested.items():
        function, problem = layout.functions[name], f"{file.path}::{name}"
        for lines in layout.holes(function, unit):
            (start, end), hole = layout.characters(lines), make_hole(*layout.around(function, lines), length)
            task = Task(
                problem if unit == "body" else f"{problem}:{lines.start - function.node.lineno + 1}",
                hole.prefix + HOLE + hole.suffix,
                reference=file.bare[start:end],
                hole=hole,
                problem=problem,
                metadata={"file": str(file.path), "function": name},
            )
            yield Draft(task, own, partial(_with_tests, task, start, end, project))


def _with_tests(task: Task, start: int, end: int, project: Callable[..., Project], tests: Sequence[Test]) -> Task:
    needed = project(*dict.fromkeys(test.file for test in tests if test.file))
    return replace(task, tests=tuple(test.text for test in tests), project=replace(needed, start=start, end=end))


def _project(files: Files, file: File, *test_files: File) -> Project:
    """Only the files that are imported. The answer's side has no doctests, since it could read them."""
    conftests = (conftest for test_file in test_files for conftest in files.conftests(test_file))
    needed = files.needed_by(file, *test_files, *conftests)
    modules = tuple((name, str(part.path), part.bare) for name, part in needed.items() if not part.is_for_tests)
    test_modules = tuple((name, str(part.path), part.source) for name, part in needed.items() if part.is_for_tests)
    return Project(str(file.path), 0, 0, modules, test_modules)
