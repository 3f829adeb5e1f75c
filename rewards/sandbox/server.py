"""A fork server: a job comes in as a line of JSON, runs in a fresh child, and its status goes out as a line.

It runs as a script and imports only the standard library, which keeps it small and its forks fast.
"""

import json
import math
import os
import random
import resource
import select
import signal
import sys
import tempfile
import types
from contextlib import suppress
from typing import Any, NoReturn

MAX_FILE_BYTES = 16 * 2**20


def supervise(job: dict[str, Any]) -> str:
    """Only a report that carries this job's secret counts, so neither exiting nor printing earns a pass."""
    secret = os.urandom(16).hex()
    reader, writer = os.pipe()
    with tempfile.TemporaryDirectory(prefix="anchordlm-", ignore_cleanup_errors=True) as scratch:
        if (child := os.fork()) == 0:
            os.close(reader)
            run(job, scratch, writer, secret)
        os.close(writer)
        # The limit is on CPU time. The clock only ends a program that sleeps or blocks.
        answered = select.select([reader], [], [], 10 + 4 * job["cpu_seconds"])[0]
        report = os.read(reader, 256).decode(errors="replace") if answered else ""
        os.close(reader)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child, signal.SIGKILL)
        os.kill(child, signal.SIGKILL)
        _, ending, usage = os.wait4(child, 0)
    if report.startswith(secret):
        return report.removeprefix(secret)
    out_of_time = os.waitstatus_to_exitcode(ending) == -signal.SIGPROF
    return (
        "timeout"
        if not answered or out_of_time or usage.ru_utime + usage.ru_stime > job["cpu_seconds"]
        else "exception"
    )


def run(job: dict[str, Any], scratch: str, writer: int, secret: str) -> NoReturn:
    write, leave = os.write, os._exit  # held here, because the program may replace them
    status = "grader_fault"
    try:
        confine(job, scratch)
        status = "exception"
        status = execute(job)
    finally:
        with suppress(BaseException):
            write(writer, (secret + status).encode())
        leave(0)


def confine(job: dict[str, Any], scratch: str) -> None:
    os.setsid()
    os.chdir(scratch)
    os.environ["HOME"] = os.environ["TMPDIR"] = tempfile.tempdir = scratch
    null = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1, 2):
        os.dup2(null, stream)
    limits = {
        resource.RLIMIT_CPU: math.ceil(job["cpu_seconds"]) + 1,  # for a program that ignores the timer below
        resource.RLIMIT_FSIZE: MAX_FILE_BYTES,
        resource.RLIMIT_CORE: 0,
    }
    if sys.platform == "linux":  # macOS doesn't enforce this one
        limits[resource.RLIMIT_AS] = job["memory_mb"] * 2**20
    for limit, value in limits.items():
        _, ceiling = resource.getrlimit(limit)
        value = value if ceiling == resource.RLIM_INFINITY else min(value, ceiling)
        resource.setrlimit(limit, (value, value))
    signal.setitimer(signal.ITIMER_PROF, job["cpu_seconds"])
    random.seed(0)


def execute(job: dict[str, Any]) -> str:
    module = sys.modules["answer"] = types.ModuleType("answer")  # not __main__, so demo code under a guard stays idle
    evaluate = exec
    try:
        parts = [compile(part, "<answer>", "exec") for part in (job["program"], job["setup"], *job["tests"])]
        for part in parts:
            evaluate(part, module.__dict__)
    except AssertionError:
        return "wrong_answer"
    except MemoryError:
        return "out_of_memory"
    except BaseException:
        return "exception"
    return "passed"


if __name__ == "__main__":
    with suppress(BrokenPipeError):
        for line in sys.stdin.buffer:
            os.write(1, supervise(json.loads(line)).encode() + b"\n")
