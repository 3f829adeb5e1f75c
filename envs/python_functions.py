"""Real Python functions with no tests, to train a backbone on and to measure its syntax and perplexity."""

import ast
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

from anchordlm import Hole, InputError, Splits, Task
from anchordlm.core.canvas import HOLE
from anchordlm.envs.decontamination import marks
from anchordlm.envs.infill import Count
from anchordlm.envs.own import Share, Texts, deal
from anchordlm.envs.python_project.files import File, Files
from anchordlm.rewards.parsing import is_valid, parse, syntax_error
from anchordlm.utils.logging import log

STDLIB = "stdlib"  # in place of a folder: the standard library of the Python that is running
_STDLIB_TESTS = ["test", "tests", "idle_test"]
_SHORTEST_LINE = 6  # characters, with its indent and line break


def python_functions(
    data: Texts | None = None,
    min_body_chars: Count = 40,
    max_program_chars: Count = 300,
    exclude: Texts | None = None,
    test_share: Share = 0.1,
    validation_share: Share = 0.05,
) -> Splits:
    """Each function's body is a hole under its `def` line, as long as the real one. Files are dealt out to the splits.

    `data` holds folders, and is by default `stdlib`. Comments, docstrings and decorators are removed.
    """
    tasks: dict[str, Task] = {}  # by body, so that a function that was copied counts once
    for label, folder in _folders(data or [STDLIB]).items():
        for file in Files(folder, [*(exclude or ()), *_STDLIB_TESTS * (label == STDLIB)]).by_path.values():
            for task in _tasks(file, f"{label}:{file.path}", max_program_chars):
                if len(body := task.reference or "") >= min_body_chars:
                    tasks.setdefault(body, task)
    if not tasks:
        raise InputError(
            f"No function in env.data has a body of {min_body_chars} characters or more, and at most "
            f"{max_program_chars} in all. Change env.min_body_chars or env.max_program_chars."
        )
    splits = deal(list(tasks.values()), test_share, validation_share, lambda task: task.metadata["file"])
    validation = _unlike(splits.validation, splits.train)
    return Splits(splits.train, validation, _unlike(splits.test, [*splits.train, *validation]))


def _folders(names: list[str]) -> dict[str, Path]:
    """By a label that stays the same when they move."""
    folders: dict[str, Path] = {}
    for name in names:
        folder = Path(sysconfig.get_path(STDLIB) if name == STDLIB else name).expanduser().resolve()
        if not folder.is_dir():
            raise InputError(f"env.data takes folders of Python files or the word stdlib, and {name} is no folder.")
        if folders.setdefault(label := STDLIB if name == STDLIB else folder.name, folder) != folder:
            raise InputError(f"Two folders in env.data are called {label}. Name the folder that holds both.")
    return folders


def _tasks(file: File, name: str, most_chars: int) -> Iterator[Task]:
    if cause := syntax_error(f"{file.source}\npass"):  # an empty file is fine
        log.warning("Left out %s, which can't be read as Python: %s", file.path, cause)
        return
    functions = [
        node for node in _statements(parse(file.source)) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    ]
    for function in functions:
        function.decorator_list = []
        if ast.get_docstring(function) is not None:
            function.body = function.body[1:] or [ast.Pass()]
    for function in functions:
        if len(_statements(function)) * _SHORTEST_LINE > most_chars:  # which spares writing it out
            continue
        try:
            source = ast.unparse(function)
        except (RecursionError, ValueError):
            continue
        if len(source) <= most_chars and is_valid(source):  # an inner function with `nonlocal` can't stand alone
            header = source.partition("\n")[0]
            hole, body = Hole(header, ""), source.removeprefix(header)
            metadata = {"file": name, "function": function.name}
            yield Task(f"{name}:{function.lineno}", header + HOLE, reference=body, hole=hole, metadata=metadata)


def _statements(root: ast.AST) -> list[ast.AST]:
    """At any depth. Expressions, which are most of a tree, hold none."""
    nodes = [root]
    for node in nodes:
        nodes += (
            child for name in ("body", "orelse", "finalbody", "handlers", "cases") for child in getattr(node, name, ())
        )
    return nodes


def _unlike(tasks: Sequence[Task], seen: Sequence[Task]) -> list[Task]:
    """Those whose `def` line is new."""
    known = {next(marks(task, across_sets=False)) for task in seen}
    return [task for task in tasks if next(marks(task, across_sets=False)) not in known]
