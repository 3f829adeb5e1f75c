"""Which of a project's tests are about which function. Nothing is run."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from anchordlm.envs.python_project.doctests import Documented, examples
from anchordlm.envs.python_project.files import File, Files
from anchordlm.envs.python_project.functions import Function, binds, mentions
from anchordlm.rewards.pytest_files import FUNCTIONS, is_test


class Test(NamedTuple):
    text: str  # a doctest, or pytest's id
    names: set[str]  # that it mentions, with its fixtures and helpers
    file: File | None = None  # for pytest


class Tests:
    def __init__(self, files: Files) -> None:
        self._importing: dict[File, list[Test]] = defaultdict(list)
        for file in (file for file in files.by_path.values() if file.has_tests):
            conftests = files.conftests(file)
            tests = list(_collect(file, conftests))
            for imported in set(files.needed_by(file, *conftests).values()):
                self._importing[imported] += tests

    def of(self, function: Function, file: File) -> list[Test]:
        """Its own doctests, and any of its class, its module or a test file that name it.

        A special method, such as `__len__`, goes by its class's name.
        """
        is_special = function.owner and function.node.name.startswith("__")
        name = function.owner.name if function.owner and is_special else function.node.name
        others = [_doctest(file.tree), *([_doctest(function.owner)] if function.owner else []), *self._importing[file]]
        return [
            test for test in (_doctest(function.node), *(test for test in others if name in test.names)) if test.text
        ]


def _doctest(node: Documented) -> Test:
    text = examples(node)
    return Test(text, set(re.findall(r"\w+", text)))


def _collect(file: File, conftests: Sequence[File]) -> Iterator[Test]:
    """Each test function and each method of a test class. A class with a base of its own counts as one test."""
    uses: dict[str, set[str]] = defaultdict(set)
    for node in (node for part in (*conftests, file) for node in part.tree.body):
        for name in binds(node):
            uses[name] |= mentions(node)
        for alias in node.names if isinstance(node, ast.ImportFrom) else ():
            uses[alias.asname or alias.name].add(alias.name)

    def test(name: str, *nodes: ast.AST) -> Test:
        pending = list(names := set().union(*map(mentions, nodes)))
        while pending:
            pending += (new := uses.get(pending.pop(), set()) - names)
            names |= new
        return Test(f"{file.path}::{name}", names, file)

    for top in filter(is_test, file.tree.body):
        if isinstance(top, FUNCTIONS) or (
            isinstance(top, ast.ClassDef) and any(ast.unparse(base) in uses.keys() - {"TestCase"} for base in top.bases)
        ):
            yield test(top.name, top)
        elif isinstance(top, ast.ClassDef):
            shared = [*top.decorator_list, *(node for node in top.body if not is_test(node))]
            methods = (node for node in top.body if isinstance(node, (*FUNCTIONS, ast.ClassDef)) and is_test(node))
            yield from (test(f"{top.name}::{node.name}", node, *shared) for node in methods)
