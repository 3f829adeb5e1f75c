"""A user's own Python tasks."""

import ast
import re
import textwrap
from functools import partial
from pathlib import Path

from pydantic import Field

from anchordlm import Constraint, InputError, Splits, Task
from anchordlm.envs.own import OwnRecord, Share, Texts, read_own
from anchordlm.rewards.assertions import assertions
from anchordlm.rewards.parsing import MAX_CHARACTERS, is_valid, parse, syntax_error
from anchordlm.rewards.programs import program
from anchordlm.rewards.pytest_files import files_among, toothless
from anchordlm.rewards.sandbox.jobs import is_doctest
from anchordlm.utils.files import Record, read_text_lines

_RUN_UNASKED = re.compile(r"test|__|set_?up|tear_?down|runTest", re.IGNORECASE)  # methods of a test class


class _Record(OwnRecord):
    tests: Texts = Field(min_length=1)
    setup: str = ""


def code(
    data: str,
    test_share: Share = 0.2,
    validation_share: Share = 0.1,
    fields: dict[str, str] | None = None,
    config: str | None = None,
    skip_empty: bool = False,
) -> Splits:
    """`fields` maps our field names to the data's. `config` is for a hub set that has several."""
    shares = (test_share, validation_share)
    folder = Path(data) if Path(data).is_dir() else Path(data).parent
    return read_own(data, _Record, partial(_make_task, folder), fields or {}, shares, config, skip_empty=skip_empty)


def _make_task(folder: Path, record: _Record, metadata: Record) -> Task:
    tests = tuple(_read_test(test, folder) for test in record.tests)
    statements = tuple(test for test in tests if not is_doctest(test) and test not in files_among(tests))
    for statement in (*statements, *([record.setup] if record.setup.strip() else [])):
        if cause := syntax_error(statement):
            raise InputError(f"{statement!r:.80} isn't valid Python, so no answer could pass: {cause}.")
    if statements == tests:
        _check_assertions(tests)
        if len(tests) == 1 and all(isinstance(node, ast.Assert) for node in parse(tests[0]).body):  # plain lines
            tests = tuple(ast.get_source_segment(tests[0], node) or "" for node in parse(tests[0]).body)
    elif flaw := next(filter(None, (toothless(parse(test)) for test in tests if not is_doctest(test))), None):
        raise InputError(flaw)
    constraints = tuple(map(Constraint.parse, record.constraints))
    task = Task(record.task_id, record.prompt, tests, record.reference, record.setup, constraints, metadata=metadata)
    if task.reference and not is_valid(program(task, task.reference)):
        raise InputError("The reference isn't valid Python. Give a whole program, or leave it out.")
    return task


def _read_test(test: str, folder: Path) -> str:
    """A test may be the path of a file, from the data's own folder."""
    if re.fullmatch(r"[\w./~ -]+\.py", test.strip()):
        path = folder / Path(test.strip()).expanduser()
        if not (test := "".join(read_text_lines(path, MAX_CHARACTERS))).strip():
            raise InputError(f"The test file {path} is empty.")
    return textwrap.dedent(test).strip() if is_doctest(test) else test.removeprefix("\N{BOM}").strip()


def _check_assertions(tests: tuple[str, ...]) -> None:
    """Refuse the usual ways of writing a test that any answer passes."""
    statements = [statement for test in tests for statement in parse(test).body]
    nodes = [node for statement in statements for node in ast.walk(statement)]
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    for statement in statements:
        if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Compare):
            raise InputError(f"The test {ast.unparse(statement)!r:.80} asserts nothing. Put assert before it.")
        if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) and statement.name not in used:
            raise InputError(f"The tests define {statement.name} but never call it. Add a line that does.")
    _check_reached(statements, used | {node.attr for node in nodes if isinstance(node, ast.Attribute)})
    if flaws := [flaw for test in tests for flaw in assertions(parse(test)).flaws.values()]:
        raise InputError(flaws[0])
    if runner := re.search(r"\b(unittest\.main|pytest\.main|TextTestRunner)\b", "\n".join(tests)):
        raise InputError(f"{runner[0]} would find no test here. Define one whose name begins with test.")
    if not any("assert" in test or "raise" in test for test in tests):
        raise InputError(f"The test {tests[0]!r:.80} asserts nothing. Write it as an assert statement.")


def _check_reached(statements: list[ast.stmt], used: set[str]) -> None:
    """A class runs only its methods whose names begin with test, and a coroutine only if it is awaited."""
    functions = {node.name for node in statements if isinstance(node, ast.FunctionDef)}
    coroutines = {node.name for node in statements if isinstance(node, ast.AsyncFunctionDef)}
    for statement in statements:
        if isinstance(statement, ast.Expr) and (call := ast.unparse(statement)).partition("(")[0] in coroutines:
            raise InputError(f"The test {call!r:.80} is never awaited. Write it as asyncio.run(...).")
        if isinstance(statement, ast.Expr) and ast.unparse(statement) in functions:
            raise InputError(f"The test {ast.unparse(statement)} is named but never called. Add parentheses.")
        if isinstance(statement, ast.ClassDef) and "getattr" not in used:
            _check_class(statement, used)


def _check_class(node: ast.ClassDef, used: set[str]) -> None:
    if mark := re.search(r"@(pytest\.(?:fixture|mark\.(?:skip|parametrize|xfail))\w*)", ast.unparse(node)):
        raise InputError(f"{mark[1]} needs pytest. Import it, and name the class so that it begins with Test.")
    methods = {part.name: part for part in node.body if isinstance(part, ast.FunctionDef)}
    init = methods.get("__init__")
    is_made_for_us = not init or len(init.args.args) - len(init.args.defaults) < 2
    for name, method in methods.items() if all("Test" in ast.unparse(base) for base in node.bases) else ():
        if name in used or not any("assert" in ast.unparse(line) for line in method.body):
            continue
        if not _RUN_UNASKED.match(name):
            raise InputError(f"Nothing calls the tests' method {name}. Name it test_{name}.")
        if name.startswith("test") and not is_made_for_us:
            raise InputError(f"Nothing calls the tests' method {name}, and {node.name} needs arguments. Call it.")
