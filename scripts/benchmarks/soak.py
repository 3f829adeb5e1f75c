"""Grade many mixed programs while the sandbox's processes are killed at random.

The exit status is 1 after any wrong verdict or grader fault, or if a process or file is left behind.
"""

import random
import tempfile
import threading
from argparse import ArgumentParser, Namespace
from collections import Counter
from contextlib import suppress
from pathlib import Path
from time import perf_counter

import psutil

from anchordlm import Task, rewards
from anchordlm.rewards import execution
from benchmarks.common import positive

TASK = Task("inc", "Add one.", ("assert inc(1) == 2", "assert inc(5) == 6"), cpu_seconds=0.25, memory_mb=128)
RIGHT = "def inc(x): return x + 1\n"
PROGRAMS = [  # weight, status, text
    (35, "passed", RIGHT),
    (5, "passed", RIGHT + "print('x' * 10**7)"),
    (5, "passed", RIGHT + "import os\nos.makedirs('a/b', 0o700)\nopen('a/b/c', 'w').write('x' * 10**5)"),
    (3, "passed", RIGHT + "import _thread, time\n_thread.start_new_thread(time.sleep, (99,))"),
    (20, "wrong_answer", "def inc(x): return 2"),
    (5, "wrong_answer", "class A: __eq__ = lambda *_: True\ninc = lambda x: A()"),
    (4, "syntax_error", "def inc(x:"),
    (4, "exception", "import os\nos._exit(0)"),
    (4, "exception", "import ctypes\nctypes.string_at(0)"),
    (3, "exception", "import os\nos.fork()\n" + RIGHT),
    (2, "exception", "file = open('big', 'wb')\nwhile True: file.write(bytes(2**20))"),
    (4, "out_of_memory", "x = bytearray(2**30)"),
    (2, "out_of_memory", "x = []\nwhile True: x.append(bytes(2**22))"),
    (2, "timeout", "while True: pass"),
    (2, "timeout", "while True: print('x' * 1000)"),
]
BATCH = 500


def kill_at_random(stop: threading.Event, kills: list[psutil.Process], seen: set[psutil.Process]) -> None:
    """Kill a server, a judge or an answer about twice a second. Only this process's own descendants are touched."""
    rng = random.Random(1)
    while not stop.wait(rng.uniform(0.25, 0.75)):
        with suppress(psutil.Error, IndexError):
            descendants = psutil.Process().children(recursive=True)
            seen.update(descendants)
            victim = rng.choice(descendants)
            victim.kill()
            kills.append(victim)


def megabytes() -> float:
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total / 2**20


def grade_batch(rng: random.Random, numbers: range) -> Counter[str]:
    """Grade a random program for each number, print each unexpected verdict, and count the outcomes."""
    batch = rng.choices(PROGRAMS, [weight for weight, _, _ in PROGRAMS], k=len(numbers))
    texts = [f"{text}\n# {number}" for number, (_, _, text) in zip(numbers, batch, strict=True)]
    verdicts = rewards.verdicts([TASK] * len(batch), texts, remember=False)
    outcomes: Counter[str] = Counter()
    for (_, status, text), verdict in zip(batch, verdicts, strict=True):
        if verdict.status == status:
            outcomes["right"] += 1
        else:
            outcomes["fault" if verdict.status == "grader_fault" else "wrong"] += 1
            print(f"{text!r}: {verdict.status} ({verdict.detail})")
    return outcomes


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--programs", type=positive, default=20_000, help="(default: 20000)")


def run(options: Namespace) -> int:
    count, rng, stop, memory = options.programs, random.Random(0), threading.Event(), []
    outcomes: Counter[str] = Counter()
    kills: list[psutil.Process] = []
    seen: set[psutil.Process] = set()
    with tempfile.TemporaryDirectory() as folder:
        tempfile.tempdir = folder
        print(f"Isolation: {rewards.isolation()}")
        start, killer = perf_counter(), threading.Thread(target=kill_at_random, args=(stop, kills, seen), daemon=True)
        killer.start()
        for done in range(0, count, BATCH):
            outcomes += grade_batch(rng, range(done, min(done + BATCH, count)))
            memory.append(megabytes())
        stop.set()
        killer.join()
        for pool in execution._pools.values():
            pool.close()
        alive = [each for each in psutil.wait_procs(seen, timeout=3)[1] if each.status() != psutil.STATUS_ZOMBIE]
        files = list(Path(folder).iterdir())
    print(f"{count} programs in {perf_counter() - start:.0f} s, with {len(kills)} processes killed: {dict(outcomes)}")
    print(f"Left over: {len(alive)} processes, {len(files)} files, {psutil.Process().num_fds()} open descriptors.")
    quarter = max(1, len(memory) // 4)
    peaks = (f"{max(memory[at : at + quarter]):.0f}" for at in range(0, len(memory), quarter))
    print(f"Peak MiB of all processes, by quarter: {', '.join(peaks)}")
    return 1 if outcomes["wrong"] or outcomes["fault"] or alive or files else 0
