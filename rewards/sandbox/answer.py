"""What an answer's process does once it is confined. Nothing here is trusted, since the answer can rewrite all of it.

The judge also calls this module's public functions in the answer's process, through `bridge.in_answers_process`.
"""

import atexit
import builtins
import gc
import marshal
import os
import pickle
import socket
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType
from typing import Any

from .protocol import ANSWER_FILE, PROJECT_ROOT, SOLUTION, Channel, Module, dumps, loads
from .rpc import FORWARDED, Connection, ConnectionLost
from .tracing import TracedConnection

OUT_OF_MEMORY = 12  # the exit code of a script that raised MemoryError
# The handles by which the judge looks up a name, calls `random.seed`, and gets or sets a module's attribute.
LOOK_UP, SEED, MODULE = range(3)
_WARM_UP_JOBS = 20  # Python specializes a function after it has run about eight times
_originals: dict[tuple[str, str], Any] = {}  # what `patch` has replaced, by module and attribute


class Answer:
    """The answer's side of a job. The server makes one and never uses it, so each fork starts with a blank copy."""

    def __init__(self, channel: Channel) -> None:
        self._link, self._module = Connection(channel, is_judge=False), ModuleType("answer")
        self._names, self._aliases = vars(self._module), {SOLUTION: "answer"}
        self._sent: dict[str, Any] = {}  # by name: the value that the judge last got
        self._link.exported |= {
            LOOK_UP: self._look_up,
            MODULE: self._access_module,
            SEED: lambda *given: import_module("random").seed(*given),
        }

    def serve(self) -> int:
        """Run the answer in the mode that the judge asks for, and return the exit code.

        A "script" runs to its end. For "calls", one function is called on each input. With "serve", the process answers
        the judge's requests until it is killed.
        """
        link = self._link
        mode, codes, *details = loads(link.channel.receive())
        modules, has_tests, traced_file = details if mode == "serve" else ((), False, "")
        if b"random" in b"".join(codes) or (modules and any("random" in source for _, _, source in modules)):
            import_module("random").seed(0)
        name = "__main__" if mode == "script" else "answer"  # so that a function's demo under a main guard stays idle
        self._names["__name__"], sys.modules[name] = name, self._module
        if mode == "script":
            return _run_script(partial(self._load, codes), self._names)
        if traced_file:
            link = tracing = TracedConnection(link.channel, traced_file)
            link.exported = self._link.exported
            link.reply(tracing.traced, self._load, codes, modules, has_tests)
        else:
            link.reply(self._load, codes, modules, has_tests)
        if mode == "calls":
            link.copies_only = True
            function, inputs = compile(details[0], "<function>", "eval"), details[1]
            for arguments in inputs:
                link.reply(lambda data: eval(function, self._names)(*pickle.loads(data)), arguments)
        link.wait()
        return 0

    def _load(self, codes: list[bytes], modules: Sequence[Module] = (), has_tests: bool = False) -> None:
        if modules:
            self._aliases = {}
            MemoryImporter(modules).install()
        if modules and has_tests:  # for doctests; pytest's own hooks may have to run before any import
            self._names = vars(import_module(modules[0][0]))
        for code in codes:
            exec(marshal.loads(code), self._names)

    def _access_module(self, action: str, name: str, *given: Any) -> Any:
        """Import a module and, if arguments are given, do `action` on it, such as "getattr"."""
        module = import_module(self._aliases.get(name, name))
        return FORWARDED[action](module, *given) if given else None

    def _look_up(self, name: str) -> tuple[Any, ...]:
        """Return a tuple of the value, or an empty one if the name still means the object that was last sent."""
        value = self._names[name] if name in self._names else eval(name, self._names)
        if name in self._sent and self._sent[name] is value:
            return ()
        self._sent[name] = value
        return (value,)


def warm_up() -> None:
    """Serve a made-up job a few times, in the server, so that Python needn't specialize this code in each fork."""
    code = marshal.dumps(compile("def pair(item): return [item, 1]", ANSWER_FILE, "exec"))
    for _ in range(_WARM_UP_JOBS):
        judges, answers = socket.socketpair()
        with judges, answers, suppress(ConnectionLost):
            judge = Connection(Channel(judges.fileno(), judges.fileno()), is_judge=True)
            judge.channel.send(dumps(("serve", [code], (), True, "")))
            for given in ("pair", "pair([])", ["a list, which is shared and makes the call fail"]):
                judge.send(("call", LOOK_UP, ((given,), (), False, False)))
            judges.shutdown(socket.SHUT_WR)
            Answer(Channel(answers.fileno(), answers.fileno())).serve()
    del sys.modules["answer"]


def _run_script(load: Callable[[], None], names: dict[str, Any]) -> int:
    """Run a script as `python script.py` would, down to waiting for its threads and flushing its files."""
    sys.stdin = sys.__stdin__ = open(0, closefd=False)  # type: ignore[misc]  # noqa: SIM115
    sys.stdout = sys.__stdout__ = output = open(1, "w", closefd=False)  # type: ignore[misc]  # noqa: SIM115
    sys.argv = ["answer.py"]
    try:
        load()
    except SystemExit as request:
        if request.code:
            return 1
    except MemoryError:
        return OUT_OF_MEMORY
    except BaseException as error:
        print(repr(error), file=sys.stderr, flush=True)
        return 1
    if threading := sys.modules.get("threading"):
        threading._shutdown()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, output):
        with suppress(ValueError):  # the script closed it
            stream.flush()
    names.clear()
    gc.collect()
    return 0


class MemoryImporter:
    """Imports modules from memory. If they were on disk, an answer could read its tests or rewrite them."""

    def __init__(self, modules: Iterable[Module]) -> None:
        self._files = {name: (path, source) for name, path, source in modules}

    def install(self) -> None:
        for name in self._files:
            sys.modules.pop(name, None)
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._files:
            return None
        file = f"{PROJECT_ROOT}/{self._files[name][0]}"
        spec = ModuleSpec(name, self, origin=file, is_package=file.endswith("/__init__.py"))  # type: ignore[arg-type]
        spec.has_location = True
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        exec(self._compile(self._files[module.__name__][1], str(module.__file__)), vars(module))

    def _compile(self, source: str, file: str) -> CodeType:
        return compile(source, file, "exec", dont_inherit=True)


def public_names(module: str) -> dict[str, bool]:
    """Return the names that a star import takes from a module, and whether each is callable."""
    names: dict[str, Any] = {}
    exec(f"from {module} import *", {}, names)
    return {name: callable(value) for name, value in names.items()}


def update_environment(folder: str | None, changed: dict[bytes, bytes], removed: list[bytes]) -> None:
    """Repeat the tests' changes to their working folder and their environment variables."""
    if folder:
        os.chdir(folder)
    os.environb.update(changed)
    for name in removed:
        os.environb.pop(name, None)


def forward_warnings(warn: Callable[..., None]) -> None:
    """Send every warning to the tests' filters, which may record it or raise it."""
    warnings.simplefilter("always")
    warnings.simplefilter("ignore", ResourceWarning)  # the garbage collector gives these, in the middle of any message
    warnings.showwarning = lambda message, category, file, line, *_: warn(str(message), category, file, line)


def patch(own_modules: Collection[str], module: str, name: str, *value: Any) -> None:
    """Set a module's attribute as the tests have done, or restore it if no value is given.

    A built-in is replaced only for the answer's own modules, since the sandbox needs the real one.
    """
    if module != "builtins":
        owner = import_module(module)
        original = _originals.setdefault((module, name), getattr(owner, name))
        setattr(owner, name, value[0] if value else original)
        return
    replacement = value[0] if value else getattr(builtins, name)
    for names in (vars(sys.modules[own]) for own in own_modules if own in sys.modules):
        if name not in names or names[name] is _originals.get((module, name)):
            names[name] = replacement
    _originals[module, name] = replacement
