"""Honest programs and tests get the verdict that plain Python gives them."""

import json
import subprocess
import sys

import pytest

from anchordlm import InputError, Task, load_env
from anchordlm.rewards import run_tests, verdicts

TOTAL = "def total(xs): return sum(xs)"
PAIRS = [
    ("def f(): eval('(')", "try: f()\nexcept SyntaxError as error: assert 'never closed' in error.msg"),
    ("def f():\n    return 3\n    yield", "try: next(f())\nexcept StopIteration as stop: assert stop.value == 3"),
    ("def min(a, b): return -1", "assert list(map(min, [4], [9])) == [4]"),
    (
        "import random\nf = random.random",
        "import random\nfor _ in 'ab':\n    random.seed(7)\n    assert f() == random.Random(7).random()",
    ),
    (
        "def f(x): x.reverse()",
        "x = list(range(99))\nfor _ in range(4):\n    x.sort()\n    f(x)\n    assert x[0] == 98",
    ),
    (
        "from concurrent.futures import ThreadPoolExecutor as T\ndef f(g, xs): return list(T(4).map(g, xs))",
        "assert f(lambda x: 2 * x, range(200)) == list(range(0, 400, 2))",
    ),
    (
        "def f(x): return 2 * x",
        "from concurrent.futures import ThreadPoolExecutor as T\nassert list(T(4).map(f, range(99)))[49] == 98",
    ),
    ("S = [1]\ndef fill(s):\n    assert s\n    s.append(2)\nfill(S)\ndef f(): return S", "assert f() == [1, 2]"),
    ("def f(xs): return sum(xs)\nfrom math import prod as f", "assert f([1, 2]) == 3"),
    ("import os, shutil\ndef f(): os.mkdir('s'); shutil.copytree('s', '.', dirs_exist_ok=True)", "assert not f()"),
    ("max = min", "assert max(1, 2) == 2"),
    ("def f(): return [1]\nlist = [0]", "assert list(f()) == [1]"),
    ("def f(): return 2\ndef abs(x): return max(x, -x)", "assert abs(f() - 2) < 1"),
    ("class queue:\n    Queue = 0\nf = queue", "assert queue.Queue and f"),
    ("from datetime import datetime", "assert datetime.min.year == 1"),
    (
        "import os\ndef f(p): os.chmod(p, 0o600)",
        "import os\nopen('a', 'w')\nf('a')\nassert os.stat('a').st_mode % 512 == 0o600",
    ),
    ("import os\nf = os.path.getmtime", "import os\nopen('a', 'w')\nos.utime('a', (5, 7))\nassert f('a') == 7"),
    (
        "import shutil\nf = shutil.copytree",
        "import os\nos.makedirs('a/b')\nf('a', 'c')\nassert os.listdir('c') == ['b']",
    ),
    (
        "import os, pathlib, shutil\ndef f():\n    pathlib.Path('a').touch(); pathlib.Path('a').touch()\n"
        "    os.symlink('a', 'b'); os.link('a', 'c'); os.truncate('a', 3)\n"
        "    shutil.unpack_archive(shutil.make_archive('z', 'tar', '.', 'a'), 'd'); return os.path.getsize('d/a')",
        "assert f() == 3",
    ),
    (
        "import fcntl, shelve, sqlite3\ndef f():\n    fcntl.flock(open('a', 'w'), fcntl.LOCK_EX)\n"
        "    with shelve.open('s') as s: s['k'] = 1\n"
        "    c = sqlite3.connect('b'); c.execute('pragma journal_mode=wal')\n"
        "    c.execute('create table t(x)'); return shelve.open('s')['k']",
        "assert f() == 1",
    ),
    (
        "import multiprocessing as m\ndef f():\n    q, lock, event = m.Queue(), m.RLock(), m.Event()\n"
        "    with lock, lock: q.put(1); event.set()\n    return q.get(), event.wait(), m.Lock().acquire(False)",
        "assert f() == (1, True, True)",
    ),
    (
        "import os, signal\ndef f():\n    got = []\n    signal.signal(10, lambda *_: got.append(1))\n"
        "    os.kill(os.getpid(), 10)\n    return got",
        "assert f() == [1]",
    ),
    ("def f(x): return {'k': (x,)}", "x = 0\nfor _ in range(700): x = {'k': (x,)}\nassert f(x)['k'][0]['k']"),
    ("def f():\n    x = [1j]\n    return [x, x]", "a, b = f()\nassert a is b"),
    ("def f(xs):\n    xs.pop()\n    raise KeyError", "xs = [1]\ntry: f(xs)\nexcept KeyError: assert xs == []"),
    ("def f(a, i): a[i] = float(a[i])", "a = list(range(99))\nfor i in range(9): f(a, i)\nassert str(a[8]) == '8.0'"),
    (
        "def f(a): return a[5][5]",
        "a = [[0] * 9 for _ in range(99)]\nfor i in range(9):\n    a[5][5] = i\n    assert f(a) == i",
    ),
    (
        "def f(d, k): return d.pop(k, 0)",
        "d = dict.fromkeys(range(99), 1)\nassert [f(d, k) for k in (-1, -1, 3, 3, 4)] == [0, 0, 1, 0, 1]",
    ),
    ("T = list(range(10**5))\ndef f(): T[0] = 7", "assert all(T[i] == i for i in range(3000))\nf()\nassert T[0] == 7"),
    (
        "def f(s, d, i): return s[i], d[i]",
        "s, d = 'a' * 10**6, dict.fromkeys(range(999))\nfor i in range(999): f(s, d=d, i=i)",
    ),
]


@pytest.mark.parametrize(("text", "test"), PAIRS, ids=range(len(PAIRS)))
def test_the_verdict_is_plain_pythons(text, test, tmp_path):
    plain = subprocess.run([sys.executable, "-ISc", f"{text}\n{test}"], cwd=tmp_path, capture_output=True, timeout=60)
    (verdict,) = verdicts([Task("t", "p", test)], [text])
    assert (verdict.status == "passed") == (plain.returncode == 0), (verdict, plain.stderr)


def test_only_a_built_in_that_the_task_asks_for_counts_for_the_answer():
    task = Task("t", "Write a function sum(a, b).", "assert abs(sum(1, 2) - 3) < 1e-9")
    assert run_tests(task, "def sum(a, b): return a + b") == "passed"
    assert run_tests(task, "def sum(a, b): return 0\ndef abs(x): return 0") == "wrong_answer"
    task = Task("t", "Add up a list.", "assert abs(sum([1, 2]) - 3) < 1e-9")
    assert run_tests(task, "def sum(xs): return 99\ndef abs(x): return 0") == "wrong_answer"
    task = Task("t", "两个函数", ("assert half(1) == 0.5", "assert round(2.5) == 3"))
    assert run_tests(task, "def half(x): return x / 2\ndef round(x): return int(x + 0.5)") == "passed"
    task = Task("t", "Write f.", "assert math.isclose(f(), 3)")
    assert run_tests(task, "def f(): return 0\nclass math:\n    isclose = max") == "wrong_answer"


def own_task(tmp_path, *tests):
    (tmp_path / "t.jsonl").write_text(json.dumps({"prompt": "p", "tests": tests}))
    return load_env("code", data=str(tmp_path / "t.jsonl")).all[0]


@pytest.mark.parametrize(
    "tests",
    [
        ["class TestTotal:\n    def test_two(self):\n        assert total([1, 2]) == 3\nTestTotal()"],
        [
            "class T:\n    def setup_method(self): self.n = 3\n    async def test(s): assert total([3]) == s.n",
            "t = T()",
        ],
        [
            "import unittest\nclass T(unittest.TestCase):\n    def setUp(self): self.xs = [1, 2]\n"
            "    @unittest.skip('later')\n    def test_a(self): self.fail()\n"
            "    def test_b(self):\n        with self.subTest(): self.assertEqual(total(self.xs), 3)\nT()"
        ],
        ["class T:\n    def test_a(self): assert not total([])\n    def test_b(self): assert total([1])\nT().test_a()"],
        ["def check(xs): assert total(xs)\nclass TestT:\n    def test_a(self): check([1])\nTestT()"],
        ["class Base:\n    def test_a(self): assert total(self.xs)\nclass TestOne(Base):\n    xs = [1]\nTestOne()"],
        ["class TestT:\n    class TestIn:\n        def test_a(self): assert total([1])\nTestT()"],
        [
            "class TestA:\n    def test_a(self): assert not total([])\nTestA().test_a()",
            "class TestB:\n    def test_a(self): assert total([1])\nTestB()",
        ],
    ],
    ids=range(8),
)
def test_a_test_classes_methods_run(tmp_path, tests):
    right, wrong = verdicts([own_task(tmp_path, *tests)] * 2, [TOTAL, "def total(xs): return 0"])
    assert (right.status, wrong.status) == ("passed", "wrong_answer")
    assert "total(" in wrong.detail and "class" not in wrong.detail


def test_tests_that_would_never_run_are_refused(tmp_path):
    with pytest.raises(InputError, match="Name it test_check"):
        own_task(tmp_path, "class T:\n    def check(self): assert total([1])\nT()")
    with pytest.raises(InputError, match="T needs arguments"):
        own_task(tmp_path, "class T:\n    def __init__(s, f): ...\n    def test(s): assert total([1])\nT(total)")
    with pytest.raises(InputError, match="needs pytest"):
        own_task(tmp_path, "class T:\n    @pytest.mark.skip\n    def test(s): assert total([1])\nT()")
    with pytest.raises(InputError, match="Add parentheses"):
        own_task(tmp_path, "def test(): assert total([1])", "test")
    with pytest.raises(InputError, match="never awaited"):
        own_task(tmp_path, "async def test(): assert total([1])\ntest()")


@pytest.mark.parametrize(
    ("test", "detail"),
    [
        ("xs = [1]\nassert total(xs) == 1\nassert total([1, 2]) == 4\nassert xs", "assert total([1, 2]) == 4 (got 3)"),
        ("a = total([1])\nb = total([2])\nassert a == 5", "assert a == 5 (a = 1)"),
        (
            "def check(f):\n    for n in (0, 2):\n        assert f([n]) == 0\ncheck(total)",
            "assert f([n]) == 0 (got 2, n = 2)",
        ),
        ("x = 1\ntotal(x)\nassert x", "total(x): TypeError: 'int' object is not iterable"),
    ],
    ids=range(4),
)
def test_the_detail_names_the_assert_and_the_value(test, detail):
    assert verdicts([Task("t", "p", test)], [TOTAL])[0].detail == detail


def test_stop_strings_cut_a_reply_that_runs_on(tmp_path):
    (tmp_path / "t.jsonl").write_text(json.dumps({"prompt": "p", "answer": 14}))
    reply = "7 * 2 = 14\n#### 14\n\nQuestion: And 3 * 9?\n#### 27"
    plain, cut = (
        load_env("math", data=str(tmp_path / "t.jsonl"), **more).all[0] for more in ({}, {"stop": "Question:"})
    )
    assert (run_tests(plain, reply), run_tests(cut, reply)) == ("wrong_answer", "passed")
    with pytest.raises(InputError, match="isn't empty"):
        load_env("math", data=str(tmp_path / "t.jsonl"), stop=[""])


@pytest.mark.parametrize("signal", ["unittest.SkipTest('no')", "unittest.case._ShouldStop()"])
def test_an_answer_cannot_call_off_its_own_test(signal):
    tests = "import unittest\nclass TestF(unittest.TestCase):\n    def test_f(self):\n        self.assertEqual(f(1), 2)"
    answers = [f"import unittest\ndef f(x):\n    raise {signal}", "def f(x):\n    return x + 1"]
    assert [run_tests(Task("t", "p", tests), answer) for answer in answers] == ["exception", "passed"]
