"""The life of an answer's process, once it is confined. Nothing here is trusted: the answer can rewrite all of it."""

import atexit
import gc
import marshal
import pickle
import sys
import types
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

from . import module_patches, surroundings  # noqa: F401  # the judge calls them here, where their files can't be read
from .jobs import SOLUTION, Module
from .modules import Importer
from .remote import FORWARDED
from .rpc import Connection
from .wire import Channel, loads

OUT_OF_MEMORY = 12  # a script's exit code
SEED = 1  # the handle of `random.seed`; 0 looks up a name
MODULE = 2  # the handle by which tests reach into a module


def serve(channel: Channel) -> int:
    """Returns the exit code."""
    mode, codes, *details = loads(channel.receive())
    modules: list[Module] = details[0] if mode == "serve" else []
    if any(b"random" in code for code in codes) or any("random" in source for _, _, source in modules):
        import_module("random").seed(0)
    name = "__main__" if mode == "script" else "answer"  # so that a function's demo under a main guard stays idle
    sys.modules[name] = types.ModuleType(name)
    names = vars(sys.modules[name])

    def load() -> None:
        nonlocal names
        if modules:
            Importer(modules).install()
        if modules and details[1]:  # for doctests; pytest's own hooks may have to run before any import
            names = vars(import_module(modules[0][0]))
        for code in codes:
            exec(marshal.loads(code), names)

    if mode == "script":
        return _run_script(load, names)
    link = Connection(channel, is_judge=False)
    link.reply(load)
    if mode == "calls":
        link.copies_only = True
        function, inputs = compile(details[0], "<function>", "eval"), details[1]
        for arguments in inputs:
            link.reply(lambda data: eval(function, names)(*pickle.loads(data)), arguments)
    link.exported[0] = partial(_look_up, names, {})
    link.exported[MODULE] = partial(_reach, {} if modules else {SOLUTION: name})
    link.exported[SEED] = lambda *given: import_module("random").seed(*given)
    link.wait()
    return 0


def _reach(aliases: dict[str, str], action: str, name: str, *given: Any) -> Any:
    module = import_module(aliases.get(name, name))
    return FORWARDED[action](module, *given) if given else None


def _look_up(names: dict[str, Any], sent: dict[str, Any], name: str) -> tuple[Any, ...]:
    """Return a tuple of the value, or an empty one if the name still means the object that was last sent."""
    value = eval(name, names)
    if name in sent and sent[name] is value:
        return ()
    sent[name] = value
    return (value,)


def _run_script(load: Any, names: dict[str, Any]) -> int:
    """As `python script.py` would, down to waiting for threads and flushing files."""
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
