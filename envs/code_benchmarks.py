"""Benchmarks of writing one function or script: HumanEval and its variants, MBPP, MBPP+ and LiveCodeBench."""

import ast
import base64
import json
import pickle
import re
import zlib
from collections.abc import Iterator
from dataclasses import replace
from datetime import date
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from anchordlm.core.chat import as_text
from anchordlm.core.task import Cases, Splits, Task
from anchordlm.envs.infill import HoleLength, make_hole
from anchordlm.envs.sources import HubSet, convert_rows, load_rows
from anchordlm.rewards import Status, run_all, verdicts
from anchordlm.rewards.languages import toolchain
from anchordlm.rewards.languages.toolchains import Rust, blank_comments_and_strings
from anchordlm.rewards.parsing import parse
from anchordlm.rewards.sandbox.protocol import NotPlain, loads
from anchordlm.utils.errors import InputError
from anchordlm.utils.files import HOLE, MAX_CHARACTERS, Record, Row
from anchordlm.utils.logging import log

# HumanEval

_HUMANEVAL_COLUMNS = ("task_id", "prompt", "canonical_solution", "test")


def humaneval(data: str | None = None, instruct: bool = True) -> Splits:
    """HumanEval (Chen et al., 2021): complete a Python function from its docstring.

    All 164 tasks are test tasks. Each assert counts as one test.

    Args:
        data: A copy of `openai/openai_humaneval`, or the publisher's file.
        instruct: Ask for the whole function. If false, the prompt is the bare code, for a base model to continue.
    """
    rows = load_rows(data, HubSet("openai/openai_humaneval"), _HUMANEVAL_COLUMNS)
    expected = f"a HumanEval record, with {', '.join(_HUMANEVAL_COLUMNS)}"
    return Splits([], [], convert_rows(rows, lambda row: humaneval_task(row.fields, instruct), expected))


def _completion_task(record: Record, starter: str, instruct: bool, title: str = "Python", **more: Any) -> Task:
    """Make a task that asks to complete `starter`. `title` is the language's name in the request."""
    language, body = more.get("language", "python"), record["canonical_solution"]
    request = f"Complete this {title} code, and give the whole function.\n```{language}\n{starter.strip()}\n```"
    problem = f"humaneval/{str(record['task_id']).rpartition('/')[2]}"
    return Task(
        str(record["task_id"]),
        request if instruct else starter,
        reference=(starter + body).strip("\n") if instruct else body,
        starter=starter,
        metadata={"description": f"Complete this {title} code.", "problem": problem},
        **more,
    )


def humaneval_task(record: Record, instruct: bool) -> Task:
    """Make a test of each assert in the `check` function. The tests get their own copy of the prompt's helpers."""
    starter, module = record["prompt"], parse(record["test"])
    *helpers, function = parse(starter).body
    assert isinstance(function, ast.FunctionDef)
    check = next(node for node in module.body if isinstance(node, ast.FunctionDef) and node.name == "check")
    entry, candidate = record.get("entry_point", function.name), check.args.args[0].arg
    around = [node for node in module.body if node is not check and not isinstance(node, ast.Expr)]
    harness = [ast.unparse(node) for node in (*helpers, *around)]
    if candidate != entry:
        harness.append(f"{candidate} = {entry}")
    tests, pending = [], []
    for node in check.body:
        text = ast.unparse(node)
        if isinstance(node, ast.Import | ast.ImportFrom | ast.FunctionDef):
            harness.append(text)
            continue
        pending.append(text)
        if re.search(r"^\s*assert (?!True\b)", text, re.MULTILINE):
            tests.append("\n".join(pending))
            pending = []
    if not tests:
        raise ValueError("its check function asserts nothing")
    return _completion_task(record, starter, instruct, tests=tests, harness="\n".join(harness))


# HumanEval+

_EVALPLUS_MEMORY_MB = 4096  # EvalPlus's own limit
_TOLERANCE = 1e-6  # for floats, unless a task has a wider one
_IS_ROOT = "abs(sum(term * math.pow(result, power) for power, term in enumerate(args[0]))) <= 1e-4"


def humaneval_plus(data: str | None = None, instruct: bool = True) -> Splits:
    """HumanEval+ (Liu et al., 2023): HumanEval's 164 test tasks, with many more inputs.

    The expected outputs come from running the reference. Floats may differ by 1e-6, or by the task's own tolerance. The
    memory limit is 4 GiB.

    Args:
        data: A copy of `evalplus/humanevalplus`, or the publisher's file.
        instruct: As in `humaneval`.
    """

    def read(row: Row) -> Task:
        record = row.fields
        rule = _IS_ROOT if record["entry_point"] == "find_zero" else ""
        cases = Cases.of(_evalplus_inputs(record), None, record["entry_point"], _evalplus_tolerance(record), rule)
        return _completion_task(record, record["prompt"], instruct, cases=cases, memory_mb=_EVALPLUS_MEMORY_MB)

    expected = "a HumanEval+ record, with task_id, prompt, entry_point, canonical_solution, and test or plus_input"
    rows = load_rows(data, HubSet("evalplus/humanevalplus"), ["prompt"])
    return Splits([], [], convert_rows(rows, read, expected, keep_columns=False))


def _evalplus_inputs(record: Record) -> list[Any]:
    """Return the arguments of each test call in a HumanEval+ or MBPP+ record.

    The publisher's files list the inputs. The hub's embed them in a test program, which is wrong for four tasks. Only
    the inputs are taken from it, so that both give the same verdicts.
    """
    if "plus_input" in record:  # with repeats, which the hub's files drop
        inputs = (*record["base_input"], *record["plus_input"])
        return list({repr(arguments): arguments for arguments in inputs}.values())
    literal = re.findall(r"^ *inputs = (.*)", record["test"], re.MULTILINE)[0]
    tree = parse(literal)
    if re.search(r"\b(inf|nan)\b", literal):
        tree = _NonFinite().visit(tree)
    return ast.literal_eval(tree.body[0].value)  # type: ignore[attr-defined]


class _NonFinite(ast.NodeTransformer):
    """Turns the names inf and nan into constants, which `ast.literal_eval` accepts."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(float(node.id)) if node.id in ("inf", "nan") else node


def _evalplus_tolerance(record: Record) -> float:
    written = record["atol"] if "atol" in record else "".join(re.findall(r", ([\d.e-]+)\)\s*$", record["test"][-99:]))
    return max(float(written or 0), _TOLERANCE)


# HumanEval-Infilling


def humaneval_infilling(data: str, length: HoleLength = "unknown") -> Splits:
    """HumanEval-Infilling (Bavarian et al., 2022): fill a gap in a HumanEval solution. All tasks are test tasks.

    Args:
        data: A file from `openai/human-eval-infilling` on GitHub.
        length: As in `infill`.
    """
    columns = ("task_id", "prompt", "suffix", "canonical_solution", "test")
    expected = f"a HumanEval-Infilling record, with {', '.join(columns)}"
    rows = load_rows(data, HubSet(data), columns)
    return Splits([], [], convert_rows(rows, lambda row: _infilling_task(row.fields, length), expected))


def _infilling_task(record: Record, length: HoleLength) -> Task:
    prefix, hidden, suffix = record["prompt"], record["canonical_solution"], record.get("suffix") or ""
    # A hole of whole lines leaves its last line break to the suffix, as the holes of `infill` do.
    if prefix.endswith("\n") and hidden.endswith("\n") and hidden != "\n":
        hidden, suffix = hidden[:-1], "\n" + suffix
    # The tests get their own copy of what comes before the function, and must get none of the function itself.
    body = parse(prefix + hidden + suffix).body
    functions = {node.name: index for index, node in enumerate(body) if isinstance(node, ast.FunctionDef)}
    entry = functions[record["entry_point"]] if record.get("entry_point") else max(functions.values())
    whole = humaneval_task({**record, "prompt": "\n".join(map(ast.unparse, body[: entry + 1]))}, instruct=False)
    number = re.search(r"HumanEval/(\d+)", whole.task_id)
    problem = f"humaneval/{number[1]}" if number else whole.task_id
    return replace(
        whole,
        prompt=prefix + HOLE + suffix,
        reference=hidden,
        starter="",
        hole=make_hole(prefix, suffix, length),
        problem=problem,
        metadata={"problem": problem},
    )


# HumanEval-X

_TITLES = {"python": "Python", "javascript": "JavaScript", "cpp": "C++", "java": "Java", "go": "Go", "rust": "Rust"}
_ALIASES = {"js": "javascript", "c++": "cpp", "py": "python", "golang": "go"}
_CRATES = re.compile(r"^use (?:rand|regex|md5)\b.*\n", re.MULTILINE)
_NEEDS_A_PACKAGE = re.compile(r"\bRegex::|\bmd5::|js-md5")
_NEEDS_A_HEADER = re.compile(r"<(boost|openssl)/")


def _language(name: object) -> object:
    return _ALIASES.get(name.lower(), name.lower()) if isinstance(name, str) else name


Language = Annotated[Literal["python", "javascript", "cpp", "java", "go", "rust"] | None, BeforeValidator(_language)]


def humaneval_x(data: str | None = None, language: Language = None, instruct: bool = True) -> Splits:
    """HumanEval-X (Zheng et al., 2023): HumanEval's 164 test tasks in six languages.

    Languages other than Python need `node` 17 or newer, `g++`, `javac`, `go` or `rustc` on the PATH. Answers may use
    only the standard library. The task Rust/32 is left out, because it has no test. The C++ tasks 22, 137 and 162 are
    left out if their Boost or OpenSSL headers are missing.

    Args:
        data: A copy of `THUDM/humaneval-x`. By default, Rust comes from `bigcode/humanevalpack`.
        language: `python`, `javascript`, `cpp`, `java`, `go` or `rust`. Required without `data`.
        instruct: As in `humaneval`.
    """
    if not data and not language:
        raise InputError(f"Set env.language to one of {', '.join(_TITLES)}, or name a file in env.data.")
    if language and language != "python":
        toolchain(language)
    folder = "js" if language == "javascript" else language
    hub = HubSet("THUDM/humaneval-x", files=[f"data/{folder}/data/humaneval.jsonl"])

    def read(row: Row) -> Task:
        stated = str(_language(row.fields["task_id"].partition("/")[0]))
        if language not in (None, stated):
            raise InputError(f"The task is in {stated}, but env.language is {language}.")
        if stated == "python":
            return humaneval_task(row.fields, instruct)
        return _other_language_task(row.fields, stated, instruct)

    rows = load_rows(data, HubSet("bigcode/humanevalpack", "rust") if language == "rust" else hub, _HUMANEVAL_COLUMNS)
    tasks = convert_rows(rows, read, f"a HumanEval-X record, with {', '.join(_HUMANEVAL_COLUMNS)}")
    for each in {task.language for task in tasks} - {"python"}:
        toolchain(each)
        _try_toolchain([task for task in tasks if task.language == each and task.reference][:3])
    return Splits([], [], _without_ungradable(tasks))


def _try_toolchain(tasks: list[Task]) -> None:
    """Raise unless one of these references passes. Tools that are installed but broken would fail every answer."""
    for task in tasks:
        if (verdict := verdicts([task], [task.reference or ""])[0]).status is Status.PASSED:
            return
    if tasks:
        raise InputError(f"The {_TITLES[task.language]} tools fail on {task.task_id}'s reference: {verdict.detail}")


def _other_language_task(record: Record, language: str, instruct: bool) -> Task:
    starter, tests = record["prompt"], record["test"]
    if language == "rust":
        starter = _CRATES.sub("", starter)
        if not Rust.DEFINITION.search(blank_comments_and_strings(starter)):  # the publisher's prompt is only a comment
            starter += _CRATES.sub("", record["declaration"])
    task = _completion_task(record, starter, instruct, _TITLES[language], language=language, tests=tests)
    if language == "rust":
        definitions = Rust.DEFINITION.finditer(record["canonical_solution"])
        hidden = [match[0].strip(" {\t\n") for match in definitions if f"{match['name']}(" in tests]
        note = "".join(f"// The tests also call: {' '.join(signature.split())}\n" for signature in hidden)
        task = replace(task, prompt=f"{task.prompt}\n{note}".strip() if instruct else note + as_text(task.prompt))
    # Such a task can be solved without the package, but its reference can't be run.
    return replace(task, reference=None) if _NEEDS_A_PACKAGE.search(record["canonical_solution"]) else task


def _without_ungradable(tasks: list[Task]) -> list[Task]:
    """Leave out, with a warning, the tasks that have no test or need headers that aren't installed."""
    untested = (task for task in tasks if not blank_comments_and_strings(task.tests[0]).strip())
    faults = {task.task_id: "its test is commented out" for task in untested}
    with_headers = [task for task in tasks if _NEEDS_A_HEADER.search(task.starter)]
    statuses = run_all(with_headers, [task.reference or "" for task in with_headers])
    for task, status in zip(with_headers, statuses, strict=True):
        if status is not Status.PASSED:
            faults[task.task_id] = f"it needs the {_NEEDS_A_HEADER.findall(task.starter)[0]} headers"
    for task_id, fault in faults.items():
        log.warning("%s is left out: %s.", task_id, fault)
    return [task for task in tasks if task.task_id not in faults]


# MBPP and MBPP+

# The task ids of each split. The last are the few-shot examples.
_MBPP_SPLITS = (range(601, 975), range(511, 601), range(11, 511), range(1, 11))
# MBPP+ compares the results of these tasks by rules of their own.
_MBPP_RULES = {
    **dict.fromkeys((2, 7, 111, 140, 249, 579, 769), "set(result) == set(expected)"),
    232: "sorted(result) == sorted(expected)",  # in any order, but repeats count
    **dict.fromkeys((737, 787, 794), "bool(result) == bool(expected)"),  # a match object, or True
    # Statements with a second reading: digits aligned from the right, and the height taken as the upright one.
    558: "close(result, expected) or result == sum("
    "abs(args[0] // 10**place % 10 - args[1] // 10**place % 10) for place in range(len(str(max(args)))))",
    581: "close(result, expected) or result == round(args[0] * (args[0] + math.hypot(args[0], 2 * args[1])))",
}
# JSON has no tuples, so the publisher's MBPP+ file has lists in their place. Each entry gives the argument (None for
# all of them), the depths within it at which a list was a tuple, and the tasks to which that applies.
_TUPLES = [
    (None, {0}, "2 116 132 143 222 261 273 394 399 421 424 429 470 560 579 596 616 630 726 740 744 809"),
    (None, {1}, "63 64 70 94 120 237 272 299 400 409 417 438 473 614 780"),
    (None, {0, 1}, "259 278 401 445"),
    (None, set(range(100)), "580 615 791"),
    (0, {0}, "250 307 405 446 617 720 763 808"),
    (0, {1}, "75 413 444 722 753"),
    (1, {0}, "106 750"),
]
_SHAPES = {int(number): (argument, depths) for argument, depths, numbers in _TUPLES for number in numbers.split()}


def mbpp(data: str | None = None, subset: Literal["full", "sanitized"] = "full", examples: bool = False) -> Splits:
    """MBPP (Austin et al., 2021; CC BY 4.0): write a short Python function from a description.

    The prompt shows the first assert, and all the asserts are run. The splits are the published ones: 374 training, 90
    validation and 500 test tasks in the full set.

    Args:
        data: A copy of `google-research-datasets/mbpp`, or the publisher's file.
        subset: Which of the Hub's sets to load: `full` or `sanitized`.
        examples: Let a reviser run the assert that the prompt shows.
    """
    expected = "an MBPP record, with task_id, text or prompt, code and test_list"
    rows = load_rows(data, HubSet("google-research-datasets/mbpp", subset), ["test_list"])
    tasks = sorted(convert_rows(rows, _mbpp_task, expected), key=_number)
    if examples:
        tasks = [replace(task, examples=task.tests[:1]) for task in tasks]
    return Splits(*([task for task in tasks if _number(task) in numbers] for numbers in _MBPP_SPLITS))


def _number(task: Task) -> int:
    return int(task.task_id.rpartition("/")[2])


def _mbpp_prompt(description: str, test: str) -> str:
    """Show a test after the description, since nothing else gives the function's name."""
    return f"{description}\nYour code should pass this test:\n{test}"


def _mbpp_task(row: Row) -> Task:
    record = row.fields
    description = (record.get("text") or record["prompt"]).strip()
    if isinstance(record["test_list"], str):
        raise TypeError("test_list must be a list")
    number = int(record["task_id"])
    if not 1 <= number <= 974:
        raise ValueError(f"task_id is {number}, not one of 1 to 974")
    tests = tuple(test.strip() for test in record["test_list"])
    return Task(
        task_id=f"mbpp/{number}",
        prompt=_mbpp_prompt(description, tests[0]),
        tests=tests,
        reference=record["code"].replace("\r\n", "\n").rstrip(),
        setup="\n".join([*record.get("test_imports", []), record.get("test_setup_code", "")]).strip(),
        metadata={"description": description, "problem": f"mbpp/{number}"},
    )


def mbpp_plus(data: str | None = None) -> Splits:
    """MBPP+ (Liu et al., 2023): 378 MBPP problems with many more inputs, all for testing.

    It is graded like `humaneval_plus`, with EvalPlus's special rules for some tasks. We are stricter on Mbpp/232: the
    returned list must have the right number of each item. Many problems are in MBPP's training or validation split, so
    set `evaluation.overlap=drop` if you train on `mbpp`.

    Args:
        data: A copy of `evalplus/mbppplus`, or the publisher's file.
    """
    expected = "an MBPP+ record, with task_id, prompt, and either code and test or canonical_solution and plus_input"
    rows = load_rows(data, HubSet("evalplus/mbppplus"), ["prompt"])
    return Splits([], [], convert_rows(rows, _mbpp_plus_task, expected, keep_columns=False))


def _mbpp_plus_task(row: Row) -> Task:
    record = row.fields
    number, inputs = int(str(record["task_id"]).rpartition("/")[2]), _evalplus_inputs(record)
    if "plus_input" in record:
        description, _, example = record["prompt"].strip().strip('"').strip().rpartition("\nassert ")
        function, example = record["entry_point"], f"assert {example}"
        inputs = [_restore_types(number, arguments) for arguments in inputs]
    else:
        description, example = record["prompt"], record["test_list"][0]
        function = re.findall(r"(\w+)\(\*inp\)", record["test"])[0]
    return Task(
        f"Mbpp/{number}",
        _mbpp_prompt(description.strip(), example.strip()),
        reference=(record.get("canonical_solution") or record["code"]).strip("\n"),
        memory_mb=_EVALPLUS_MEMORY_MB,
        metadata={"description": description.strip(), "problem": f"mbpp/{number}"},
        cases=Cases.of(inputs, None, function, _evalplus_tolerance(record), _MBPP_RULES.get(number, "")),
    )


def _restore_types(number: int, arguments: list[Any]) -> list[Any]:
    """Turn the lists and strings of a task's arguments back into the tuples, sets and complex numbers they were."""
    if number == 115:
        return [[set(item) if item and isinstance(item, list) else {} for item in arguments[0]]]
    if number in (124, 252):
        return [*map(float, arguments[:-1]), complex(arguments[-1])]
    which, depths = _SHAPES.get(number, (None, set()))
    return [_tupled(each, depths, 0) if depths and which in (None, at) else each for at, each in enumerate(arguments)]


def _tupled(value: Any, depths: set[int], depth: int) -> Any:
    if isinstance(value, dict):
        return {key: _tupled(item, depths, depth + 1) for key, item in value.items()}
    if not isinstance(value, list):
        return value
    return (tuple if depth in depths else list)(_tupled(item, depths, depth + 1) for item in value)


# LiveCodeBench

_MAX_FILE = 8 * 10**9  # characters
_AS_JSON = "close(json.loads(json.dumps(result)), expected)"  # so that a tuple is as good as a list
# LeetCode has these in scope, and the starter code counts on it. Its `pow` stays Python's.
_IN_SCOPE = """\
import bisect, collections, functools, heapq, itertools, math, operator, re, string, sys
from bisect import *
from collections import *
from functools import *
from heapq import *
from itertools import *
from math import *
from string import ascii_lowercase, ascii_uppercase
from typing import *
from builtins import pow
from collections import Counter, OrderedDict
sys.setrecursionlimit(100_000)
"""


def livecodebench(
    data: str | None = None,
    release: Annotated[int, Field(ge=1, le=6)] = 6,
    since: date | None = None,
    until: date | None = None,
    public_tests_only: bool = False,
) -> Splits:
    """LiveCodeBench (Jain et al., 2024): contest problems, as scripts or LeetCode methods.

    All tasks are test tasks, with no references. Output must match word for word, with decimals within 1e-6. The limits
    are 6 seconds and 2 GiB. This env has been run on only a small sample of the real problems.

    Args:
        data: A copy of `livecodebench/code_generation_lite`.
        release: Which release to load from the Hub.
        since: The first contest date to include.
        until: The last contest date to include.
        public_tests_only: Accept data without private tests. An answer that only repeats the examples then passes.
    """
    files = ["test.jsonl", *(f"test{n}.jsonl" for n in range(2, release + 1))]
    hub = HubSet("livecodebench/code_generation_lite", files=files)
    rows = _between(load_rows(data, hub, ["question_id"], _MAX_FILE), since, until)

    def read(row: Row) -> Task:
        task = _livecodebench_task(row)
        if row.fields.get("private_test_cases") in (None, "") and not public_tests_only:
            raise InputError(
                "The record has no private_test_cases, so an answer that only repeats its statement's examples would "
                "pass. Use the whole data set, or set env.public_tests_only=true."
            )
        return task

    expected = "a LiveCodeBench record, with question_id, question_content and public_test_cases"
    return Splits([], [], convert_rows(rows, read, expected, keep_columns=False))


def _between(rows: Iterator[Row], since: date | None, until: date | None) -> Iterator[Row]:
    for row in rows:
        day = str(row.fields.get("contest_date", ""))[:10]
        if (since or until) and not day:
            raise InputError(f"{row.where} has no contest_date for env.since and env.until to go by.")
        if str(since or "") <= day <= str(until or date.max):
            yield row


def _livecodebench_task(row: Row) -> Task:
    record = row.fields
    private = _read_tests(record.get("private_test_cases"))
    tests = _read_tests(record["public_test_cases"]) + private
    inputs, outputs = ([test[key] for test in tests] for key in ("input", "output"))
    statement, starter = record["question_content"].strip(), record.get("starter_code", "")
    if tests[0]["testtype"] == "functional":
        metadata = _decoded(record.get("metadata") or {})
        method = metadata.get("func_name") or re.findall(r"^ +def (\w+)", starter, re.MULTILINE)[0]
        arguments = [[json.loads(line) for line in text.strip().split("\n")] for text in inputs]
        cases = Cases.of(arguments, map(json.loads, outputs), f"Solution().{method}", _TOLERANCE, _AS_JSON)
        request = f"Complete this Python code, and give the whole class.\n```python\n{starter.rstrip()}\n```"
    else:
        cases, starter = Cases.of(inputs, outputs, tolerance=_TOLERANCE), ""
        request = "Write a Python program that reads standard input and prints the answer."
    kept: Record = {key: str(record[key]) for key in ("platform", "difficulty", "contest_date") if key in record}
    return Task(
        str(record["question_id"]),
        f"{statement}\n\n{request}",
        cpu_seconds=6.0,  # the publisher's limit for a test
        memory_mb=2048,
        metadata={"description": statement, "private_tests": len(private), **kept},
        starter=starter and _IN_SCOPE + starter,
        cases=cases,
    )


def _read_tests(field: Any) -> list[dict[str, str]]:
    """Decode tests from JSON, or from a pickle of JSON that is compressed and in base 64. No pickled code is run."""
    if isinstance(field, str) and field.strip() and not field.lstrip().startswith("["):
        unpacker = zlib.decompressobj()
        try:
            packed = unpacker.decompress(base64.b64decode(field), MAX_CHARACTERS)
            if unpacker.unconsumed_tail:
                raise InputError(f"The tests hold over {MAX_CHARACTERS:,} characters.")
            field = loads(packed)
        except (NotPlain, zlib.error, pickle.UnpicklingError, EOFError):
            raise InputError("private_test_cases is neither JSON nor a compressed pickle of plain text.") from None
    return list(_decoded(field or []))


def _decoded(field: Any) -> Any:
    return json.loads(field) if isinstance(field, str) else field
