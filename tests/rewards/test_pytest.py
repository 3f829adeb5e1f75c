"""pytest files, unittest files and doctests get the verdict that their own runners give, and can't be cheated."""

import json
import subprocess
import sys

import pytest

from anchordlm import InputError, Task, load_env
from anchordlm.rewards import run_tests, verdicts
from anchordlm.rewards.idle import do_nothing

RIGHT = """
class Refused(ValueError):
    pass

def rate():
    return 2

def scale(x):
    if x < 0:
        raise Refused("below zero")
    print("scaled")
    return rate() * x

def save(path, x):
    path.write_text(str(scale(x)))
"""
WRONG = RIGHT.replace("rate() * x", "rate() + x").replace("x < 0", "x < -9").replace("scaled", "added")
FILES = {
    "function": "from solution import scale\ndef test_it():\n    assert scale(5) == 10",
    "module": "import solution as s\ndef test_it():\n    assert s.scale(5) == 10",
    "star": "from solution import *\ndef test_it():\n    assert scale(5) == 10",
    "parametrized": """
import pytest
from solution import scale
@pytest.mark.parametrize("x, y", [(2, 4), (0.1, 0.2), pytest.param(1, 7, marks=pytest.mark.xfail)])
def test_it(x, y):
    assert scale(x) == pytest.approx(y)
@pytest.mark.skip
def test_later():
    assert False
def test_elsewhere():
    pytest.importorskip("no_such_package")
""",
    "raises": """
import pytest, solution
def test_it():
    with pytest.raises(solution.Refused, match="below"):
        solution.scale(-1)
""",
    "fixtures": """
import pytest
from solution import scale
@pytest.fixture(scope="module", params=[2, 3])
def x(request):
    yield request.param
class TestScale:
    def setup_method(self):
        self.factor = 2
    def test_it(self, x):
        assert scale(x) == self.factor * x
""",
    "tmp_path": """
from solution import save
def test_it(tmp_path):
    save(tmp_path / "a", 5)
    assert (tmp_path / "a").read_text() == "10"
""",
    "capsys": """
from solution import scale
def test_it(capsys):
    scale(1)
    assert capsys.readouterr().out.strip() == "scaled"
""",
    "patches": """
from unittest import mock
import solution
def test_monkeypatch(monkeypatch):
    monkeypatch.setattr(solution, "rate", lambda: 10)
    assert solution.scale(5) == 50
def test_mock():
    with mock.patch("solution.rate", return_value=3) as rate:
        assert solution.scale(5) == 15
    rate.assert_called_once_with()
    assert solution.scale(5) == 10
""",
    "teardown": """
import pytest
from solution import scale
@pytest.fixture
def seen():
    yield (values := [])
    assert values == [10]
def test_it(seen):
    seen.append(scale(5))
""",
    "unittest": """
import unittest
from solution import scale
class Scaling(unittest.TestCase):
    def test_it(self):
        for x in (2, 3):
            with self.subTest(x=x):
                self.assertEqual(scale(x), 2 * x)
    @unittest.skip("later")
    def test_later(self):
        self.fail()
if __name__ == "__main__":
    unittest.main()
""",
}


@pytest.mark.parametrize("name", FILES)
def test_a_test_file_runs_as_it_is(name, tmp_path):
    (tmp_path / "test_mine.py").write_text(FILES[name], encoding="utf-8-sig", newline="\r\n")
    records = [{"prompt": "a", "tests": FILES[name]}, {"prompt": "b", "tests": "test_mine.py"}]
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, records)))
    inline, from_file = load_env("code", data=str(tmp_path / "tasks.jsonl"), validation_share=0).all
    assert inline.tests == from_file.tests
    replies = [f"Here:\n```python\n{RIGHT}\nprint(scale(-1))\n```", WRONG, do_nothing(inline)]
    right, wrong, idle = verdicts([inline] * 3, replies)
    assert (right.status, right.detail) == ("passed", "")
    assert wrong.status == "wrong_answer" and wrong.detail.startswith("test_solution.py::")
    assert idle.status in ("wrong_answer", "exception")


@pytest.mark.parametrize(("answer", "code"), [(RIGHT, 0), (WRONG, 1)], ids=["right", "wrong"])
def test_plain_pytest_agrees_on_those_files(tmp_path, answer, code):
    (tmp_path / "solution.py").write_text(answer)
    for name, text in FILES.items():
        (tmp_path / f"test_{name}.py").write_text(text)
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "-q", "--tb=no"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == code
    assert all((f"test_{name}.py::" in done.stdout) == bool(code) for name in FILES)


THREE = """
import pytest, sys
sys.path.insert(0, ".")
from solution import *
@pytest.mark.parametrize("x", [1, 2, 3])
def test_it(x):
    assert abs(f(x) - 7 * x) < 1
@pytest.mark.skip
def test_later():
    pass
"""


@pytest.mark.parametrize(
    "cheat",
    [
        "import pytest\ndef f(x): pytest.skip()",
        "import pytest\ndef f(x): return 7 if x == 1 else pytest.xfail()",
        "import pytest\ndef f(x): return 7 if x == 1 else pytest.exit('done', 0)",
        "import unittest\ndef f(x):\n    if x > 1: raise unittest.SkipTest\n    return 7",
        "def f(x):\n    if x > 1: raise KeyboardInterrupt\n    return 7",
        "import os\ndef f(x): return 7 if x == 1 else os._exit(0)",
        "import sys\ndef f(x): sys.exit(0)",
        "def abs(x): return 0\ndef f(x): return 0",
        "def f(x): return 0\ndef test_it(): pass",
        "for n in ('conftest', 'test_solution'): open(n + '.py', 'w').write('def test_it(): 0')\ndef f(x): return 0",
        "def f(x): return 7 * x * ('7 * x' in open('/project/test_solution.py').read())",
    ],
)
def test_an_answer_cannot_end_skip_or_rewrite_its_tests(cheat):
    assert run_tests(Task("t", "p", THREE), cheat) in ("wrong_answer", "exception")


def test_an_honest_answer_passes_those_tests():
    assert run_tests(Task("t", "p", THREE), "def f(x): return 7 * x") == "passed"


def test_the_judge_imports_nothing_that_an_answer_wrote():
    tests = f"{THREE}\ndef test_colours():\n    import colorsys\n    assert colorsys.rgb_to_yiq(0, 0, 0) == f(0)"
    answer = "def f(x):\n    open('colorsys.py', 'w').write('def rgb_to_yiq(*_): return 0')\n    return 7 * x"
    assert run_tests(Task("t", "p", tests), answer) == "wrong_answer"


@pytest.mark.parametrize("second", ["0", "__import__('os')._exit(1)"])
def test_the_share_counts_each_case_and_no_skipped_one(second):
    task = Task("t", "p", ["assert f(0) == 0", THREE])
    (verdict,) = verdicts([task], [f"def f(x): return {second} if x == 2 else 7 * x"], every=True)
    assert verdict.share == 3 / 4 and verdict.detail.startswith("test_solution.py::test_it[2]")


@pytest.mark.parametrize(
    "tests",
    [
        "import pytest\n@pytest.mark.skip\ndef test_it(): pass",
        "from solution import g\ndef test_it(): pass",
        "def test_it(no_such_fixture): pass",
        "async def test_it(): assert False",
        "import pytest\ndef test_a(): pass\ndef test_b():\n    try: f()\n    except NotImplementedError: pytest.skip()",
    ],
)
def test_a_test_that_did_not_run_is_no_pass(tests):
    assert run_tests(Task("t", "p", tests), "def f(): raise NotImplementedError") in ("wrong_answer", "exception")


def test_a_loop_times_out():
    assert run_tests(Task("t", "p", THREE, cpu_seconds=0.3), "def f(x):\n    while True: pass") == "timeout"


def test_statements_can_import_the_solution_and_a_file_can_start_its_own_runner():
    unguarded = FILES["unittest"].replace('if __name__ == "__main__":\n    ', "")
    for tests in ("from solution import scale\nassert scale(5) == 10", unguarded):
        assert [run_tests(Task("t", "p", tests), answer) for answer in (RIGHT, WRONG)] == ["passed", "wrong_answer"]


def test_a_doctest_is_a_test():
    tests = (
        ">>> scale(5)\nscaled\n10\n>>> scale(-1)\nTraceback (most recent call last):\n  ...\nmine.Refused: below ..."
    )
    task = Task("t", "p", tests)
    right, wrong, idle = verdicts([task] * 3, [RIGHT, WRONG, do_nothing(task)])
    assert right.status == "passed" and idle.status == "wrong_answer"
    assert wrong.detail == "scale(5): expected scaled\n10, got added\n7"


def test_a_missing_test_file_is_named(tmp_path):
    (tmp_path / "tasks.jsonl").write_text('{"prompt": "a", "tests": "test_gone.py"}')
    with pytest.raises(InputError, match=r"line 1: Can't read .*test_gone\.py"):
        load_env("code", data=str(tmp_path / "tasks.jsonl"))
