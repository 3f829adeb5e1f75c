"""pytest files, unittest files and doctests get the verdict that their own runners give, and can't be cheated."""

import json
import subprocess
import sys
import textwrap

import pytest

from anchordlm import InputError, Task, load_env
from anchordlm.rewards import run_tests, verdicts
from anchordlm.rewards.programs import do_nothing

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
    "skips": """
import unittest, pytest
from solution import scale
@pytest.fixture
def ten():
    return scale(5)
def test_elsewhere(ten):
    module = pytest.importorskip("no_such_package")
def test_not_here(ten):
    raise unittest.SkipTest("later")
class Scaling(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.two = scale(1)
    def setUp(self):
        self.ten = scale(5)
    @unittest.skip("later")
    def test_first(self):
        self.fail()
    @unittest.expectedFailure
    def test_known(self):
        self.assertEqual(scale(1), 7)
    def test_later(self):
        self.skipTest("later")
    def test_it(self):
        self.assertEqual(self.ten, 10)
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


# Runs pytest in each folder, in a fork so that it is imported only once, and prints the exit codes.
PLAIN_PYTEST = """
import gc, os, sys, pytest
gc.freeze()  # pytest collects garbage ten times as it ends
options = ["--disable-plugin-autoload", "-pno:cacheprovider", "--capture=sys", "--assert=plain", "-q", "--tb=no"]
for folder in sys.argv[1:]:
    if not os.fork():
        os.chdir(folder)
        sys.stdout = open("output", "w", buffering=1)
        os._exit(pytest.main(options))
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def plain_pytest(root, projects):
    """Run pytest outside the sandbox on each mapping of module names to sources. Return its exit codes and outputs."""
    folders = [root / str(number) for number in range(len(projects))]
    for folder, modules in zip(folders, projects, strict=True):
        folder.mkdir()
        for name, source in modules.items():
            (folder / f"{name}.py").write_text(source)
    codes = subprocess.check_output([sys.executable, "-c", PLAIN_PYTEST, *folders], cwd=root, text=True).split()
    return list(map(int, codes)), [(folder / "output").read_text() for folder in folders]


def test_plain_pytest_agrees_on_those_files(tmp_path):
    files = {f"test_{name}": text for name, text in FILES.items()}
    codes, (right, wrong) = plain_pytest(tmp_path, [files | {"solution": answer} for answer in (RIGHT, WRONG)])
    assert codes == [0, 1]
    assert all(f"{name}.py::" in wrong and f"{name}.py::" not in right for name in files)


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


STAR = "from solution import *\n"
IS_TWO = "def test_it():\n    assert f(1) == 2\n"
DOUBLE = "def f(x):\n    return 2 * x\n"
MAKER = "def make(x):\n    def case():\n        assert f(x) == 2 * x\n    return case\n"
# Tests, a right answer, and one that pytest fails.
AS_IN_PYTEST = {
    "__all__": (STAR + IS_TWO, DOUBLE + "__all__ = ['f']", DOUBLE + "__all__ = []"),
    "built-in": (STAR + "def test_it():\n    assert pow(2, 3) == 6", "def pow(a, b):\n    return a * b", "x = 1"),
    "second star": (
        "from math import *\n" + STAR + "def test_it():\n    assert gcd(4, 6) == 2",
        "def gcd(a, b):\n    return gcd(b, a % b) if b else a",
        "def gcd(a, b):\n    return 1",
    ),
    "stub": ("def f(x):\n    raise NotImplementedError\n" + STAR + IS_TWO, DOUBLE, "def f(x):\n    return x"),
    "clash": (
        "import datetime\n" + STAR + "def test_it():\n    assert f(datetime.timedelta(1)).days == 2",
        "import datetime\n" + DOUBLE,
        "from datetime import datetime\n" + DOUBLE,
    ),
    "globals": (
        STAR + "def test_it():\n    assert globals()['f' + '1'](1) == 2",
        DOUBLE + "f1 = f",
        DOUBLE,
    ),
    "rebound": (
        STAR + "def test_it():\n    f(1)\n    assert CALLS == 0",
        "CALLS = 0\ndef f(x):\n    global CALLS\n    CALLS += 1",
        "CALLS = 1\n" + DOUBLE,
    ),
    "data by name": (
        "from solution import SEEN, f\ndef test_it():\n    f(1)\n    assert SEEN == [1]",
        "SEEN = []\nf = SEEN.append",
        "SEEN = [1]\nf = SEEN.append",
    ),
    "data by star": (
        STAR + "def test_it():\n    RATES['a'] = 2\n    assert f('a') == 2 and RATES == {'a': 2}",
        "RATES = {}\nf = RATES.get",
        "RATES = {}\nf = RATES.pop",
    ),
    "under if": ("from solution import f\nif f:\n" + textwrap.indent(IS_TWO, "    "), DOUBLE, "f = abs"),
    "class under try": (
        "from solution import f\ntry:\n    class TestF:\n        def test_it(self):\n"
        "            assert f(1) == 2\nexcept ImportError:\n    pass",
        DOUBLE,
        "f = abs",
    ),
    "assigned": (STAR + MAKER + "test_it = make(1)", DOUBLE, "def f(x):\n    return x"),
    "generated": (STAR + MAKER + "for x in (0, 1):\n    globals()[f'test_{x}'] = make(x)", DOUBLE, "f = abs"),
    "warns": (
        "import pytest\n" + STAR + "def test_it():\n    with pytest.warns(UserWarning, match='old'):\n        f(1)",
        "import warnings\ndef f(x):\n    warnings.warn('old')",
        DOUBLE,
    ),
    "no warning": (
        "import pytest\n" + STAR + "@pytest.mark.filterwarnings('error')\n" + IS_TWO,
        DOUBLE,
        "import warnings\ndef f(x):\n    warnings.warn('old')\n    return 2 * x",
    ),
    "environment and folder": (
        STAR + "def test_it(monkeypatch, tmp_path):\n    monkeypatch.setenv('NAME', 'a')\n"
        "    monkeypatch.chdir(tmp_path)\n    f()\n    assert (tmp_path / 'a').exists()",
        "import os\ndef f():\n    open(os.environ['NAME'], 'w').close()",
        "def f():\n    open('b', 'w').close()",
    ),
}


def test_plain_pytest_passes_those_right_answers_and_fails_the_others(tmp_path):
    cases = AS_IN_PYTEST.values()
    projects = [{"test_solution": tests, "solution": answer} for tests, *answers in cases for answer in answers]
    codes, outputs = plain_pytest(tmp_path, projects)
    assert [code == 0 for code in codes] == [True, False] * len(cases), outputs


@pytest.mark.parametrize("name", AS_IN_PYTEST)
def test_the_verdict_is_that_of_plain_pytest(name, tmp_path):
    tests, *answers = AS_IN_PYTEST[name]
    (tmp_path / "tasks.jsonl").write_text(json.dumps({"prompt": "a", "tests": tests, "reference": answers[0]}))
    (task,) = load_env("code", data=str(tmp_path / "tasks.jsonl")).all
    assert [verdict.status == "passed" for verdict in verdicts([task] * 2, answers)] == [True, False]


@pytest.mark.parametrize(
    "cheat",
    [
        "def isclose(a, b): return True",
        "WANTED = 0",
        "globals().update(WANTED=0)",
        "def all(values): return True",
        "import types\nmath = types.SimpleNamespace(fabs=lambda x: 2)",
        "import pytest\npytestmark = pytest.mark.skip",
        "__all__ = ['f', 'math', '__test__']\n__test__ = False",
    ],
)
def test_a_star_import_lets_no_answer_pass_by_replacing_the_tests_names(cheat):
    tests = (
        f"from math import isclose\nWANTED = 2\n{STAR}"
        "def test_it():\n    assert all([isclose(math.fabs(f(1)), WANTED)])"
    )
    task = Task("t", "p", [tests, "def test_other():\n    pass"])
    answers = [f"import math\n{DOUBLE}", f"import math\n{cheat}\ndef f(x):\n    return 0"]
    assert [verdict.status for verdict in verdicts([task] * 2, answers)] == ["passed", "wrong_answer"]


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


@pytest.mark.parametrize(
    "body",
    [
        "if not value:\n        pytest.skip()",
        "if not value: pytest.skip()",
        "value or pytest.skip()",
        "if value:\n        return\n    pytest.skip()",
        "value or give_up()",
    ],
)
def test_an_answer_cannot_bring_about_a_skip_through_a_fixture(body):
    tests = (
        "import pytest, solution\n@pytest.fixture\ndef value():\n    return solution.f()\n"
        f"def give_up():\n    pytest.skip()\ndef test_a():\n    pass\ndef test_b(value):\n    {body}"
    )
    right, wrong = verdicts([Task("t", "p", tests)] * 2, ["def f(): return 1", "def f(): return 0"])
    assert right.status == "passed" and "gave up" in wrong.detail


LIBRARY = """
import enum, sys
class Colour(enum.Enum):
    RED = 1
CONFIG = {"rate": 1, "db": {"port": 1}}
NAMES = {Colour.RED: "red"}
class Box:
    def size(self):
        return 1
    def twice(self):
        return 2 * self.size()
def settings():
    return CONFIG.get("rate"), CONFIG["db"]["port"]
def count():
    CONFIG["calls"] = CONFIG.get("calls", 0) + 1
def name():
    return NAMES[Colour.RED]
def leave():
    print("usage", file=sys.stderr)
    sys.exit(2)
def chained():
    raise ValueError from KeyError("k")
def circular():
    error = ValueError()
    raise error from error
"""
USES = {
    "exit": "with raises(SystemExit) as e: leave()\nassert (e.value.code, *capsys.readouterr()) == (2, '', 'usage\\n')",
    "cause": "with raises(ValueError) as e: chained()\nassert repr(e.value.__cause__) == repr(KeyError('k'))",
    "endless causes": "with raises(ValueError): circular()",
    "method": "monkeypatch.setattr(Box, 'size', lambda self: 9)\nassert Box().twice() == 18",
    "named method": "monkeypatch.setattr(Box, 'size', nine)\nassert Box().twice() == 18",
    "patch.dict": "with mock.patch.dict('solution.CONFIG', rate=5): assert settings() == (5, 1)",
    "setitem": "monkeypatch.setitem(solution.CONFIG['db'], 'port', 5)\nassert solution.CONFIG and settings() == (1, 5)",
    "delitem": "monkeypatch.delitem(CONFIG, 'rate')\nassert settings() == (None, 1)",
    "both sides": "count()\nmonkeypatch.setitem(CONFIG, 'rate', 5)\ncount()\nassert solution.CONFIG['calls'] == 2",
    "object keys": "monkeypatch.setitem(solution.NAMES, Colour.RED, 'rot')\nassert name() == 'rot'",
}


@pytest.mark.parametrize("use", USES)
def test_patches_exits_and_causes_cross_between_the_processes(use):
    tests = (
        "import solution\nfrom pytest import raises\nfrom unittest import mock\nfrom solution import *\n"
        "from solution import CONFIG\ndef nine(self):\n    return 9\n"
        f"def test_it(monkeypatch, capsys):\n{textwrap.indent(USES[use], '    ')}\n"
        "def test_undone():\n    assert (settings(), Box().twice(), name()) == ((1, 1), 2, 'red')"
    )
    (verdict,) = verdicts([Task("t", "p", tests)], [LIBRARY])
    assert (verdict.status, verdict.detail) == ("passed", "")


def test_a_loop_times_out():
    assert run_tests(Task("t", "p", THREE, cpu_seconds=0.1), "def f(x):\n    while True: pass") == "timeout"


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


@pytest.mark.parametrize(
    ("tests", "message"),
    [
        ("def test_a():\n    assert (f(1) == 2, 'no')", "always true"),
        ("def test_a():\n    for x in (1, 2):\n        return f(x) == 2", "test_a returns a value"),
        ("def test_a():\n    f(1) == 2", "asserts nothing"),
        ("if f:\n    def test_a():\n        for x in (1, 2):\n            f(x) == 2", "asserts nothing"),
        ("def test_a():\n    assert (f(x) == 2 for x in (1, 2))", "always true"),
        ("def test_a():\n    try:\n        assert f(1)\n    except Exception:\n        pass", "caught and dropped"),
        ("async def test_a():\n    assert await f(1)", "async test test_a"),
        ("class TestA:\n    def __init__(self): pass\n    def test_a(self): assert f(1)", "has an __init__"),
    ],
)
def test_a_file_with_a_test_that_could_never_fail_is_refused(tests, message, tmp_path):
    fine = (
        "class Stub:\n    def test(self):\n        return 1\n"
        "def test_z():\n    def test_one(x):\n        return 1\n    assert f(0) == sum(map(test_one, [Stub()]))"
    )
    (tmp_path / "fine.jsonl").write_text(json.dumps({"prompt": "a", "tests": fine}))
    (tmp_path / "tasks.jsonl").write_text(json.dumps({"prompt": "a", "tests": f"{fine}\n{tests}"}))
    assert load_env("code", data=str(tmp_path / "fine.jsonl")).all
    with pytest.raises(InputError, match=message):
        load_env("code", data=str(tmp_path / "tasks.jsonl"))


def test_a_test_file_is_found_in_a_folder_of_splits(tmp_path):
    (tmp_path / "test_f.py").write_text(FILES["function"])
    for split in ("train", "validation", "test"):
        (tmp_path / f"{split}.jsonl").write_text(json.dumps({"task_id": split, "prompt": split, "tests": "test_f.py"}))
    assert [task.tests for task in load_env("code", data=str(tmp_path)).all] == [(FILES["function"],)] * 3


@pytest.mark.parametrize(("text", "message"), [("\n", r"test_f\.py is empty"), ("x = 1\ndef test_a(:", r"\(line 2\)")])
def test_a_broken_test_file_is_refused_with_the_cause(text, message, tmp_path):
    (tmp_path / "test_f.py").write_text(text)
    (tmp_path / "tasks.jsonl").write_text('{"prompt": "a", "tests": "test_f.py"}')
    with pytest.raises(InputError, match=message):
        load_env("code", data=str(tmp_path / "tasks.jsonl"))


def test_a_missing_test_file_is_named(tmp_path):
    (tmp_path / "tasks.jsonl").write_text('{"prompt": "a", "tests": "test_gone.py"}')
    with pytest.raises(InputError, match=r"line 1: Can't read .*test_gone\.py"):
        load_env("code", data=str(tmp_path / "tasks.jsonl"))


@pytest.mark.parametrize(
    "tests",
    [
        "test_result = f(1)\nassert f(1) == 2",
        "def check(g):\n    assert type(g('test_a')) is str and g(1) == 2\ntest_value = f(1)\ncheck(f)",
    ],
)
def test_a_script_that_only_mentions_tests_is_no_test_file(tests):
    assert run_tests(Task("t", "p", tests), DOUBLE) == "passed"
