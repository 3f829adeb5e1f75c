"""Find the best isolation level that this host offers, build its rules, and start servers under it."""

import errno
import logging
import os
import shutil
import signal
import site
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

from anchordlm.utils.errors import InputError, suggest

from .confinement import OWN_PID
from .pool import Worker, WorkerDied, library_folders
from .protocol import Job, Statements, Status, loads

SETTING = "ANCHORDLM_SANDBOX"
LEVELS = {
    "landlock": "Landlock and seccomp: no network, no other process, and no access to your files",
    "bubblewrap": "bubblewrap and seccomp: no network, no other process, and no access to your files",
    "seccomp": "seccomp alone: no network and no other process, but programs can read and write your files",
    "limits": "resource limits alone: programs can use your files and the network, and start processes",
}
FULL_LEVELS = ("landlock", "bubblewrap")
_PACKAGE = Path(__file__).parent
_SYSTEM_LIBRARIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib")
_SYSTEM_PATHS = (*_SYSTEM_LIBRARIES, "/usr/share/zoneinfo", "/etc/ld.so.cache")
_DEVICES = ("/dev/urandom", "/dev/random", "/dev/zero")
_INNER_SCRATCH = "/scratch"
_BOOT = """\
import sys
sys.path.insert(0, sys.argv[1])
from sandbox import server
sys.path[:] = sys.path[1:] + sys.argv[2:]
server.main()  # anchordlm sandbox
"""
_TRIAL = """\
import os, socket
def refuses(action):
    try:
        action()
    except OSError:
        return True
    return False
def fork():
    if not os.fork():
        os._exit(0)
def confined(): return refuses(socket.socket) and refuses(fork)
def blind(path): return refuses(lambda: open(path)) and refuses(lambda: open(path, "a"))
"""
_choice_lock = threading.Lock()

# System calls, for the seccomp filters.
# Calls that touch only the process itself, or files by a route that Landlock watches. A name that this
# processor lacks is skipped.
_HARMLESS_CALLS = """
    access alarm arch_prctl brk chdir clock_getres clock_gettime clock_nanosleep close close_range copy_file_range dup
    dup2 dup3 epoll_create epoll_create1 epoll_ctl epoll_pwait epoll_pwait2 epoll_wait eventfd2 exit exit_group
    faccessat faccessat2 fadvise64 fchdir fdatasync flock fstat fstatfs fsync ftruncate futex get_mempolicy getcpu
    getcwd getdents64 getegid geteuid getgid getgroups getitimer getpeername getpgrp getpid getppid getrandom getresgid
    getresuid getrlimit getrusage getsockname getsockopt gettid gettimeofday getuid landlock_restrict_self link linkat
    lseek lstat madvise membarrier mincore mkdir mkdirat mmap mprotect mremap msync munmap nanosleep newfstatat pause
    pipe pipe2 poll ppoll pread64 preadv pselect6 pwrite64 pwritev read readlink readlinkat readv recvfrom recvmsg
    rename renameat renameat2 restart_syscall rmdir rseq rt_sigaction rt_sigpending rt_sigprocmask rt_sigreturn
    rt_sigsuspend rt_sigtimedwait sched_getaffinity sched_getparam sched_getscheduler sched_yield select sendfile
    sendmsg sendto set_robust_list set_tid_address setitimer shutdown sigaltstack stat statfs statx symlink symlinkat
    sysinfo time times umask uname unlink unlinkat wait4 waitid write writev
"""
_COMPILER_CALLS = "vfork chmod fchmod fchmodat fallocate"  # compilers are trusted; what a source has them read is not
_CALLS_NARROWED_PER_FORK = "execve kill tgkill setpgid sched_setaffinity utimensat"
_XATTR_CALLS = "listxattr llistxattr flistxattr"  # shutil.copy2 goes on only if told that these aren't supported
_CLONE_THREAD, _NEW_NAMESPACES = 0x10000, 0x7E020000
_O_TRUNC, _ACCESS_MODE, _RLIMIT_STACK, _AF_UNIX, _SOCK_STREAM = 0o1000, 3, 3, 1, 1
_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_SECCOMP, _F_DUPFD_CLOEXEC = 1, 15, 22, 1030
_F_OFD_LOCKS = (36, 37, 38)
_IOCTLS = (0x5401, 0x541B, 0x5421, 0x5450, 0x5451)  # TCGETS, FIONREAD, FIONBIO, FIONCLEX and FIOCLEX
Rule = tuple[Any, ...]  # a call's name, then conditions on its arguments


def isolation() -> str:
    """Return the isolation level in use, which is `landlock`, `bubblewrap`, `seccomp` or `limits`.

    Each level is tried with a real program. A weak level is used only if ANCHORDLM_SANDBOX names it.
    """
    with _choice_lock:
        return _choose_level(os.environ.get(SETTING, "").strip().lower())


@cache
def _choose_level(wanted: str) -> str:
    if wanted and wanted not in LEVELS:
        raise InputError(f"{SETTING} is '{wanted}', which is not an isolation level. {suggest(wanted, LEVELS)}")
    faults = []
    for level in [wanted] if wanted else LEVELS:
        if fault := _failure_of(level):
            faults.append(f"{level}: {fault}")
        elif level in FULL_LEVELS or wanted:
            severity = logging.INFO if level in FULL_LEVELS else logging.WARNING
            logging.getLogger("anchordlm").log(severity, "Sandbox: %s.", LEVELS[level])
            return level
        else:
            raise InputError(
                f"This host can't isolate model-written code ({'; '.join(faults)}). That takes libseccomp, and "
                "either a kernel with Landlock turned on (RHEL has it from 9.6) or bubblewrap's bwrap on the PATH. "
                f"To run anyway, set {SETTING}={level}. That gives {LEVELS[level]}."
            )
    hint = f" Unset {SETTING} to take the best level that works." if wanted else ""
    raise InputError(f"The sandbox can't start ({'; '.join(faults)}).{hint}")


def _failure_of(level: str) -> str | None:
    """Try an isolation level, and return what went wrong, or None if it works."""
    if level != "limits" and sys.platform != "linux":
        return "needs Linux"
    with tempfile.NamedTemporaryFile(prefix="anchordlm-") as private:
        tests = [] if level == "limits" else ["assert confined()"]
        if level in FULL_LEVELS:
            tests.append(f"assert blind({private.name!r})")
        try:
            worker = start_server(level)
            reply = worker.ask(Job(Statements(_TRIAL, "", "", tuple(tests), ()), 5, 1024).flatten())
        except (WorkerDied, OSError, ImportError, RuntimeError) as error:  # the last is pyseccomp's for no libseccomp
            return str(error)
    worker.stop()
    status, detail, *_ = loads(reply)
    return None if status == Status.PASSED else detail


def start_server(level: str, tools: Iterable[str] = (), modules: tuple[str, ...] = ()) -> Worker:
    """Start a sandbox server, whose processes can read Python, the system's libraries and the paths in `tools`.

    It first loads these `modules` of this package, so that none of its forks has to import them.
    """
    filters = _seccomp_filters() if level != "limits" else {}
    user_packages = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    packages = existing_paths([*site.getsitepackages(), *user_packages])
    libraries = [*_SYSTEM_PATHS, sysconfig.get_paths()["stdlib"], f"{sys.base_prefix}/lib", *library_folders()]
    readable = existing_paths([*libraries, *packages, *tools])
    python = str(Path(sys.executable).resolve())
    command = [python, "-P", "-S", "-B", "-c", _BOOT, str(_PACKAGE.parent), *packages]
    if level == "bubblewrap":
        worker = Worker([*_bubblewrap_command([*readable, python, str(_PACKAGE)]), *command])
        worker.ask((_INNER_SCRATCH, None, filters, modules))
        return worker
    with ExitStack() as failed, ExitStack() as cleanup:
        folder = tempfile.mkdtemp(prefix="anchordlm-")
        failed.callback(shutil.rmtree, folder, ignore_errors=True)
        ruleset = _landlock_ruleset(readable, folder, cleanup) if level == "landlock" else None
        worker = Worker(command, folder, [] if ruleset is None else [ruleset])
        worker.ask((folder, ruleset, filters, modules))
        failed.pop_all()
    return worker


def _bubblewrap_command(readable: list[str]) -> list[str]:
    if not (program := shutil.which("bwrap")):
        raise FileNotFoundError("bwrap isn't installed")
    return [
        *(program, "--unshare-all", "--cap-drop", "ALL", "--dev", "/dev", "--proc", "/proc"),
        *(word for path in sorted(readable) for word in ("--ro-bind", path, path)),
        *("--tmpfs", _INNER_SCRATCH, "--remount-ro", "/dev", "--remount-ro", "/"),
    ]


def _landlock_ruleset(readable: list[str], folder: str, cleanup: ExitStack) -> int:
    """Build a Landlock ruleset for the server's forks to enter, and return its file descriptor."""
    from py_landlock import AccessFs, LandlockError, PathBeneathAttr, RulesetAttr, abi, add_rule, create_ruleset
    from py_landlock import get_abi_version as version

    on_files = AccessFs.READ_FILE | AccessFs.WRITE_FILE | AccessFs.EXECUTE
    try:
        everything = abi.get_supported_fs(version())
        ruleset = create_ruleset(RulesetAttr(handled_access_fs=everything))
    except LandlockError as error:
        raise OSError(str(error)) from None
    cleanup.callback(os.close, ruleset)
    rights = dict.fromkeys([*readable, *_DEVICES], AccessFs.READ_FILE | AccessFs.READ_DIR | AccessFs.EXECUTE)
    for path, allowed in {**rights, os.devnull: on_files, folder: everything}.items():
        cleanup.callback(os.close, handle := os.open(path, os.O_PATH))
        allowed &= everything if Path(path).is_dir() else on_files
        add_rule(ruleset, PathBeneathAttr(allowed_access=allowed, parent_fd=handle))
    return ruleset


def existing_paths(paths: Iterable[str]) -> list[str]:
    return [path for path in dict.fromkeys(paths) if Path(path).exists()]


@cache
def _seccomp_filters() -> dict[str, bytes]:
    """Build a BPF program for the server, and one for each kind of process that it forks.

    The server's filter lists every call that any of its forks may make, and they inherit it for free. Loading a filter
    takes time in proportion to its length, so each fork adds only a short one, with the calls that it may not make.
    """
    import pyseccomp as seccomp  # it needs Linux and libseccomp

    def export(default_action: int, rules_by_action: dict[int, Iterator[Rule]]) -> bytes:
        program = seccomp.SyscallFilter(default_action)
        for action, rules in rules_by_action.items():
            for name, *conditions in rules:
                if seccomp.resolve_syscall(seccomp.Arch.NATIVE, name) >= 0:
                    arguments = (seccomp.Arg(index, getattr(seccomp, op), *values) for index, op, *values in conditions)
                    program.add_rule(action, name, *arguments)
        with tempfile.TemporaryFile() as file:
            program.export_bpf(file)
            file.seek(0)
            return file.read()

    # A library that is told that a call doesn't exist uses an older one, such as clone in place of clone3.
    rules = {seccomp.ALLOW: _allowed_calls(), seccomp.ERRNO(errno.ENOTSUP): zip(_XATTR_CALLS.split())}
    filters = {"server": export(seccomp.ERRNO(errno.ENOSYS), rules)}
    for kind in ("python", "program", "compiler"):
        filters[kind] = export(seccomp.ALLOW, {seccomp.ERRNO(errno.EPERM): _refused_calls(kind)})
    return filters


def _allowed_calls() -> Iterator[Rule]:
    yield from ((name,) for name in f"{_HARMLESS_CALLS} {_COMPILER_CALLS} {_CALLS_NARROWED_PER_FORK}".split())
    yield "clone", (0, "MASKED_EQ", _NEW_NAMESPACES, 0)
    yield "socketpair", (0, "EQ", _AF_UNIX), (1, "MASKED_EQ", 0xF, _SOCK_STREAM)  # it can reach nothing else
    yield "prlimit64", (0, "EQ", 0)
    yield "fcntl", (1, "LT", 8)  # duplicates, flags and locks; not leases or signals
    yield from (("fcntl", (1, "EQ", command)) for command in (_F_DUPFD_CLOEXEC, *_F_OFD_LOCKS))
    yield from (("prctl", (0, "EQ", option)) for option in (_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_SECCOMP))
    yield from (("ioctl", (1, "EQ", request)) for request in _IOCTLS)
    for name, flags in (("open", 1), ("openat", 2)):  # before Linux 6.2, Landlock lets a reader truncate
        yield name, (flags, "MASKED_EQ", _O_TRUNC, 0)
        yield from ((name, (flags, "MASKED_EQ", _ACCESS_MODE, mode)) for mode in (1, 2))


def _refused_calls(kind: str) -> Iterator[Rule]:
    """Yield the calls that the server may make and this kind of fork may not."""
    yield from [("setpgid",), ("sched_setaffinity",), ("utimensat",)]
    if kind == "compiler":
        yield ("kill",)
        return
    yield from ((name,) for name in [*_COMPILER_CALLS.split(), "prctl"])
    if kind == "python":
        yield ("execve",)
    yield "clone", (0, "MASKED_EQ", _CLONE_THREAD, 0)  # threads, but no second process
    yield "prlimit64", (1, "NE", _RLIMIT_STACK), (2, "NE", 0)  # or root could raise its limits
    # It may signal only itself, and not with SIGKILL: that marks a kill from outside, which is a grader fault.
    for name, number in (("kill", 1), ("tgkill", 2)):
        yield name, (0, "NE", OWN_PID)
        yield name, (number, "MASKED_EQ", 0xFF, signal.SIGKILL)
