"""The seccomp filters. The server's lists every call that anything below it may make, and forks inherit it for free.

Loading a filter takes time in proportion to its length, so each fork adds only a short one, with what it may not do.
"""

import errno
import signal
import tempfile
from collections.abc import Iterator
from typing import Any

from .confinement import OWN_PID

# Calls that touch only the process itself, or files by a route that Landlock watches. A name that this
# processor lacks is skipped.
_HARMLESS = """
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
_FOR_TOOLS = "vfork chmod fchmod fchmodat fallocate"  # the tools are trusted; what a source can make them read is not
_NARROWED = "execve kill tgkill setpgid sched_setaffinity utimensat"
_ATTRIBUTES = "listxattr llistxattr flistxattr"  # shutil.copy2 goes on only if told that the file system has none
_CLONE_THREAD, _NEW_NAMESPACES, _O_TRUNC, _ACCESS_MODE, _RLIMIT_STACK, _AF_UNIX, _SOCK_STREAM = (
    0x10000, 0x7E020000, 0o1000, 3, 3, 1, 1,
)  # fmt: skip
_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_SECCOMP, _F_DUPFD_CLOEXEC = 1, 15, 22, 1030
_F_OFD_LOCKS = (36, 37, 38)
_IOCTLS = (0x5401, 0x541B, 0x5421, 0x5450, 0x5451)  # TCGETS, FIONREAD, FIONBIO, FIONCLEX and FIOCLEX
Rule = tuple[Any, ...]  # a call's name, then conditions on its arguments


def build_filters() -> dict[str, bytes]:
    """A BPF program for the server, and one for each kind of fork."""
    import pyseccomp as seccomp  # it needs Linux and libseccomp

    def export(default: int, rules: dict[int, Iterator[Rule]]) -> bytes:
        program = seccomp.SyscallFilter(default)
        for action, (name, *conditions) in ((key, rule) for key in rules for rule in rules[key]):
            if seccomp.resolve_syscall(seccomp.Arch.NATIVE, name) >= 0:
                program.add_rule(
                    action, name, *(seccomp.Arg(at, getattr(seccomp, op), *to) for at, op, *to in conditions)
                )
        with tempfile.TemporaryFile() as file:
            program.export_bpf(file)
            file.seek(0)
            return file.read()

    # Told that a call doesn't exist, libraries use an older one, such as clone for clone3.
    rules = {seccomp.ALLOW: _allowed(), seccomp.ERRNO(errno.ENOTSUP): zip(_ATTRIBUTES.split())}
    filters = {"server": export(seccomp.ERRNO(errno.ENOSYS), rules)}
    for kind in ("python", "program", "compiler"):
        filters[kind] = export(seccomp.ALLOW, {seccomp.ERRNO(errno.EPERM): _refused(kind)})
    return filters


def _allowed() -> Iterator[Rule]:
    yield from ((name,) for name in f"{_HARMLESS} {_FOR_TOOLS} {_NARROWED}".split())
    yield "clone", (0, "MASKED_EQ", _NEW_NAMESPACES, 0)
    yield "socketpair", (0, "EQ", _AF_UNIX), (1, "MASKED_EQ", 0xF, _SOCK_STREAM)  # such a pair can reach nothing else
    yield "prlimit64", (0, "EQ", 0)
    yield "fcntl", (1, "LT", 8)  # duplicates, flags and locks; not leases or signals
    yield from (("fcntl", (1, "EQ", command)) for command in (_F_DUPFD_CLOEXEC, *_F_OFD_LOCKS))
    yield from (("prctl", (0, "EQ", option)) for option in (_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_SECCOMP))
    yield from (("ioctl", (1, "EQ", request)) for request in _IOCTLS)
    for name, flags in (("open", 1), ("openat", 2)):  # before Linux 6.2, Landlock lets a reader truncate
        yield name, (flags, "MASKED_EQ", _O_TRUNC, 0)
        yield from ((name, (flags, "MASKED_EQ", _ACCESS_MODE, mode)) for mode in (1, 2))


def _refused(kind: str) -> Iterator[Rule]:
    yield from [("setpgid",), ("sched_setaffinity",), ("utimensat",)]
    if kind == "compiler":
        yield ("kill",)
        return
    yield from ((name,) for name in [*_FOR_TOOLS.split(), "prctl", *["execve"] * (kind == "python")])
    yield "clone", (0, "MASKED_EQ", _CLONE_THREAD, 0)  # threads, but no second process
    yield "prlimit64", (1, "NE", _RLIMIT_STACK), (2, "NE", 0)  # or root could raise its limits
    # It may signal only itself, and not with SIGKILL: that marks a kill from outside, which is a grader fault.
    for name, number in (("kill", 1), ("tgkill", 2)):
        yield name, (0, "NE", OWN_PID)
        yield name, (number, "MASKED_EQ", 0xFF, signal.SIGKILL)
