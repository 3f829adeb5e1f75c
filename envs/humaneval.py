"""HumanEval (Chen et al., 2021) and the sets that are made from it: HumanEval+, -Infilling and -X.

A task is a function's signature and docstring, to be completed. With the option `instruct` the prompt is a request,
for chat models. Without it, the prompt is the bare code, to be continued.
"""

import ast
import re
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from anchordlm.core.chat import as_text
from anchordlm.core.task import Cases, Splits, Task
from anchordlm.envs.infill import HoleLength, make_hole
from anchordlm.envs.sources import HubSet, convert_rows, load_rows
from anchordlm.rewards import Status, verdicts
from anchordlm.rewards.languages import toolchain
from anchordlm.rewards.languages.toolchains import Rust, blank_comments_and_strings
from anchordlm.rewards.parsing import parse
from anchordlm.utils.errors import InputError
from anchordlm.utils.files import HOLE, Record, Row
from anchordlm.utils.logging import log

_COLUMNS = ("task_id", "prompt", "canonical_solution", "test")


def humaneval(data: str | None = None, instruct: bool = True) -> Splits:
    """Load HumanEval."""
    rows = load_rows(data, HubSet("openai/openai_humaneval"), _COLUMNS)
    expected = f"a HumanEval record, with {', '.join(_COLUMNS)}"
    return Splits([], [], convert_rows(rows, lambda row: _python_task(row.fields, instruct), expected))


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


def _python_task(record: Record, instruct: bool) -> Task:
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

EVALPLUS_MEMORY_MB = 4096  # EvalPlus's own limit
_MIN_TOLERANCE = 1e-6
_IS_ROOT = "abs(sum(term * math.pow(result, power) for power, term in enumerate(args[0]))) <= 1e-4"


def humaneval_plus(data: str | None = None, instruct: bool = True) -> Splits:
    """Load HumanEval+ (Liu et al., 2023), which has many more inputs, and expects the reference's results."""

    def read(row: Row) -> Task:
        record = row.fields
        rule = _IS_ROOT if record["entry_point"] == "find_zero" else ""
        cases = Cases.of(evalplus_inputs(record), None, record["entry_point"], evalplus_tolerance(record), rule)
        return _completion_task(record, record["prompt"], instruct, cases=cases, memory_mb=EVALPLUS_MEMORY_MB)

    expected = "a HumanEval+ record, with task_id, prompt, entry_point, canonical_solution, and test or plus_input"
    rows = load_rows(data, HubSet("evalplus/humanevalplus"), ["prompt"])
    return Splits([], [], convert_rows(rows, read, expected, keep_columns=False))


def evalplus_inputs(record: Record) -> list[Any]:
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


def evalplus_tolerance(record: Record) -> float:
    written = record["atol"] if "atol" in record else "".join(re.findall(r", ([\d.e-]+)\)\s*$", record["test"][-99:]))
    return max(float(written or 0), _MIN_TOLERANCE)


# HumanEval-Infilling


def humaneval_infilling(data: str, length: HoleLength = "unknown") -> Splits:
    """Load a file in the layout of HumanEval-Infilling (Bavarian et al., 2022), which hides a part of a solution."""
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
    whole = _python_task({**record, "prompt": "\n".join(map(ast.unparse, body[: entry + 1]))}, instruct=False)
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
    """Load HumanEval-X (Zheng et al., 2023). The hub needs `language`, while a file's task ids give theirs."""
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
        return (
            _python_task(row.fields, instruct)
            if stated == "python"
            else _other_language_task(row.fields, stated, instruct)
        )

    rows = load_rows(data, HubSet("bigcode/humanevalpack", "rust") if language == "rust" else hub, _COLUMNS)
    tasks = convert_rows(rows, read, f"a HumanEval-X record, with {', '.join(_COLUMNS)}")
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
    if language == "rust":  # the publisher's prompt is only the comment
        declaration = _CRATES.sub("", record["declaration"])
        starter = (
            _CRATES.sub("", starter)
            if Rust.DEFINITION.search(blank_comments_and_strings(starter))
            else starter + declaration
        )
    task = _completion_task(record, starter, instruct, _TITLES[language], language=language, tests=tests)
    if language == "rust":
        hidden = [
            match[0].strip(" {\t\n")
            for match in Rust.DEFINITION.finditer(record["canonical_solution"])
            if f"{match['name']}(" in tests
        ]
        note = "".join(f"// The tests also call: {' '.join(signature.split())}\n" for signature in hidden)
        task = replace(task, prompt=f"{task.prompt}\n{note}".strip() if instruct else note + as_text(task.prompt))
    # Such a task can be solved without the package, but its reference can't be run.
    return replace(task, reference=None) if _NEEDS_A_PACKAGE.search(record["canonical_solution"]) else task


def _without_ungradable(tasks: list[Task]) -> list[Task]:
    faults = {
        task.task_id: "its test is commented out"
        for task in tasks
        if not blank_comments_and_strings(task.tests[0]).strip()
    }
    with_headers = [task for task in tasks if _NEEDS_A_HEADER.search(task.starter)]
    for task, verdict in zip(
        with_headers, verdicts(with_headers, [task.reference or "" for task in with_headers]), strict=True
    ):
        if verdict.status is not Status.PASSED:
            faults[task.task_id] = f"it needs the {_NEEDS_A_HEADER.findall(task.starter)[0]} headers"
    for task_id, fault in faults.items():
        log.warning("%s is left out: %s.", task_id, fault)
    return [task for task in tasks if task.task_id not in faults]
