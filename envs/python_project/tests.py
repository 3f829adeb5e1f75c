"""Which of a project's tests are about which function. Nothing is run."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from anchordlm.envs.python_project.doctests import Documented, examples
from anchordlm.envs.python_project.files import File, Files
from anchordlm.envs.python_project.functions import Function, binds, mentions
from anchordlm.rewards.pytest_files import FUNCTIONS, is_test, toothless
from anchordlm.utils.logging import log


class Test(NamedTuple):
    text: str  # a doctest, or pytest's id
    names: set[str]  # that it mentions, with its fixtures and helpers
    file: File | None = None  # for pytest


class Tests:
    def __init__(self, files: Files) -> None:
        self._importing: dict[File, list[Test]] = defaultdict(list)
        for file in (file for file in files.by_path.values() if file.has_tests):
            conftests = files.conftests(file)
            needed = dict.fromkeys(files.needed_by(file, *conftests).values())
            tests = list(_collect(file, conftests, [part for part in needed if part.is_for_tests]))
            if flaw := toothless(file.tree):
                log.warning("%s: %s", file.path, flaw)
            for imported in needed:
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


def _collect(file: File, conftests: Sequence[File], helpers: Sequence[File]) -> Iterator[Test]:
    """Each test function and each method of a test class, with those that it inherits from this file or `helpers`."""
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

    classes = _classes(*helpers, file)
    for top in file.tree.body:
        if isinstance(top, FUNCTIONS) and is_test(top):
            yield test(top.name, top)
        elif isinstance(top, ast.ClassDef) and any(map(is_test, lineage := _lineage(top, classes))):
            members = [node for owner in reversed(lineage) for node in owner.body]
            shared = [*top.decorator_list, *(node for node in members if not is_test(node))]
            methods = {
                node.name: node for node in members if isinstance(node, (*FUNCTIONS, ast.ClassDef)) and is_test(node)
            }
            yield from (test(f"{top.name}::{name}", node, *shared) for name, node in methods.items())


def _classes(*files: File) -> dict[str, ast.ClassDef]:
    """By their names, and by those that they are imported as."""
    nodes = [node for file in files for node in file.tree.body]
    classes = {node.name: node for node in nodes if isinstance(node, ast.ClassDef)}
    aliases = (alias for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names)
    return {alias.asname: classes[alias.name] for alias in aliases if alias.asname and alias.name in classes} | classes


def _lineage(node: ast.ClassDef, classes: Mapping[str, ast.ClassDef]) -> list[ast.ClassDef]:
    """It, and then its bases that are among `classes`."""
    lineage = [node]
    for owner in lineage:
        bases = (classes.get(ast.unparse(base).rpartition(".")[2]) for base in owner.bases)
        lineage += [base for base in bases if base and base not in lineage]
    return lineage
