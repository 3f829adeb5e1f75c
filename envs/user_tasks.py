"""The environments for a user's own tasks: `code` has tests, `math` has final answers, and `text` has neither."""

import ast
import re
import textwrap
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, PlainValidator, TypeAdapter

from anchordlm.core.canvas import Hole, Prompt, read_hole
from anchordlm.core.chat import as_text
from anchordlm.core.task import TEXT, Splits, Task
from anchordlm.envs import Share
from anchordlm.envs.user_data import (
    CheckedRow,
    Text,
    Texts,
    UserPrompt,
    UserRecord,
    make_splits,
    read_user_data,
    read_usual_layouts,
)
from anchordlm.rewards import final_answer
from anchordlm.rewards.maths.extraction import MAX_ANSWER
from anchordlm.rewards.parsing import MAX_CHARACTERS, is_valid, parse, syntax_error
from anchordlm.rewards.programs import program
from anchordlm.rewards.pytest_files import describe_ineffective_test, find_assertions, pytest_files_among
from anchordlm.rewards.sandbox.protocol import is_doctest
from anchordlm.utils.digests import digest
from anchordlm.utils.errors import InputError, errors_at
from anchordlm.utils.files import HOLE, Record, Row, read_rows, read_text_lines, suffix
from anchordlm.utils.logging import log
from anchordlm.utils.validation import Settings, validate

# Code

_CALLED_BY_RUNNER = re.compile(r"test|__|set_?up|tear_?down|runTest", re.IGNORECASE)  # methods of a test class


class _CodeRecord(UserRecord):
    tests: Texts = Field(min_length=1)
    setup: str = ""


class _ExamplesRecord(_CodeRecord):
    examples: Texts = Field(default_factory=list)


class _DraftRecord(_ExamplesRecord):
    draft: str


def code(
    data: str,
    test_share: Share = 0.2,
    validation_share: Share = 0.1,
    fields: dict[str, str] | None = None,
    config: str | None = None,
    skip_empty: bool = False,
) -> Splits:
    """Your own Python tasks, graded by their tests in the sandbox.

    Each prompt should name the function that the tests call. Besides the common fields, a task has these:

    - `tests` is one test or a list. A test is assert statements, a doctest, or a pytest or unittest file. Give a file
      as its text, or as a path from the data's folder. A test that could never fail is refused.
    - `setup` is optional code that runs after the answer and before the tests.
    - `draft` and `examples` are as in `repair`. They are read only if `fields` names them, as in `{draft: draft}`.

    Args:
        data: A file, folder or Hub id.
        test_share: The share of tasks for testing.
        validation_share: The share of tasks for validation.
        fields: Maps the field names to your column names.
        config: The Hub data set's configuration.
        skip_empty: Skip records with no prompt or tests, instead of refusing the file.
    """
    fields = fields or {}
    schema = _DraftRecord if "draft" in fields else _ExamplesRecord if "examples" in fields else _CodeRecord
    folder = Path(data) if Path(data).is_dir() else Path(data).parent
    rows = read_user_data(data, schema, fields, config, skip_empty)
    return make_splits(data, rows, partial(_code_task, folder), test_share, validation_share)


def _code_task(folder: Path, checked: CheckedRow[_CodeRecord]) -> Task:
    record = checked.record
    task = checked.to_task(tests=_read_tests(record.tests, record.setup, folder), setup=record.setup)
    if task.reference and not is_valid(program(task, task.reference)):
        raise InputError("The reference isn't valid Python. Give a whole program, or leave it out.")
    if isinstance(record, _ExamplesRecord) and record.examples:
        with errors_at("examples"):
            task = replace(task, examples=_read_tests(record.examples, record.setup, folder))
    if isinstance(record, _DraftRecord):  # several drafts may answer one problem, and many problems share one prompt
        problem = str(task.metadata.get("problem") or digest([as_text(task.prompt).split(), task.tests]))
        task = replace(task, draft=record.draft.replace("\r\n", "\n"), problem=problem)
    return task


def _read_tests(written: list[str], setup_code: str, folder: Path) -> tuple[str, ...]:
    """Read a record's tests, and refuse those that any answer would pass or that none could."""
    tests = tuple(_read_test(test, folder) for test in written)
    statements = tuple(test for test in tests if not is_doctest(test) and test not in pytest_files_among(tests))
    setup = [setup_code] if setup_code.strip() else []
    for statement in (*statements, *setup):
        if cause := syntax_error(statement):
            raise InputError(f"{statement!r:.80} isn't valid Python, so no answer could pass: {cause}.")
    if statements == tests:
        _check_assertions(tests)
        nodes = parse(tests[0]).body
        if len(tests) == 1 and all(isinstance(node, ast.Assert) for node in nodes):  # each becomes a test of its own
            tests = tuple(ast.get_source_segment(tests[0], node) or "" for node in nodes)
    elif flaws := [flaw for test in tests if not is_doctest(test) and (flaw := describe_ineffective_test(parse(test)))]:
        raise InputError(flaws[0])
    return tests


def _read_test(test: str, folder: Path) -> str:
    """Return a test's text. A test may be the path of a file, relative to the data's folder."""
    if re.fullmatch(r"[\w./~ -]+\.py", test.strip()):
        path = folder / Path(test.strip()).expanduser()
        test = "".join(read_text_lines(path, MAX_CHARACTERS))
        if not test.strip():
            raise InputError(f"The test file {path} is empty.")
    return textwrap.dedent(test).strip() if is_doctest(test) else test.removeprefix("\N{BOM}").strip()


def _check_assertions(tests: tuple[str, ...]) -> None:
    """Refuse the usual ways of writing a test that any answer passes."""
    _check_statements([statement for test in tests for statement in parse(test).body])
    if flaws := [flaw for test in tests for flaw in find_assertions(parse(test)).flaws.values()]:
        raise InputError(flaws[0])
    if runner := re.search(r"\b(unittest\.main|pytest\.main|TextTestRunner)\b", "\n".join(tests)):
        raise InputError(f"{runner[0]} would find no test here. Define one whose name begins with test.")
    if not any("assert" in test or "raise" in test for test in tests):
        raise InputError(f"The test {tests[0]!r:.80} asserts nothing. Write it as an assert statement.")


def _check_statements(statements: list[ast.stmt]) -> None:
    """Refuse a test that is defined but never run, and an expression that looks like a check but isn't one."""
    nodes = [node for statement in statements for node in ast.walk(statement)]
    names = {node.id for node in nodes if isinstance(node, ast.Name)}
    used = names | {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    functions = {node.name for node in statements if isinstance(node, ast.FunctionDef)}
    coroutines = {node.name for node in statements if isinstance(node, ast.AsyncFunctionDef)}
    for statement in statements:
        if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) and statement.name not in names:
            raise InputError(f"The tests define {statement.name} but never call it. Add a line that does.")
        if isinstance(statement, ast.ClassDef) and "getattr" not in used:
            _check_class(statement, used)
        if isinstance(statement, ast.Expr):
            _check_expression(statement.value, functions, coroutines)


def _check_expression(expression: ast.expr, functions: set[str], coroutines: set[str]) -> None:
    text = ast.unparse(expression)
    if isinstance(expression, ast.Compare):
        raise InputError(f"The test {text!r:.80} asserts nothing. Put assert before it.")
    if text.partition("(")[0] in coroutines:
        raise InputError(f"The test {text!r:.80} is never awaited. Write it as asyncio.run(...).")
    if text in functions:
        raise InputError(f"The test {text} is named but never called. Add parentheses.")


def _check_class(node: ast.ClassDef, used: set[str]) -> None:
    """Refuse a test class with an assert that would never run. The runner calls only methods such as test_x."""
    if mark := re.search(r"@(pytest\.(?:fixture|mark\.(?:skip|parametrize|xfail))\w*)", ast.unparse(node)):
        raise InputError(f"{mark[1]} needs pytest. Import it, and name the class so that it begins with Test.")
    if not all("Test" in ast.unparse(base) for base in node.bases):
        return
    methods = {part.name: part for part in node.body if isinstance(part, ast.FunctionDef)}
    init = methods.get("__init__")
    needs_arguments = init is not None and len(init.args.args) - len(init.args.defaults) > 1
    for name, method in methods.items():
        if name in used or not any("assert" in ast.unparse(line) for line in method.body):
            continue
        if not _CALLED_BY_RUNNER.match(name):
            raise InputError(f"Nothing calls the tests' method {name}. Name it test_{name}.")
        if name.startswith("test") and needs_arguments:
            raise InputError(f"Nothing calls the tests' method {name}, and {node.name} needs arguments. Call it.")


# Maths

_MONTH = "(?i:jan|feb|m[aä]r|apr|ma[iy]|jun|jul|aug|sep|o[ck]t|nov|de[cz])"
_DATE = r"\d\d?([/.])\d\d?\1(?:19|20)?\d\d|\d\d?月\d\d?日|\d{4}-\d\d-\d\d[ T]00:00:00"
_SIGN, _UNIT = r"[-+\N{MINUS SIGN}]?[$€£]? ?", r"(?:[eE][-+]?\d+)?(?![a-z]$)[^\d,]*"
_TWO_NUMBERS = r"-?\d+,(?!0\d)\d+"
_WORKED = r"####|\\boxed"  # marks a worked solution, as GSM8K and MATH give them
# Spreadsheets write semicolons between cells where a comma marks decimals. There, a cell such as 1,250 is unclear.
_DECIMAL_OR_THOUSANDS = r"\D{0,3}\d+,\d{3}\D{0,20}"
# Answers that spreadsheets or other countries' number formats have made unclear, and the advice for each.
_AMBIGUOUS = {
    rf"{_SIGN}(?![1-9]\d?\d?,\d{{3}}(?!\d))\d+,\d+{_UNIT}": (
        "could be a decimal or a list. Set env.commas to list or decimal."
    ),
    rf"{_SIGN}\d\d?\d?(?:\.\d{{3}})+(?:,\d+|\.\d{{3}}){_UNIT}": "has points between thousands. Write it as 1250.5.",
    rf"{_SIGN}\d\d?\d?(?:[\s'\u2019]\d{{3}})+(?:[.,]\d+)?{_UNIT}": "could be one number or several. Write it as 1250.",
    r"\((?:[\d.]+|[$€£][\d.,]+)\)|[\d.,]+-": "may be meant as negative. If so, write a minus sign before it.",
    r"-?\d\.\d{5}E\+\d\d": "looks rounded by a spreadsheet. Write all its digits, or write it with 10^.",
    rf"\d\d?(?:-|\. ?){_MONTH}[a-zé]?\.?(?:-\d{{2,4}})?|{_MONTH}-\d\d?|{_DATE}": (
        "looks like a fraction that a spreadsheet took for a date. Write the fraction, or a real date in \\text{}."
    ),
}

Commas = Literal["list", "decimal"] | None
_TEXTS, _CELL = TypeAdapter(list[Text]), TypeAdapter(Texts)
Written = str | list[str]  # an answer as the data has it


def _as_written(answer: object) -> Written:
    """Check that an answer is text, a number or a list of them. A cell may hold a list, as JSON or as in Python."""
    if isinstance(answer, str) and re.fullmatch(r"""(?s)\s*\[\s*(["']).*\1\s*\]\s*""", answer):
        answer = _CELL.validate_python(answer)
    items = _TEXTS.validate_python(answer if isinstance(answer, list) else [answer])
    return items[0] if len(set(items)) == 1 else items


class _MathRecord(UserRecord):
    answer: Annotated[Written, PlainValidator(_as_written)]


class _UnclearAnswer(ValueError):
    """An answer has two readings, or none."""


def math(
    data: str,
    test_share: Share = 0.2,
    validation_share: Share = 0.1,
    fields: dict[str, str] | None = None,
    config: str | None = None,
    skip_empty: bool = False,
    commas: Commas = None,
    skip_unclear: bool = False,
) -> Splits:
    r"""Your own maths problems, graded by their final answers.

    The field `answer` holds the final answer, or a worked solution that marks it with `####` or `\boxed`. In verl's
    layout, `reward_model.ground_truth` is the answer. An answer is refused as unclear if it has several lines or is
    ambiguous, like `14,16`, `1 250` or a spreadsheet's `2-Jan`.

    Args:
        data: A file, folder or Hub id.
        test_share: The share of tasks for testing.
        validation_share: The share of tasks for validation.
        fields: Maps the field names to your column names.
        config: The Hub data set's configuration.
        skip_empty: Skip records with no prompt or answer, instead of refusing the file.
        commas: Read `14,16` as a `list` of two numbers, or as the `decimal` 14.16.
        skip_unclear: Skip records whose answers are still unclear.
    """
    rows = list(read_user_data(data, _MathRecord, fields or {}, config, skip_empty))
    answers, unclear = _read_answers(rows, commas)
    if unclear and commas is None and _commas_make_lists([checked.record.answer for checked in rows]):
        answers, unclear = _read_answers(rows, "list")
    if unclear:
        where, cause = next(iter(unclear.items()))
        count = f"{len(unclear):,} of {len(rows):,}"
        if not skip_unclear or len(unclear) == len(rows):
            raise InputError(f"{where}: {cause} Set env.skip_unclear=true to leave out unclear answers: {count}.")
        log.warning("Left out %s records. %s", count, cause)
    # Unclear answers are dropped after the split, so that correcting one moves no other task to another split.
    splits = make_splits(data, rows, partial(_math_task, answers), test_share, validation_share)
    return Splits(*([task for task in tasks if task.answer is not None] for tasks in vars(splits).values()))


def _math_task(answers: dict[str, str], checked: CheckedRow[_MathRecord]) -> Task:
    record, answer = checked.record, answers.get(checked.row.where)
    worked = record.answer if isinstance(record.answer, str) and re.search(_WORKED, record.answer) else None
    return checked.to_task(reference=record.reference or worked, answer=answer)


def _read_answers(rows: list[CheckedRow[_MathRecord]], commas: Commas) -> tuple[dict[str, str], dict[str, str]]:
    """Return the clear answers, and the cause of each unclear one. Both go by the place of their row."""
    answers, unclear = {}, {}
    for checked in rows:
        try:
            answers[checked.row.where] = _read_answer(checked, commas)
        except _UnclearAnswer as error:
            unclear[checked.row.where] = str(error)
    return answers, unclear


def _commas_make_lists(written: list[Written]) -> bool:
    """Whether the data has both a decimal with a point, and a list such as 1,2,3 with no space after its commas."""
    answers = [answer for answer in written if isinstance(answer, str)]
    signs = (r"(?<![\d.])\d+\.(?!\d{3}(?!\d))\d+(?![\d.])", r"^[^(\[]*(?:\d,[-\\]|\d,\d\d?,\d\d?(?!\d|,\d{3}))")
    return len(answers) == len(written) and all(any(re.search(sign, each) for each in answers) for sign in signs)


def _read_answer(checked: CheckedRow[_MathRecord], commas: Commas) -> str:
    """Return the final answer, or raise `_UnclearAnswer`.

    With no `commas`, 14,16 is a list if it stands between dollar signs, or if its record has `is_multiple_answer`, as
    in OlympiadBench. `math` also reads it as a list if `_commas_make_lists` holds for the whole file.
    """
    written = checked.record.answer
    is_marked_list = str(checked.metadata.get("is_multiple_answer")).lower() == "true"
    if isinstance(written, list):
        if commas != "list" and not is_marked_list:
            raise _UnclearAnswer(
                f"The answer {written!r:.60} may list parts or alternatives. For parts, set env.commas=list."
            )
        written = ", ".join(written)
    answer = (final_answer(written) or "") if re.search(_WORKED, written) else written.strip()
    if not 0 < len(answer) <= MAX_ANSWER or "\n" in answer.replace("\\\\\n", ""):
        raise _UnclearAnswer(f"The answer {written!r:.60} isn't a final answer. Put the working in `reference`.")
    if is_marked_list and re.fullmatch(r"\$?[-\d,]+\$?", answer):
        return answer.replace(",", ", ")
    if commas == "decimal" and re.fullmatch(rf"{_SIGN}\d+(?:\.\d{{3}})*,\d+{_UNIT}", answer):
        return re.sub(r"\.(?=\d)", "", answer).replace(",", ".")
    if _may_have_decimal_comma(written, checked.row):
        raise _UnclearAnswer(
            f"The answer {answer} could be a decimal or thousands. Leave the comma out, or set env.commas=decimal."
        )
    return _check_number_format(answer, commas)


def _may_have_decimal_comma(written: str, row: Row) -> bool:
    cells = row.fields.values() if row.separator == ";" else ()
    return any(cell.strip() == written and re.fullmatch(_DECIMAL_OR_THOUSANDS, cell) for cell in cells)


def _check_number_format(answer: str, commas: Commas) -> str:
    """Raise `_UnclearAnswer` for a number with two readings. Two numbers that are a list get a space between them."""
    cause = next((cause for pattern, cause in _AMBIGUOUS.items() if re.fullmatch(pattern, answer)), None)
    is_latex = answer[0] == answer[-1] == "$"  # where a decimal comma is written {,}
    if cause and (is_latex or commas == "list") and re.fullmatch(_TWO_NUMBERS, answer.strip("$")):
        return answer.replace(",", ", ")
    if cause:
        raise _UnclearAnswer(f"The answer {answer} {cause}")
    return answer


# Text

_NO_PROMPT = "Missing key 'prompt', or 'prefix' and 'suffix' for a hole."


class _TextRecord(UserRecord):
    prompt: UserPrompt = ""
    prefix: str | None = None
    suffix: str | None = None


class _HoleLength(Settings):
    length: Annotated[int, Field(gt=0, strict=False)] | None


def text(
    data: str,
    test_share: Share = 0.2,
    validation_share: Share = 0.1,
    fields: dict[str, str] | None = None,
    config: str | None = None,
) -> Splits:
    """Your own prompts with no tests or answers. Only the recipe's rewards judge the replies.

    A `.txt` file has one prompt on each line. Other formats have the common fields and these:

    - `<hole>` in a `prompt` marks a gap to fill. Leave no space before it, because tokens carry their leading space.
      You can give `prefix` and `suffix` instead.
    - `length` is the gap's length in tokens. The default is the reference's length, or else `decoding.length`.
    - Tasks with the same `problem` stay in one split, and count once in the statistics.

    Args:
        data: A file, folder or Hub id.
        test_share: The share of tasks for testing.
        validation_share: The share of tasks for validation.
        fields: Maps the field names to your column names.
        config: The Hub data set's configuration.
    """
    lines = _read_lines(Path(data)) if suffix(Path(data)) == ".txt" else None
    rows = read_user_data(data, _TextRecord, fields or {}, config, optional=("problem", "length"), rows=lines)
    return make_splits(data, rows, _text_task, test_share, validation_share)


def read_prompts(data: str) -> Iterator[tuple[str, Prompt, Record]]:
    """Yield the place, the prompt or hole, and the fields of each row of a file, for `anchordlm generate`."""
    is_lines = suffix(Path(data)) == ".txt"
    columns = ("prompt", "messages", "prefix", "suffix")
    for row in _read_lines(Path(data)) if is_lines else read_rows(data, columns):
        fields = row.fields
        with errors_at(row.where):
            given = {key: value for key, value in read_usual_layouts(fields, _TextRecord).items() if key in columns}
            record = validate(_TextRecord, given | {"task_id": "row"})
            if not (prompt := _hole(record) or record.prompt):
                raise InputError(f"{_NO_PROMPT} The fields are {', '.join(fields) or 'none'}.")
            if isinstance(prompt, Hole):
                length = fields.get("length")
                is_open = length == "auto" or isinstance(length, list)
                prompt = replace(prompt, length=length if is_open else validate(_HoleLength, {"length": length}).length)
        yield row.where, prompt, fields


def _read_lines(path: Path) -> Iterator[Row]:
    for number, line in enumerate(read_text_lines(path), 1):
        if line.strip():
            yield Row(f"{path}, line {number}", {"prompt": line.rstrip("\n")})


def _text_task(checked: CheckedRow[_TextRecord]) -> Task:
    record, metadata = checked.record, checked.metadata
    prompt, hole = record.prompt, _hole(record)
    if hole:
        prompt = hole.prefix + HOLE + hole.suffix
        hole = replace(hole, length=validate(_HoleLength, {"length": metadata.get("length")}).length)
    elif not prompt:
        raise InputError(_NO_PROMPT)
    problem = str(metadata.get("problem", ""))
    return checked.to_task(prompt=prompt, hole=hole, language=TEXT, problem=problem)


def _hole(record: _TextRecord) -> Hole | None:
    """Return a record's hole, if it has one: <hole> in its prompt, or a `suffix` after its `prefix` or prompt."""
    marked = read_hole(record.prompt) if isinstance(record.prompt, str) else None
    if record.prefix is None and record.suffix is None:
        return marked if isinstance(marked, Hole) else None
    if not isinstance(marked, str) or (marked and record.prefix is not None):
        raise InputError(f"Give a hole in one way: as text with {HOLE} in it, or as a prefix and a suffix.")
    return Hole(record.prefix or marked, record.suffix or "")
