"""Which isolation this host can give, and how a server is started with it."""

import logging
import os
import shutil
import site
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Iterable
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from anchordlm.utils.errors import InputError, suggest

from .jobs import Job, Statements, Status
from .pool import Worker, WorkerDied, library_folders
from .syscalls import build_filters
from .wire import loads

SETTING = "ANCHORDLM_SANDBOX"
LEVELS = {
    "landlock": "Landlock and seccomp: no network, no other process, and no access to your files",
    "bubblewrap": "bubblewrap and seccomp: no network, no other process, and no access to your files",
    "seccomp": "seccomp alone: no network and no other process, but programs can read and write your files",
    "limits": "resource limits alone: programs can use your files and the network, and start processes",
}
FULL = ("landlock", "bubblewrap")
_PACKAGE = Path(__file__).parent
_SYSTEM = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/usr/share/zoneinfo", "/etc/ld.so.cache")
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
_choosing = threading.Lock()


def isolation() -> str:
    """The level in use, a key of LEVELS. Each is tried for real. A weak one is used only if the setting names it."""
    with _choosing:
        return _choose(os.environ.get(SETTING, "").strip().lower())


@cache
def _choose(wanted: str) -> str:
    if wanted and wanted not in LEVELS:
        raise InputError(f"{SETTING} is '{wanted}', which is no isolation level. {suggest(wanted, LEVELS)}")
    faults = []
    for level in [wanted] if wanted else LEVELS:
        if fault := _try(level):
            faults.append(f"{level}: {fault}")
        elif level in FULL or wanted:
            logging.getLogger("anchordlm").log(
                logging.INFO if level in FULL else logging.WARNING, "Sandbox: %s.", LEVELS[level]
            )
            return level
        else:
            raise InputError(
                f"This host can't isolate model-written code ({'; '.join(faults)}). That takes libseccomp, and "
                "either a kernel with Landlock turned on (RHEL has it from 9.6) or bubblewrap's bwrap on the PATH. "
                f"To run anyway, set {SETTING}={level}. That gives {LEVELS[level]}."
            )
    hint = f" Unset {SETTING} to take the best level that works." if wanted else ""
    raise InputError(f"The sandbox can't start ({'; '.join(faults)}).{hint}")


def _try(level: str) -> str | None:
    """What went wrong, if anything."""
    if level != "limits" and sys.platform != "linux":
        return "needs Linux"
    with tempfile.NamedTemporaryFile(prefix="anchordlm-") as ours:
        tests = ["assert confined()"] * (level != "limits") + [f"assert blind({ours.name!r})"] * (level in FULL)
        try:
            worker = start_server(level)
            reply = worker.ask(Job(Statements(_TRIAL, "", "", tuple(tests), ()), 5, 1024).flatten())
        except (WorkerDied, OSError, ImportError, RuntimeError) as error:  # the last is pyseccomp's for no libseccomp
            return str(error)
    worker.stop()
    status, detail, *_ = loads(reply)
    return None if status == Status.PASSED else detail


def start_server(level: str, tools: Iterable[str] = (), with_runners: bool = False) -> Worker:
    """Its processes can read Python, the system's libraries and `tools`. `with_runners` loads doctest and pytest."""
    filters = _filters() if level != "limits" else {}
    paths = sysconfig.get_paths()
    packages = existing([*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])])
    readable = existing([*_SYSTEM, paths["stdlib"], f"{sys.base_prefix}/lib", *library_folders(), *packages, *tools])
    python = str(Path(sys.executable).resolve())
    command = [python, "-P", "-S", "-B", "-c", _BOOT, str(_PACKAGE.parent), *packages]
    if level == "bubblewrap":
        worker = Worker([*_bubblewrap([*readable, python, str(_PACKAGE)]), *command])
        worker.ask((_INNER_SCRATCH, None, filters, with_runners))
        return worker
    with ExitStack() as failed, ExitStack() as cleanup:
        folder = tempfile.mkdtemp(prefix="anchordlm-")
        failed.callback(shutil.rmtree, folder, ignore_errors=True)
        ruleset = _landlock(readable, folder, cleanup) if level == "landlock" else None
        worker = Worker(command, folder, [] if ruleset is None else [ruleset])
        worker.ask((folder, ruleset, filters, with_runners))
        failed.pop_all()
    return worker


def _bubblewrap(readable: list[str]) -> list[str]:
    if not (program := shutil.which("bwrap")):
        raise FileNotFoundError("bwrap isn't installed")
    return [
        *(program, "--unshare-all", "--cap-drop", "ALL", "--dev", "/dev", "--proc", "/proc"),
        *(word for path in sorted(readable) for word in ("--ro-bind", path, path)),
        *("--tmpfs", _INNER_SCRATCH, "--remount-ro", "/dev", "--remount-ro", "/"),
    ]


def _landlock(readable: list[str], folder: str, cleanup: ExitStack) -> int:
    """The descriptor of a ruleset, for the server's forks to enter."""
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


def existing(paths: Iterable[str]) -> list[str]:
    return [path for path in dict.fromkeys(paths) if Path(path).exists()]


_filters = cache(build_filters)
