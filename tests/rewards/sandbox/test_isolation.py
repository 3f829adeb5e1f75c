"""What a program can't do, and what happens when workers die. Every target is a file or a socket made here."""

import functools
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

import psutil
import pytest

from anchordlm import InputError, Task, rewards
from anchordlm.rewards import execution, verdicts
from anchordlm.rewards.grader import Grader
from anchordlm.rewards.reward import RewardSettings
from anchordlm.rewards.sandbox import isolation
from anchordlm.rewards.sandbox.protocol import Job, Statements

TASK = Task("t", "p", "assert done", cpu_seconds=2)


failure_of = functools.cache(isolation._failure_of)


@pytest.fixture(params=isolation.FULL_LEVELS)
def level(request, monkeypatch):
    if fault := failure_of(request.param):
        pytest.skip(fault)
    monkeypatch.setenv(isolation.SETTING, request.param)
    return request.param


def run(text, task=TASK):
    return verdicts([task], [text + "\ndone = True"], remember=False)[0]


def servers(parent=None):
    children = psutil.Process(parent).children()
    return [each for each in children if "# anchordlm sandbox" in " ".join(each.cmdline())]


def close_pools():
    for pool in execution._pools.values():
        pool.close()


def survivors(processes):
    """Wait for the processes to end, and return those that don't. An orphan may stay a zombie for long."""

    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    for _ in range(1000):
        if not (processes := list(filter(is_alive, processes))):
            break
        time.sleep(0.005)
    return processes


def test_an_answer_cant_choose_its_cores_and_idle_servers_have_them_all(level):
    assert run("import os\nos.sched_setaffinity(0, os.sched_getaffinity(0))").status == "exception"
    assert run("pass").status == "passed"
    assert {frozenset(server.cpu_affinity()) for server in servers()} == {frozenset(os.sched_getaffinity(0))}


def test_a_users_files_are_out_of_reach(level, tmp_path):
    path = tmp_path / "tasks.jsonl"
    path.write_text("secret")
    before = path.stat()
    for action in [
        "open(path).read()",
        "open(path, 'a')",
        "os.listdir(os.path.dirname(path))",
        "open(path + '.new', 'w')",
        "os.remove(path)",
        "os.rename(path, 'mine')",
        "os.link(path, 'mine')",
        "os.symlink(path, 'mine'); open('mine')",
        "os.chmod(path, 0o777)",
        "os.utime(path, (0, 0))",
        "os.truncate(path, 0)",
        "os.open(path, os.O_RDONLY | os.O_TRUNC)",
    ]:
        assert "Error: [Errno" in run(f"import os\npath = {str(path)!r}\n{action}").detail, action
    assert (path.stat(), os.listdir(tmp_path)) == (before, [path.name])  # noqa: PTH208
    assert run("", Task("t", "p", f"open({str(path)!r})")).status == "exception", "the tests are confined too"


def test_there_is_no_network(level, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(socket.AF_UNIX) as unix:
        unix.bind(str(tmp_path / "s"))
        unix.listen()
        for action in [
            f"socket.create_connection({tcp.getsockname()})",
            f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', {tcp.getsockname()})",
            f"socket.socket(socket.AF_UNIX).connect({unix.getsockname()!r})",
            "socket.socketpair(type=socket.SOCK_DGRAM)",
        ]:
            assert "Error: [Errno" in run(f"import socket\n{action}").detail, action
        for server in (tcp, unix):
            server.setblocking(False)
            with pytest.raises(BlockingIOError):
                server.accept()


def test_it_cannot_start_or_touch_other_processes_or_lift_its_limits(level):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as other:
        for action in [
            "os.fork() or os._exit(0)",
            "import subprocess; subprocess.run(['true'])",
            "import sys; os.execv(sys.executable, ['python', '-V'])",
            "os.setsid()",
            f"os.kill({other.pid}, 9)",
            f"open('/proc/{other.pid}/environ')",
            "os.kill(os.getppid(), 0)",
            "open(f'/proc/{os.getppid()}/mem', 'rb')",
            "import resource; resource.setrlimit(resource.RLIMIT_AS, (-1, -1))",
        ]:
            assert "Error: " in run(f"import os\n{action}").detail, action
        assert other.poll() is None
        other.communicate(b"\n")


def test_threads_and_scratch_space_are_limited(level):
    threads = "import threading, time\nthreading.stack_size(2**16)\n"
    threads += "for _ in range(100): threading.Thread(target=time.sleep, args=[2]).start()\ntime.sleep(2)"
    assert "64 threads" in run(threads).detail
    assert "scratch" in run("for n in range(6): open(str(n), 'wb').write(bytes(15 * 2**20))").detail
    assert "scratch" in run("import os\nfor _ in range(1100): os.mkdir('deep'); os.chdir('deep')").detail
    assert run("import os\nassert not os.listdir()").status == "passed"


def test_each_program_gets_its_own_limits_and_may_signal_only_itself(level):
    text = "import os, resource\nos.kill(os.getpid(), 0)\nlimits = resource.getrlimit(resource.RLIMIT_AS)"
    for megabytes in (256, 512, 256):
        task = Task("t", "p", f"assert limits == ({megabytes} * 2**20,) * 2", memory_mb=megabytes)
        assert run(text, task).status == "passed"
        assert "PermissionError" in run("import os\nos.kill(os.getppid(), 0)", task).detail


def test_each_program_starts_clean(level, monkeypatch):
    monkeypatch.setenv("A_TOKEN", "secret")
    close_pools()
    text = """
import builtins, os, sys, tempfile
assert "A_TOKEN" not in os.environ and "torch" not in sys.modules and not hasattr(builtins, "seen") and not os.listdir()
assert "LD_BIND_NOW" not in os.environ
assert {name for name in globals() if name[0] != "_"} == {"builtins", "os", "sys", "tempfile"}
builtins.seen = tempfile.mkstemp(dir=tempfile.mkdtemp())
"""
    assert [run(text).status for _ in range(3)] == ["passed"] * 3


def test_load_and_queueing_change_no_verdict(monkeypatch):
    monkeypatch.setattr("anchordlm.rewards.sandbox.pool.POOL_SIZE", 8)
    monkeypatch.setattr(execution, "_pools", {})
    task, work = Task("t", "p", "assert done", cpu_seconds=0.2), "import time\nwhile time.process_time() < 0.1: pass"
    with ThreadPoolExecutor(100) as threads:
        found = list(threads.map(lambda text: run(text, task).status, [work] * 8 + [""] * 200))
    close_pools()
    assert set(found) == {"passed"}


@pytest.mark.parametrize("victim", ["server", "judge", "answer"])
def test_a_job_is_run_again_however_often_it_is_killed_and_leaves_nothing_behind(victim, monkeypatch, tmp_path):
    close_pools()
    rewards.isolation()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    waits = "import signal\nsignal.signal(signal.SIGURG, lambda *_: None)\nsignal.pause()"
    killed = {}  # by the answer's process: the server, the judge and the answer
    with ThreadPoolExecutor(1) as thread:
        job = thread.submit(run, waits, Task("t", "p", "assert done", cpu_seconds=20))
        while not wait([job], timeout=0.005).done:
            with suppress(psutil.Error):
                for server in servers():
                    children = sorted(server.children(), key=lambda each: each.pid)
                    if len(children) != 2 or children[1] in killed:
                        continue
                    family = dict(zip(["server", "judge", "answer"], [server, *children], strict=True))
                    if len(killed) < 5:
                        family[victim].kill()
                        killed[family["answer"]] = family.values()
                    else:
                        family["answer"].send_signal(signal.SIGURG)  # it is ignored until the answer waits for it
    close_pools()
    assert (job.result().status, len(killed)) == ("passed", 5)
    assert not survivors([process for family in killed.values() for process in family])
    assert not list(tmp_path.iterdir())


def test_nothing_outlives_a_killed_trainer(tmp_path):
    code = "import anchordlm.rewards as r, anchordlm as a; r.isolation(); print(flush=True)\n"
    code += "r.run_tests(a.Task('t', 'p', 'assert 1', cpu_seconds=30), 'while True: pass')"
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, env=environment) as trainer:
        trainer.stdout.readline()
        for _ in range(2000):
            if len(family := psutil.Process(trainer.pid).children(recursive=True)) >= 3:
                break
            time.sleep(0.005)
        trainer.send_signal(signal.SIGKILL)
    assert len(family) >= 3
    assert not survivors(family)
    assert not list(tmp_path.iterdir())


def test_a_grader_fault_is_never_scored_nor_remembered(monkeypatch):
    rewards.isolation()
    close_pools()
    text, grader = "done = 'fault'", Grader([RewardSettings(name="syntax")])
    with monkeypatch.context() as patch:
        patch.setattr(isolation, "_BOOT", "raise SystemExit('no server')")
        assert run(text)[:2] == ("grader_fault", "no server")
        assert [reward(TASK, [], text) for reward in (rewards.tests, rewards.success)] == [None, None]
        assert rewards.share_passed([TASK], [[]], [text]) == [None]
        assert grader.grade([TASK], [[]], [text])[0].reward is None
    assert rewards.tests(TASK, [], text) == 1


def test_a_process_that_cannot_set_its_limits_is_a_grader_fault():
    job = Job(Statements("done = True", "", "", TASK.tests, ()), -0.2, 256)  # no timer takes a negative time
    verdict = execution._run(TASK, job)
    assert verdict.status == "grader_fault"
    assert "timer" in verdict.detail
    assert run("import os\nos._exit(1)")[:2] == ("exception", "assert done: exited with code 1")


@pytest.mark.parametrize(("platform", "offered"), [("linux", "seccomp"), ("darwin", "limits")])
def test_a_host_that_offers_too_little_names_the_setting(monkeypatch, platform, offered):
    def no_landlock(*_):
        raise OSError("no Landlock")

    monkeypatch.setattr(isolation, "_choose_level", isolation._choose_level.__wrapped__)
    monkeypatch.setattr(isolation, "_landlock_ruleset", no_landlock)
    monkeypatch.setattr(shutil, "which", lambda name: None)
    monkeypatch.setattr(sys, "platform", platform)
    monkeypatch.delenv(isolation.SETTING, raising=False)
    with pytest.raises(InputError, match=f"can't isolate.*set ANCHORDLM_SANDBOX={offered}"):
        run("")
    monkeypatch.setenv(isolation.SETTING, offered)
    assert (rewards.isolation(), run("").status) == (offered, "passed")
    monkeypatch.setenv(isolation.SETTING, "landlok")
    with pytest.raises(InputError, match="Did you mean 'landlock'"):
        run("")
