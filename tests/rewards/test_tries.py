import gzip
import json
import shutil
from dataclasses import replace

import pytest

from anchordlm import Hole, Task
from anchordlm.core.task import Cases, Project
from anchordlm.rewards import execution, verdicts
from anchordlm.rewards.tries import ExampleResult, Try, try_examples

DRAFT = """\
def f(x):
    if x < 0:
        return missing
    if x == 0:
        return [x]
    while x == 9:
        x += 0
    return x + 1
"""
PYTEST_FILE = """\
import pytest
from solution import f

@pytest.mark.parametrize("x, expected", [(1, 2), (0, 1), (-1, 0)])
def test_f(x, expected):
    assert expected == f(x)

@pytest.mark.skip
def test_skipped():
    assert f(1) == 0

def test_raises():
    with pytest.raises(NameError):
        f(-1)
    result = f(2)
    assert result == 4
"""


def tried(text, *examples, **fields):
    return try_examples([Task("t", "", examples=examples, **fields)], [text])[0].results


def summary(result):
    return result.status, result.error, result.error_line, result.got, result.expected, result.lines, result.last_line


PASSES = ("passed", "", None, None, None, {2, 4, 6, 8}, 8)
IS_WRONG = ("wrong_answer", "", None, "[0]", "1", {2, 4, 5}, 5)
RAISES = ("exception", "NameError", 3, None, None, {2, 3}, 3)


@pytest.mark.parametrize("form", ["assert f({}) == {}", ">>> f({})\n{}"])
def test_each_example_has_its_own_result(form):
    results = tried(DRAFT, form.format(-1, 0), form.format(0, 1), form.format(1, 2))
    assert list(map(summary, results)) == [RAISES, IS_WRONG, PASSES]
    assert "name 'missing' is not defined" in results[0].detail
    assert (Try(results).passed, Try(results).share, Try(results[2:]).passed) == (False, 1 / 3, True)


def test_a_pytest_file_has_a_result_for_each_test():
    after_raising = ("wrong_answer", "", None, "3", "4", {2, 3, 4, 6, 8}, 8)
    assert list(map(summary, tried(DRAFT, PYTEST_FILE))) == [PASSES, IS_WRONG, RAISES, after_raising]


def test_the_values_of_a_failed_check():
    cases = {
        "assert 5 == f(1)": ("2", "5"),
        "assert {5} == set(f(0))": ("{0}", "{5}"),
        "want = 5\nvalue = f(1)\nassert want == value, 'why'": ("2", "5"),
        "assert f(1) is None": ("2", "None"),
        "assert f(0)[0]": ("0", "True"),
        "assert not f(1)": ("2", "False"),
        "assert abs(f(1) - 2.5) < 1e-6": ("2", "2.5"),
        "assert math.isclose(2.5, f(1), rel_tol=0.01)": ("2", "2.5"),
        "assert f(1) > 7": ("2", None),
        "raise AssertionError": (None, None),
        "assert f(1) == 2 and f(2) == 2": (None, None),
        "check(f)": ("4", "0"),
        "import unittest\nunittest.TestCase().assertEqual(f(1), 3)": ("2", "3"),
        "assert f(0) * 10**6 == list(range(12))": (repr([0] * 200)[:300], repr(list(range(12)))),
    }
    results = tried(DRAFT, *cases, harness="def check(candidate):\n    assert candidate(3) == 0")
    assert [(result.got, result.expected) for result in results] == list(cases.values())
    assert {(result.status, result.error) for result in results} == {("wrong_answer", "")}
    assert results[2].detail.endswith(": why")


@pytest.mark.parametrize("as_file", [False, True])
def test_a_timeout_shows_its_loop_and_ends_the_try(as_file):
    examples = [f"assert f({x}) == 2" for x in (1, 9, 9, 1)]
    if as_file:
        examples = ["".join(f"def test_{index}():\n    {line}\n" for index, line in enumerate(examples))]
    first, looping, *rest = tried(DRAFT, *examples, cpu_seconds=0.3 if as_file else 0.1)
    assert summary(first) == PASSES
    assert (looping.status, looping.lines) == ("timeout", {2, 4, 6, 7}) and looping.last_line in (6, 7)
    assert [(result.status, result.lines) for result in rest] == [("timeout", set())] * 2


def test_tracing_stops_in_a_long_run_and_starts_again_for_the_next_example():
    text = "import sys\ndef f(n):\n    for _ in range(n):\n        pass\n    return sys.gettrace() is None\n"
    long, short = tried(text, "assert f(10**6)", "assert not f(1)", cpu_seconds=1)
    assert (long.status, long.lines, long.last_line) == ("passed", {3, 4}, None)
    assert (short.status, short.lines, short.last_line) == ("passed", {3, 4, 5}, 5)
    assert verdicts([Task("t", "", "assert f(1)")], [text])[0].status == "passed"


BODY = "    y = x + 1\n    return helper(y)\n"
STARTER = "def helper(y):\n    return 1 / y\n\ndef f(x):\n"


@pytest.mark.parametrize(
    ("text", "fields", "first"),
    [
        (BODY, {"starter": STARTER}, 1),
        ("\n" + BODY.replace("    ", ""), {"starter": STARTER}, 2),
        (BODY.replace("\n", "\r\n"), {"starter": STARTER}, 1),
        (BODY.rstrip() + "<|im_end|>", {"starter": STARTER}, 1),
        (BODY + "STOP\n" + BODY, {"starter": STARTER, "stop": "STOP"}, 1),
        (f"def f(x):\n{BODY}print(f(1))", {"starter": STARTER}, 2),
        (f"Sure:\n\n```python\ndef f(x):\n{BODY}```\nDone.", {"starter": STARTER}, 5),
        (f"```\ndef f(x):\n{BODY}```\nAgain:\n```\ndef f(x):\n{BODY}```", {"starter": STARTER}, 9),
        ("> ```python\n> def f(x):\n>     y = x + 1\n>     return helper(y)\n> ```", {"starter": STARTER}, 3),
        (f"def f(x):\n{BODY}", {"setup": "def helper(y):\n    y += 0\n    y += 0\n    return 1 / y"}, 2),
        (BODY, {"hole": Hole(STARTER, "z = 1\n", 8)}, 1),
        ("x + 1\n    return helper(", {"hole": Hole(STARTER + "    y = ", "y)\n", 8)}, 1),
    ],
)
def test_lines_count_in_the_text(text, fields, first):
    raising, passing = tried(text, "assert f(-1) == 0", "assert f(0) == 1", **fields)
    assert summary(raising) == ("exception", "ZeroDivisionError", first + 1, None, None, {first, first + 1}, first + 1)
    assert summary(passing) == ("passed", "", None, None, None, {first, first + 1}, first + 1)


def test_a_project_with_a_pytest_file():
    source = "from .other import g\n\n" + DRAFT + "\ndef h():\n    return g()\n"
    start = source.index("def f")
    modules = (
        ("pkg.mod", "pkg/mod.py", source),
        ("pkg", "pkg/__init__.py", ""),
        ("pkg.other", "pkg/other.py", "g = 1"),
    )
    tests = (("test_mod", "test_mod.py", PYTEST_FILE.replace("solution", "pkg.mod")),)
    project = Project("pkg/mod.py", start, start + len(DRAFT), modules, tests)
    assert list(map(summary, tried(DRAFT, "test_mod.py", project=project)[:3])) == [PASSES, IS_WRONG, RAISES]
    (broken,) = tried("x = 1\ny = x / 0\n", "test_mod.py", project=project)
    assert summary(broken) == ("exception", "ZeroDivisionError", 2, None, None, {1, 2}, 2)


def test_a_draft_that_fails_before_any_example():
    examples = ("assert f(1) == 2", "assert f(2) == 3")
    broken = tried("    y = 1\n    return x +\n", *examples, starter=STARTER)
    assert broken == (ExampleResult("syntax_error", "SyntaxError", "invalid syntax (line 2)", 2),) * 2
    loading = tried("import math\nimport no_such_module\ndef f(x):\n    return x\n", *examples)
    assert list(map(summary, loading)) == [("exception", "ModuleNotFoundError", 2, None, None, {1, 2}, 2)] * 2


def test_errors_that_end_the_tracing_or_the_process():
    text = "import os\ndef f(x):\n    assert x\n    if x == 1:\n        os._exit(3)\n    return x == 3 or f(x)\n"
    own_assert, exits, recurses, passes = tried(text, *(f"assert f({x})" for x in range(4)))
    assert summary(own_assert) == ("wrong_answer", "AssertionError", 3, None, None, {3}, 3)
    assert summary(exits) == ("exception", "", None, None, None, {3, 4, 5}, 5)
    assert (recurses.error, recurses.error_line, recurses.lines) == ("RecursionError", 6, {3, 4, 6})
    assert (passes.status, passes.lines) == ("passed", {3, 4, 6})


@pytest.mark.parametrize("lines", ["'text'", "(None, 10**30, -1, 2.0, [2])", "(99,) * 10**5"])
def test_what_a_draft_reports_of_itself_is_checked(lines):
    text = f"def f():\n    e = type('E' * 9999, (Exception,), {{}})()\n    e.raised_at_lines = {lines}\n    raise e"
    (result,) = tried(text, "f()")
    assert (result.status, result.error, result.error_line, result.lines) == ("exception", "E" * 300, None, {2, 3, 4})
    assert len(result.detail) < 1000


def test_nothing_hidden_is_read():
    class Guarded(Task):
        def __getattribute__(self, name):
            assert not (name in ("tests", "cases", "reference", "alternatives") and self is guarded), name
            return super().__getattribute__(name)

    guarded = None
    for hidden in ({"tests": "assert g() == 1"}, {"cases": Cases.of(["1"], ["2"])}):
        guarded = Guarded("t", "", reference=DRAFT, examples=("assert f(1) == 2", "f(9)"), cpu_seconds=0.05, **hidden)
        assert [result.status for result in try_examples([guarded], [DRAFT])[0].results] == ["passed", "timeout"]


def test_the_sandbox_runs_a_try_once_and_no_empty_one(monkeypatch):
    task = Task("t", "", "assert f(1) == 2", examples="assert f(0) == 1")
    assert verdicts([replace(task, tests=task.examples)], [DRAFT], every=True)[0].status == "wrong_answer"
    (first,) = try_examples([task], [DRAFT])
    assert summary(first.results[0]) == IS_WRONG
    monkeypatch.setattr(execution, "_pool", None)
    empty, again = try_examples([replace(task, examples=()), task], [DRAFT, DRAFT])
    assert (empty, empty.passed, empty.share, again) == (Try(()), False, 0, first)


@pytest.mark.skipif(not shutil.which("node"), reason="needs Node")
def test_another_language_gives_statuses():
    examples = ("console.assert(f(1) === 3)", "console.assert(f(1) === 2)")
    results = tried("function f(x) { return x + 1; }", *examples, language="javascript")
    assert [(result.status, result.lines) for result in results] == [("wrong_answer", set()), ("passed", set())]


def test_tries_agree_with_verdicts_on_model_drafts(public_data):
    with gzip.open(public_data / "model_drafts/mbpp_starcoder.jsonl.gz") as lines:
        rows = list(map(json.loads, lines))[::5]
    tasks = [Task(row["task_id"], row["prompt"], examples=row["given_tests"], cpu_seconds=0.2) for row in rows]
    drafts = [row["solution"] for row in rows]
    tries = try_examples(tasks, drafts)
    graded = verdicts([replace(task, tests=task.examples) for task in tasks], drafts)
    assert [each.passed for each in tries] == [verdict.status == "passed" for verdict in graded]
    assert 0 < sum(each.passed for each in tries) < len(rows)
