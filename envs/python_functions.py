"""Real Python functions with no tests, to train a backbone on and to measure its syntax and perplexity."""

import ast
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

from anchordlm.core.canvas import Hole
from anchordlm.core.task import Splits, Task
from anchordlm.envs import Count, Share
from anchordlm.envs.decontamination import main_mark
from anchordlm.envs.python_project.files import File, ProjectFiles
from anchordlm.envs.python_project.source import statements
from anchordlm.envs.user_data import Texts, split_by_hash
from anchordlm.rewards.parsing import FUNCTION_NODES, is_valid, parse, syntax_error
from anchordlm.utils.errors import InputError
from anchordlm.utils.files import HOLE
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
    """Real Python functions with no tests, for training a backbone and measuring its syntax and perplexity.

    Each body becomes a hole of its true length. Comments, docstrings and decorators are removed. A file stays in one
    split, and repeated functions are left out.

    Args:
        data: Folders of Python files. The default, `stdlib`, is the running Python's standard library.
        min_body_chars: Shorter bodies are left out.
        max_program_chars: Longer functions are left out.
        exclude: Patterns of files and folders to skip.
        test_share: The share of files for testing.
        validation_share: The share of files for validation.
    """
    tasks: dict[str, Task] = {}  # by body, so that a function that was copied counts once
    for label, folder in _folders(data or [STDLIB]).items():
        tests = _STDLIB_TESTS if label == STDLIB else []
        for file in ProjectFiles(folder, [*(exclude or ()), *tests]).by_path.values():
            for task in _tasks(file, f"{label}:{file.path}", max_program_chars):
                if len(body := task.reference or "") >= min_body_chars:
                    tasks.setdefault(body, task)
    if not tasks:
        raise InputError(
            f"No function in env.data has a body of {min_body_chars} characters or more, and at most "
            f"{max_program_chars} in all. Change env.min_body_chars or env.max_program_chars."
        )
    splits = split_by_hash(list(tasks.values()), test_share, validation_share, lambda task: task.metadata["file"])
    validation = _without_repeats(splits.validation, splits.train)
    return Splits(splits.train, validation, _without_repeats(splits.test, [*splits.train, *validation]))


def _folders(names: list[str]) -> dict[str, Path]:
    """Return the folders, each under a label that stays the same when it moves."""
    folders: dict[str, Path] = {}
    for name in names:
        folder = Path(sysconfig.get_path(STDLIB) if name == STDLIB else name).expanduser().resolve()
        if not folder.is_dir():
            raise InputError(f"env.data takes folders of Python files or the word stdlib, and {name} is no folder.")
        label = STDLIB if name == STDLIB else folder.name
        if folders.setdefault(label, folder) != folder:
            raise InputError(f"Two folders in env.data are called {label}. Name the folder that holds both.")
    return folders


def _tasks(file: File, name: str, max_chars: int) -> Iterator[Task]:
    if cause := syntax_error(f"{file.source}\npass"):  # an empty file is fine
        log.warning("Left out %s, which can't be read as Python: %s", file.path, cause)
        return
    nodes = statements(parse(file.source), breadth_first=True)
    functions = [node for node in nodes if isinstance(node, FUNCTION_NODES)]
    for function in functions:
        function.decorator_list = []
        if ast.get_docstring(function) is not None:
            function.body = function.body[1:] or [ast.Pass()]
    for function in functions:
        if len(list(statements(function))) * _SHORTEST_LINE > max_chars:  # too long, without having to unparse it
            continue
        try:
            source = ast.unparse(function)
        except (RecursionError, ValueError):
            continue
        if len(source) <= max_chars and is_valid(source):  # an inner function with `nonlocal` can't stand alone
            header = source.partition("\n")[0]
            hole, body = Hole(header, ""), source.removeprefix(header)
            metadata = {"file": name, "function": function.name}
            yield Task(f"{name}:{function.lineno}", header + HOLE, reference=body, hole=hole, metadata=metadata)


def _without_repeats(tasks: Sequence[Task], seen: Sequence[Task]) -> list[Task]:
    """Drop the tasks whose `def` line one of `seen` has too."""
    known = {main_mark(task) for task in seen}
    return [task for task in tasks if main_mark(task) not in known]
