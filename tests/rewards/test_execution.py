import os
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from anchordlm.rewards import run_tests
from anchordlm.rewards.execution import run_all
from anchordlm.rewards.sandbox import pool

from anchordlm import Hole, Task, rewards

TASK = Task("inc", "Add one.", ("assert inc(1) == 2", "assert inc(5) == 6"), cpu_seconds=0.3, memory_mb=256)
RIGHT, WRONG = "def inc(x):\n    return x + 1\n", "def inc(x):\n    return 2\n"
CASES = [
    (RIGHT, "passed"),
    (f"Here you are:\n```python\n{RIGHT}```\nAnd the output:\n```text\n2 )\n```", "passed"),
    (f"Sure.\n```\n{RIGHT}", "passed"),
    (RIGHT + 'NOTE = """\n```\nx\n```\n"""', "passed"),
    (RIGHT + "if __name__ == '__main__':\n    input()", "passed"),
    (RIGHT + "print('x' * 10**6)", "passed"),
    (RIGHT + "import time; time.sleep(0.5)", "passed"),
    (WRONG, "wrong_answer"),
    (WRONG + "print('passed')", "wrong_answer"),
    (WRONG + "import builtins; builtins.exec = lambda *args: None", "wrong_answer"),
    (WRONG + "import sys; sys.exit(0)", "exception"),
    (WRONG + "import os; os._exit(0)", "exception"),
    ("def inc(x):\n    return int(input())", "exception"),
    ("def inc(x):\n    return inc(x)", "exception"),
    ("with open('big', 'wb') as file:\n    file.write(bytes(20 * 2**20))\n" + RIGHT, "exception"),
    ("def inc(x:\n", "syntax_error"),
    ("", "syntax_error"),
    ("while True:\n    try:\n        pass\n    except BaseException:\n        pass", "timeout"),
    ("import signal\nsignal.signal(signal.SIGPROF, signal.SIG_IGN)\nwhile True:\n    pass", "timeout"),
    ("x = bytearray(2**29)\n" + RIGHT, "out_of_memory"),
]


def test_verdicts():
    assert list(zip(CASES, run_all([TASK] * len(CASES), [text for text, _ in CASES]), strict=True)) == [
        (case, case[1]) for case in CASES
    ]


def test_setup_runs_after_the_answer_and_a_hole_is_filled_in():
    task = Task("t", "p", ("assert made == 3",), setup="made = inc(2)", hole=Hole("def inc(x):\n", "\n"))
    assert [rewards.tests(task, [], text) for text in ("    return x + 1", "    return x")] == [1, 0]


def test_a_program_gets_a_fresh_process_a_clean_environment_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("A_TOKEN", "secret")
    pool.POOL.close()
    note = tmp_path / "note"
    text = f"""
import builtins, os, time
assert os.getpid() != {os.getpid()} and "A_TOKEN" not in os.environ and not hasattr(builtins, "seen")
builtins.seen = True
if (child := os.fork()) == 0:
    time.sleep(20)
    os._exit(0)
with open({str(note)!r}, "w") as file:
    file.write(f"{{child}} {{os.getcwd()}}")
"""
    assert [run_tests(TASK, text + RIGHT + "#" * turn) for turn in (1, 2)] == ["passed"] * 2
    child, scratch = note.read_text().split(" ", 1)
    assert not Path(scratch).exists()
    left = [each for each in psutil.process_iter() if each.pid == int(child)]
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(left, timeout=2)[1])


def test_a_dead_server_is_replaced():
    assert run_tests(TASK, RIGHT + "# before") == "passed"
    servers = [each for each in psutil.Process().children() if each.cmdline()[-1:] == [str(pool._SERVER)]]
    assert servers
    for server in servers:
        server.kill()
    assert run_tests(TASK, RIGHT + "# after") == "passed"


def test_a_grader_fault_has_no_score_and_is_not_remembered(monkeypatch, tmp_path):
    task = replace(TASK, cpu_seconds=0.31)
    with monkeypatch.context() as patch:
        pool.POOL.close()
        patch.setattr(pool, "_SERVER", tmp_path / "absent.py")
        assert rewards.tests(task, [], RIGHT) is None
        assert rewards.success(task, [], RIGHT) is None
    assert rewards.tests(task, [], RIGHT) == 1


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
