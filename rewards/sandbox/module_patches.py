"""Give an answer the patches that its tests put on other modules, as `mock.patch("time.sleep")` does."""

import builtins
import re
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from importlib import import_module
from typing import Any

_TARGETS = (  # each gives a module's name and its attribute's
    r"""(?:patch|setattr)\(\s*["']([\w.]+)\.(\w+)["']""",
    r"""(?:patch\.object|setattr)\(\s*([\w.]+),\s*["'](\w+)["']""",
    r"(?m)(?:^|[:;]) *([\w.]+)\.(\w+) = ",
)
_CAPTURED = {("sys", "stdout"), ("sys", "stderr")}  # each call brings back what was printed
_originals: dict[tuple[str, str], Any] = {}  # in the answer's process


def patch_targets(tests: str, own_modules: Collection[str]) -> dict[tuple[str, str], Any]:
    """Find what the tests' text may patch outside `own_modules`, and its value before they do."""
    targets = {}
    if "patch" in tests or "setattr" in tests or "import " in tests:
        imported = {"builtins", *re.findall(r"\w+", " ".join(re.findall(r"import .*|patch\(.*|setattr\(.*", tests)))}
        for module, name in {target for pattern in _TARGETS for target in re.findall(pattern, tests)} - _CAPTURED:
            if module.partition(".")[0] in imported and module.partition(".")[0] not in own_modules:
                with suppress(Exception):  # it is a variable or a class
                    targets[module, name] = getattr(import_module(module), name)
    return targets


def patch_sender(targets: dict[tuple[str, str], Any], remote_patch: Callable[..., None]) -> Callable[[], None]:
    """Return a function that sends over whatever has been patched or restored since it last ran."""
    sent = dict(targets)

    def send_changes() -> None:
        for (module, name), original in targets.items():
            if (value := getattr(sys.modules[module], name, original)) is not sent[module, name]:
                sent[module, name] = value
                remote_patch(module, name, *([] if value is original else [value]))

    return send_changes


def patch(own_modules: Collection[str], module: str, name: str, *value: Any) -> None:
    """In the answer's process, set a module's attribute, or restore it if no value is given.

    A built-in is replaced only for the answer's own modules, since the sandbox needs the real one.
    """
    if module != "builtins":
        owner = import_module(module)
        original = _originals.setdefault((module, name), getattr(owner, name))
        setattr(owner, name, value[0] if value else original)
        return
    for names in (vars(sys.modules[own]) for own in own_modules if own in sys.modules):
        if name not in names or names[name] is _originals.get((module, name)):
            names[name] = value[0] if value else getattr(builtins, name)
    _originals[module, name] = value[0] if value else getattr(builtins, name)
