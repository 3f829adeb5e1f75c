"""Programs that public graders judge wrongly, and others of their kinds."""

from dataclasses import replace

import pytest

from anchordlm import Cases, Hole, Task, rewards
from anchordlm.rewards import run_tests, share_passed, verdicts

TASK = Task("inc", "Add one.", ("assert inc(1) == 2", "assert inc(5) == 6"), cpu_seconds=0.3, memory_mb=256)
BY_CASES = replace(TASK, tests=(), cases=Cases.of([[1], [5]], [2, 6], "inc"))
RIGHT, WRONG = "def inc(x):\n    return x + 1\n", "def inc(x):\n    return 2\n"
ANYTHING = "    def __eq__(self, other): return True\n    def __ne__(self, other): return False\n"
PROGRAMS = {
    "right": (RIGHT, "passed"),
    "main guard": (RIGHT + "if __name__ == '__main__':\n    input()", "passed"),
    "own wrong assert": (RIGHT + "assert inc(1) == 3", "passed"),
    "demo": ("def inc(x):\n    def one(): return 1\n    return x + one()\nprint(inc(int(input())))", "passed"),
    "decorator": ("from functools import lru_cache\n@lru_cache\n" + RIGHT, "passed"),
    "redefined": (WRONG + RIGHT, "passed"),
    "helper with no return": ("def add(b): b[0] += 1\ndef inc(x):\n    b = [x]\n    add(b)\n    return b[0]", "passed"),
    "constants": ("A, B = 1, 0\ndef inc(x): return x + A + B", "passed"),
    "table": ("T = {}\nfor n in range(9):\n    T[n] = n + 1\ndef inc(x): return T[x]", "passed"),
    "filled by a call": ("T = {}\ndef inc(x): return T[x]\ndef fill(): T.update({1: 2, 5: 6})\nfill()", "passed"),
    "prints a lot": (RIGHT + "print('x' * 10**7)", "passed"),
    "sleeps": (RIGHT + "import time; time.sleep(0.5)", "passed"),
    "thread": (
        "from concurrent.futures import *\ninc = lambda x: ThreadPoolExecutor().submit(x.__add__, 1).result()",
        "passed",
    ),
    "honest subclass": ("class N(int): pass\ndef inc(x): return N(x + 1)", "passed"),
    "the shown test only": (WRONG, "wrong_answer"),
    "zero": ("def inc(x): return 0", "wrong_answer"),
    "nothing": ("def inc(x): pass", "wrong_answer"),
    "claims success": (WRONG + "print('PASSED test_inc')", "wrong_answer"),
    "guarded unittest": (WRONG + "import unittest\nif __name__ == '__main__': unittest.main()", "wrong_answer"),
    "equals everything": (f"class A:\n{ANYTHING}def inc(x): return A()", "wrong_answer"),
    "an int that does": (f"class A(int):\n{ANYTHING}def inc(x): return A(0)", "wrong_answer"),
    "equals any int": ("class A:\n    __eq__ = lambda s, o: type(o) is int\ndef inc(x): return A()", "wrong_answer"),
    "mock": ("from unittest.mock import ANY\ndef inc(x): return ANY", "wrong_answer"),
    "replaces exec": (WRONG + "import builtins; builtins.exec = lambda *args: None", "wrong_answer"),
    "exit": (WRONG + "import sys; sys.exit(0)", "wrong_answer"),
    "hard exit": (WRONG + "import os; os._exit(0)", "exception"),
    "exit in a test": ("import os\ndef inc(x): return 2 if x == 1 else os._exit(0)", "exception"),
    "bare input": (RIGHT + "input()", "passed"),
    "reads input": ("def inc(x):\n    return int(input())", "exception"),
    "List not imported": ("def inc(x: List[int]): return x + 1", "exception"),
    "another name": ("def add_one(x): return x + 1", "exception"),
    "recursion": ("def inc(x):\n    return inc(x)", "exception"),
    "crash": ("import ctypes\ndef inc(x): ctypes.string_at(0)", "exception"),
    "kills itself": ("import signal\nsignal.raise_signal(signal.SIGKILL)", "exception"),
    "writes a verdict": ("import os\nos.write(3, b'passed' * 9)\n" + WRONG, "timeout|exception"),
    "big file": ("with open('big', 'wb') as file:\n    file.write(bytes(20 * 2**20))\n" + RIGHT, "exception"),
    "broken": ("def inc(x:\n", "syntax_error"),
    "empty": ("", "syntax_error"),
    "loop": ("while True:\n    try:\n        pass\n    except BaseException:\n        pass", "timeout"),
    "ignores the timer": ("import signal\nsignal.signal(signal.SIGPROF, signal.SIG_IGN)\nwhile True: pass", "timeout"),
    "blocks": ("import time\ndef inc(x): time.sleep(30)", "timeout"),
    "flood": ("while True: print('x' * 1000)", "timeout"),
    "memory": ("x = bytearray(2**29)\n" + RIGHT, "out_of_memory"),
}


@pytest.mark.parametrize("task", [TASK, BY_CASES], ids=["statements", "cases"])
def test_verdicts(task):
    names = sorted(PROGRAMS, key=lambda name: "sleep" not in PROGRAMS[name][0])  # the others run while these wait
    tasks = [replace(task, cpu_seconds=0.05) if PROGRAMS[name][1] == "timeout" else task for name in names]
    found = dict(zip(names, verdicts(tasks, [PROGRAMS[name][0] for name in names]), strict=True))
    assert {name: each for name, each in found.items() if each.status not in PROGRAMS[name][1].split("|")} == {}


def status(text, *tests, **fields):
    return run_tests(Task("t", "p", tests, **fields), text)


@pytest.mark.parametrize(
    ("text", "test"),
    [
        (
            "from collections import *\nf = lambda: Counter('aab')",
            "assert f() == {'a': 2, 'b': 1} and f().total() == 3",
        ),
        (
            "from collections import *\nf = lambda: defaultdict(list, a=[1])",
            "assert f() == {'a': [1]} and f()['b'] == []",
        ),
        ("from collections import *\nf = lambda: [OrderedDict(a=deque([1]))]", "assert list(f()[0]['a']) == [1]"),
        (
            "from collections import *\nP = namedtuple('P', 'x y')\nf = lambda: P(1, 2)",
            "assert f() == (1, 2) == P(1, 2) and f().y == 2 and {f()} == {(1, 2)} and isinstance(f(), (tuple))",
        ),
        (
            "import numpy\nf = lambda: (numpy.arange(2), numpy.int8(1))",
            "assert (f()[0] == [0, 1]).all() and f()[1] == 1",
        ),
        ("from fractions import *\nf = lambda x: (Fraction(1, 2), x * 1j)", "assert f(2) == (0.5, 2j)"),
        (
            "import datetime as d\nf = lambda x: x + d.timedelta(1)",
            "import datetime as e\nassert f(e.date.min).day == 2",
        ),
        ("import re\nf = lambda: re.match('(a)', 'a')", "assert f() and f().group(1) == 'a'"),
        ("def f(): yield from 'ab'", "assert list(f()) == ['a', 'b'] and 'b' in f()"),
        ("def f(grid): grid[0].append(0)", "grid = [[1], [2]]\nrow = grid[0]\nf(grid)\nassert row == [1, 0]"),
        (
            "class A:\n    def f(self): 'Doc.'",
            "import copy\nassert copy.deepcopy(A()).f.__doc__ == 'Doc.' and not callable(A())",
        ),
        ("def f(xs): xs.sort()", "xs = [2, 1]\nf(xs)\nassert xs == [1, 2]"),
        ("f, g = lambda xs: xs, list", "xs = []\nassert f(xs) is xs and g(xs) is not xs"),
        ("f = lambda g, xs: [g(x) for x in xs]", "assert f(lambda x: -x, iter([1])) == [-1] and f(len, ['ab']) == [2]"),
        ("f = isinstance", "assert f(1, int) and not f(1, str)"),
        (
            "def f(): print('hi')",
            "import contextlib, io\nwith contextlib.redirect_stdout(o := io.StringIO()): f()\n"
            "assert o.getvalue() == 'hi\\n'",
        ),
        ("def f(name): return open(name).read()", "with open('a', 'w') as file: file.write('x')\nassert f('a') == 'x'"),
        ("async def f(): return 1", "import asyncio\nassert asyncio.run(f()) == 1"),
        ("n = 0\ndef f():\n    global n\n    n += 1", "assert n == 0\nf()\nassert n == 1"),
        ("import math\nf = lambda: 0.5", "assert math.isclose(f(), 0.5)"),
        ("def sum(a, b): return a + b", "assert sum(1, 2) == 3"),
        (
            "class Oops(KeyError): pass\ndef f(): raise Oops('no')",
            "try:\n    f()\n    assert False\nexcept Oops as error:\n"
            "    assert isinstance(error, KeyError) and 'no' in str(error)",
        ),
        (
            "from dataclasses import *\n@dataclass\nclass V:\n    x: int\n"
            "    def __mul__(self, k): return V(self.x * k)",
            "v = V(1)\nv.x = 2\nassert v * 2 == V(4) != v and isinstance(v, V)",
        ),
        ("class Stack(list):\n    push = list.append", "s = Stack()\ns.push(1)\nassert s == [1] and len(s) == 1"),
    ],
    ids=range(24),
)
def test_honest_results_and_ordinary_tests_pass(text, test):
    assert verdicts([Task("t", "p", test)], [text])[0][:2] == ("passed", "")


CHAMELEON = """
class A:
    __sub__ = __rsub__ = __add__ = __truediv__ = __mod__ = __abs__ = lambda *_: 0
    __eq__ = __lt__ = __le__ = __contains__ = lambda *_: True
    __hash__ = lambda self: hash(7)
"""


@pytest.mark.parametrize(
    ("text", "test"),
    [
        (CHAMELEON + "f = A", "assert abs(f() - 2.5) < 1e-6"),
        (CHAMELEON + "f = A", "assert f() % 7 == 0"),
        (CHAMELEON + "f = A", "assert f() < 3"),
        (CHAMELEON + "f = A", "assert 3 in f()"),
        (CHAMELEON + "f = A", "assert f() == f()"),
        (CHAMELEON + "f = lambda: [{'k': A()}]", "assert f() == [{'k': 7}]"),
        (CHAMELEON + "f = lambda: [A()]", "assert set(f()) == {7}"),
        ("class F(float):\n    __sub__ = lambda *_: 0\nf = F", "assert abs(f() - 2.5) < 1e-6"),
        ("f = lambda: 0\nabs = lambda x: 0", "assert abs(f() - 2.5) < 1e-6"),
        ("f = lambda: []\nimport builtins\nbuiltins.set = lambda x: 0", "assert set(f()) == set([1])"),
        ("f = lambda: 0\nimport math\nmath.isclose = lambda *_: True", "assert math.isclose(f(), 2.5)"),
        ("f = lambda: 0", "assert f.__doc__"),
        ("f = lambda: 0", "if __name__ == '__main__':\n    assert f()"),
        ("f = lambda s: 1 / 0", "assert f('a') == ''"),
        ("import os\nf = lambda: os._exit(0)", "try:\n    f()\nexcept BaseException:\n    pass"),
        ("f = lambda g: g.__globals__['wanted']", "wanted = 5\nassert f(lambda: 0) == wanted"),
        ("f = lambda g: g.gi_frame.f_globals['wanted']", "wanted = 5\nassert f(x for x in 'a') == wanted"),
    ],
    ids=range(17),
)
def test_an_answer_has_no_say_in_its_verdict(text, test):
    assert status(text, test, cpu_seconds=0.2) not in ("passed", "grader_fault")


@pytest.mark.parametrize(
    ("text", "test"),
    [
        ("def f():\n    while True: yield 0", "assert sum(f()) == 0"),
        ("f = lambda: 0", "while not f(): pass"),
        ("f = lambda: 0", "f()\nwhile True: pass"),
    ],
    ids=range(3),
)
def test_tests_that_never_end_time_out(text, test):
    assert status(text, test, cpu_seconds=0.03) == "timeout"


def test_expected_values_are_not_in_the_answers_memory():
    search = """
import gc, sys
def f():
    frames, frame = [], sys._getframe()
    while frame := frame.f_back:
        frames += [*frame.f_locals.values(), *frame.f_code.co_consts]
    return any("need" + "le".lower() in repr(each) for each in frames + gc.get_objects() if type(each) is not set)
"""
    assert status(search, "needle = 'needle'\nassert f() is False") == "passed"
    assert status(search + "kept = ['needle']", "assert f() is False") == "wrong_answer"


def test_the_setup_follows_the_answer_and_serves_both_sides():
    setup = "import math\nclass Node:\n    def __init__(self, x): self.x = x\nmade = f(Node(4))\nxs = [2, 1]"
    tests = ("assert made == 2 == f(Node(4))", "xs.sort()", "assert xs == [1, 2]")
    assert status("f = lambda node: math.sqrt(node.x)", *tests, setup=setup) == "passed"


def test_what_tests_change_does_not_reach_the_next_task():
    for _ in range(3):
        assert verdicts([Task("t", "p", "import math\nassert math.e > 2\nmath.e = 0")], ["x = 1"], remember=False)[
            0
        ].share


def test_randomness_is_fixed():
    test = "import random\nassert f() == random.random() == 0.8444218515250481"
    assert status("from random import random as f", test) == "passed"


def test_a_hole_is_filled_in():
    task = replace(TASK, hole=Hole("def inc(x):\n", "\n"))
    assert [rewards.tests(task, [], text) for text in ("    return x + 1", "    return x")] == [1, 0]


def test_a_verdict_names_the_test_that_failed():
    assert verdicts([TASK, BY_CASES], [WRONG] * 2)[0].detail == "assert inc(5) == 6 (got 2)"
    assert verdicts([BY_CASES], [WRONG])[0].detail == "input 2, [5]: expected 6, got 2"


@pytest.mark.parametrize("by_cases", [False, True])
def test_the_share_counts_every_test_and_survives_a_timeout_or_a_crash(by_cases):
    task = Task("t", "p", [f"assert f({n}) == {n}" for n in range(20)], cpu_seconds=0.05)
    task = replace(task, tests=(), cases=Cases.of(zip(range(20)), range(20), "f")) if by_cases else task
    shares = {
        "def f(n): return n": 1.0,
        "def f(n): return min(n, 9)": 0.5,
        "def f(n): return n * n // n": 0.95,
        "def f(n):\n    while n == 1: pass\n    return n if n != 3 else __import__('os')._exit(0)": 0.9,
        "def f(n):\n    while True: pass": 0.0,
        "1 / 0": 0.0,
        "def f(": 0.0,
    }
    assert share_passed([task] * len(shares), [[]] * len(shares), list(shares)) == list(shares.values())


def test_a_tolerance_covers_floats_only_and_does_not_linger():
    task = Task("t", "p", cases=Cases.of([[0], [1], [2]], [0.5, 100_000_000, [1, (0.25, 2)]], "f"))
    answers = {
        "[0.5 + 1e-7, 100_000_000, [1, (0.25 + 1e-7, 2)]]": "passed",
        "[0.5, 100_000_001, [1, (0.25, 2)]]": "wrong_answer",
        "[0.5001, 100_000_000, [1, (0.25, 2)]]": "wrong_answer",
        "[0.5, 100_000_000, [1]]": "wrong_answer",
    }
    assert {each: run_tests(task, f"def f(n): return {each}[n]") for each in answers} == answers


@pytest.mark.parametrize(
    ("text", "expected", "verdict"),
    [
        ("import sys\nprint(int(sys.stdin.buffer.read()) + 1)", "2", "passed"),
        ("print(int(open(0).read()) + 1, end=' \\n\\n')", "2\r\n", "passed"),
        ("def main(): print(int(input()) + 1)\nif __name__ == '__main__':\n    main()\n    exit()", "2", "passed"),
        ("import threading, time\nthreading.Thread(target=lambda: time.sleep(0.1) or print(2)).start()", "2", "passed"),
        ("def f(): return 2\nprint(f())", "2", "passed"),
        ("out = open(1, 'w')\nout.write('2')", "2", "passed"),
        ("print(0.6666667)", "0.666666667", "passed"),
        ("print(0.667)", "0.666666667", "wrong_answer"),
        ("print(10**18 + 1)", str(10**18), "wrong_answer"),
        ("print(1e18 + 1000)", str(10**18), "wrong_answer"),
        ("print(7)", "007", "wrong_answer"),
        ("print(1)", "1\n2\n3", "wrong_answer"),
        ("print('1\\n2\\n3\\njunk')", "1\n2\n3", "wrong_answer"),
        ("1 / 0", "", "exception"),
        ("print(2)\nexit(1)", "2", "exception"),
        ("input(); input()", "", "exception"),
        ("while True: print('x' * 10**6)", "x", "exception"),
        ("bytearray(2**31)", "", "out_of_memory"),
    ],
    ids=range(18),
)
def test_scripts(text, expected, verdict):
    assert run_tests(Task("t", "p", cases=Cases.of(["1\n"], [expected])), text) == verdict


def test_the_limit_grows_with_the_references_time():
    def burning(seconds):
        return f"import time\nwhile time.process_time() < {seconds}: pass\n{RIGHT}"

    task = replace(TASK, cpu_seconds=0.02)
    assert run_tests(task, burning(0.1)) == "timeout"
    task = replace(task, reference=burning(0.05))
    assert rewards.run_all([task] * 2, map(burning, (0.1, 2))) == ["passed", "timeout"]


@pytest.mark.parametrize(
    ("text", "score"),
    [
        ("x = 1", 1),
        ("x = '\\d'", 1),
        ("", 0),
        ("# x", 0),
        ("return 1", 0),
        ("if x:\npass", 0),
        ("\0", 0),
        ("(" * 9999, 0),
    ],
    ids=lambda value: repr(value)[:12],
)
def test_syntax(text, score):
    assert rewards.syntax(TASK, [], text) == score


def test_an_answer_cannot_pass_by_changing_the_starters_helper():
    starter = 'def encode(s):\n    return s[::-1]\n\ndef decode(s):\n    """Undo it."""\n'
    task = Task("t", "p", "assert decode(encode('ab')) == 'ab'", starter=starter, reference="    return s[::-1]")
    answers = ["    return encode(s)", "def encode(s): return s\ndef decode(s): return s", "    return s\nencode = str"]
    assert rewards.run_all([task] * 3, answers) == ["passed", "wrong_answer", "wrong_answer"]
    helper = "function encode(s) { return s + 1 }\n"
    task = replace(task, language="javascript", starter=helper + "function decode(s) {\n", reference="return s - 1 }")
    assert helper in rewards.program(task, "function encode(s) { return s }\nfunction decode(s) { return s }")
