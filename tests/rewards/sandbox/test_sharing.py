"""Data that crosses between a test and an answer behaves as one object, as it does in plain Python."""

import random
import textwrap

import pytest

from anchordlm import Task
from anchordlm.rewards import run_all, run_tests, verdicts

BOX = "class Box:\n    def __init__(self, xs): self.xs = {}\n    def add(self, x): self.xs.append(x)\n"
BOX += "    def size(self): return len(self.xs)\n    def items(self): return {}"
KEEPS, COPIES, LEAKS = BOX.format("xs", "list(self.xs)"), BOX.format("xs[:]", "self.xs[:]"), BOX.format("xs", "self.xs")
DEEP, SHALLOW = "from copy import deepcopy as f", "from copy import copy as f"
LAZY = "def f(x):\n    yield 1\n    {}\n    yield 2"
CASES = {  # a test, an answer that passes it in plain Python, and one that fails it
    "generator": ("x = [1]\nlist(f(x))\nassert x == [1]", LAZY.format("pass"), LAZY.format("x.pop()")),
    "closure": (
        "x = {}\ng = f(x)\ng()\nassert x == {1: 2}",
        "f = lambda x: lambda: x.update({1: 2})",
        "f = lambda x: lambda: 0",
    ),
    "kept argument": ("x = []\nBox(x).add(1)\nassert x == [1]", KEEPS, COPIES),
    "argument left alone": ("x = []\nBox(x).add(1)\nassert x == []", COPIES, KEEPS),
    "changed by the test": ("x = []\nb = Box(x)\nx.append(1)\nassert b.size() == 0", COPIES, KEEPS),
    "leaked state": ("b = Box([])\nb.items().append(1)\nassert b.size() == 0", COPIES, LEAKS),
    "attribute": ("b = Box([])\nb.xs.append(1)\nassert b.size() == 1", COPIES, "class Box:\n    xs = property(list)"),
    "deep copy, by identity": ("x = [[1]]\nassert f(x)[0] is not x[0]", DEEP, SHALLOW),
    "deep copy, by change": ("x = {'a': ([1],)}\nf(x)['a'][0].append(2)\nassert x == {'a': ([1],)}", DEEP, SHALLOW),
    "shallow copy": ("x = [{1}, 1j]\ny = f(x)\nassert y is not x and y[0] is x[0]", SHALLOW, DEEP),
    "mutable default": ("a = f()\na.append(1)\nassert f() == []", "f = lambda: []", "def f(x=[]): return x"),
    "two results": ("assert f() is not f()", "f = lambda: {}", "x = {}\nf = lambda: x"),
    "earlier result": (
        "a = f(1)\nf(2)\nassert a == [1]",
        "f = lambda n: [n]",
        "x = [0]\ndef f(n):\n    x[0] = n\n    return x",
    ),
    "rows": (
        "x = [[1], [2]]\nrow = x[0]\nf(x)\nassert x[1] is row",
        "f = list.reverse",
        "def f(x): x[:] = [[2], [1]]",
    ),
    "callback": (
        "seen = []\nf(seen.append)\nassert seen == [[0], [1]]",
        "def f(g): g([0]); g([1])",
        "def f(g):\n    g(x := [0])\n    x[0] = 1\n    g(x)",
    ),
    "cycle": ("x = []\nx.append(x)\ny = f(x)\nassert y[0] is y", DEEP, SHALLOW),
    "objects in a set": (
        "s = f()\ng()\nassert len(s) == 3",
        "S = {object(), object()}\nf = lambda: S\ng = lambda: S.add(object())",
        "f = lambda: {object(), object()}\ng = int",
    ),
    "array view": (
        "import numpy\nx = numpy.arange(6).reshape(2, 3)\ny = f(x)\ny[0] = 9\nassert x.sum() == 15 and y[1] == 4",
        "f = lambda x: x[:, 1].copy()",
        "f = lambda x: x[:, 1]",
    ),
    **{
        value: (
            f"import array, collections as c, numpy\nx = {value}\nbefore = repr(x)\nlist(f(x))\n"
            "assert repr(x) != before",
            LAZY.format(change),
            LAZY.format("pass"),
        )
        for value, change in {
            "c.Counter('aab')": "x['a'] += 1",
            "c.OrderedDict(a=1, b=2)": "x.move_to_end('a')",
            "c.defaultdict(list, a=[])": "x['a'].append(1)",
            "c.deque([1, 2], 2)": "x.append(3)",
            "bytearray(b'ab')": "x[0] = 0",
            "array.array('i', [1])": "x.append(2)",
            "numpy.zeros((2, 2)).T": "x[0, 1] = 1",
            "[[n] for n in range(999)]": "x[998][0] = 998.0",
        }.items()
    },
}


def passes_in_plain_python(answer, test):
    try:
        exec(f"{answer}\n{test}", {})
    except (AssertionError, TypeError):
        return False
    return True


@pytest.mark.parametrize("name", CASES)
def test_the_verdict_is_plain_pythons(name):
    test, *answers = CASES[name]
    assert [passes_in_plain_python(answer, test) for answer in answers] == [True, False]
    right, wrong = verdicts([Task("t", "p", test)] * 2, answers)
    assert right.status == "passed" and wrong.status in ("wrong_answer", "exception"), (right, wrong)


def test_data_that_is_imported_by_name_follows_both_sides():
    test = "from solution import LOG, f\ndef test_it():\n    LOG.append(0)\n    assert f() == 2 and LOG == [0, 1]"
    answers = [
        f"LOG = []\ndef f():\n    {change}\n    return len(LOG)" for change in ("LOG.append(1)", "LOG[:] = 0, 2")
    ]
    assert run_all([Task("t", "p", test)] * 2, answers) == ["passed", "wrong_answer"]


STEP = """
import random
def step(held, seed, given):
    rng = random.Random(seed)
    held[rng.randrange(4)] = given
    a, b = rng.choice(held), rng.choice(held)
    fresh = rng.choice([[seed], [[seed]] * 2, [(seed, [1.5])], list(range(300)), [{seed: [0]}]])
    if a is not b:
        a[:] = rng.choice([a[-3:] + [b], a[1:], fresh, a + [seed]])
    return rng.choice([a, b, fresh, [a, b], *(part for part in a if type(part) is list)])
"""
PLAY = """
import zlib
def shape(value, seen):
    if type(value) not in (list, tuple, dict):
        return value
    if id(value) in seen:
        return seen[id(value)]
    if type(value) is not tuple:
        seen[id(value)] = f"#{len(seen)}"
    return [shape(part, seen) for part in (value.values() if type(value) is dict else value)]
ours, value, digest = [[] for _ in range(4)], [], 0
for turn in range(FIRST, FIRST + 300, 2):
    value = step(ours, turn, f(turn + 1, value))
    digest = zlib.crc32(repr(shape(ours, {})).encode(), digest)
"""


@pytest.mark.parametrize("first", range(0, 4000, 1000))
def test_random_changes_on_both_sides_give_plain_pythons_data(first):
    step, play = STEP, PLAY.replace("FIRST", str(first))
    answer = f"{step}\ntheirs = [[] for _ in range(4)]\ndef f(seed, given): return step(theirs, seed, given)"
    exec(answer + play, names := {})
    (verdict,) = verdicts([Task("t", "p", f"{step}{play}assert digest == {names['digest']}")], [answer])
    assert verdict.status == "passed", verdict


def test_data_that_one_side_has_dropped_takes_no_memory():
    test = "xs = [bytearray(2**21) for _ in range(60)]\nfor x in xs: assert len(f(x, [x])[0]) == 2**21"
    task = Task("t", "p", test, memory_mb=100, cpu_seconds=20)
    assert run_all([task], ["f = lambda x, y: [bytearray(x)]"]) == ["passed"]


def test_a_set_keeps_its_order_in_both_directions():
    rng, sets = random.Random(0), []
    for size in (2, 3, 4, 5, 6, 7, 9, 12, 18, 19, 40, 300):
        for spread in (20, 1000):
            items = [rng.randrange(-spread, spread) for _ in range(size)]
            literal = f"{{{str(items)[1:-1]}}}"
            sets += [literal, f"set({items})", f"set(zip({items}, 'abcdef'))", f"removed({items})"]
            sets += [f"frozenset({literal})", f"frozenset({items})"] if size < 19 else []
    removed = "def removed(xs):\n    s = set(xs)\n    for x in xs[::2]: s.discard(x)\n    return s\n"
    answer = f"{removed}f = lambda x: list(x[0])\ndef g(source): return (s := eval(source)), list(s)"
    test = f"{removed}for source in {sets}:\n    s = eval(source)\n    assert f([s]) == list(s), source\n"
    test += "    s, order = g(source)\n    assert list(s) == order, source"
    (verdict,) = verdicts([Task("t", "p", test)], [answer])
    assert verdict.status == "passed", verdict


@pytest.mark.parametrize(
    ("test", "right", "wrong"),
    [
        ("with patch('time.sleep') as sleep:\n    f()\nassert not sleep.called", "0", "time.sleep(0)"),
        ("with patch.object(time, 'time', lambda: 5):\n    assert f() == 5\nassert f() > 5", "time.time()", "5"),
        ("with patch('builtins.sum', side_effect=AssertionError):\n    f()\nf()", "0", "sum([])"),
        ("with patch('builtins.input', return_value='7'):\n    assert f() == '7'", "input()", "0"),
        ("import io, sys\nsys.stdin = io.StringIO('7')\nassert f() == '7'", "input()", "0"),
        ("with warnings.catch_warnings(action='error'):\n    f()", "0", "warnings.warn('old')"),
        ("os.environ['A'] = '1'\nassert f() == '1'", "os.getenv('A')", "0"),
    ],
    ids=range(7),
)
def test_what_a_test_patches_reaches_the_answer(test, right, wrong):
    imports = "import os, time, warnings\n"
    tests = [f"{imports}from unittest.mock import patch\n{test}"]
    tests.append(f"from solution import f\ndef test_it():\n{textwrap.indent(tests[0], '    ')}")
    for each in tests:
        found = verdicts([Task("t", "p", each)] * 2, [f"{imports}def f(): return {body}" for body in (right, wrong)])
        assert found[0].status == "passed" and found[1].status in ("wrong_answer", "exception"), found


def test_a_result_that_crashes_the_tests_fails_and_is_no_grader_fault():
    nested = "def f():\n    value = ()\n    for _ in range(200_000):\n        value = (value,)\n    return value"
    task = Task("t", "Write f.", ("assert {f()} == {2}",), cpu_seconds=20)
    assert [run_tests(task, answer) for answer in (nested, "def f(): return 2")] == ["exception", "passed"]
