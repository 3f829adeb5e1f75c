"""Share between the two processes what tests and code would share in one: the environment, the folder and warnings."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from .jobs import Module
from .modules import ROOT
from .rpc import Connection


@contextmanager
def shared_surroundings(link: Connection, modules: Iterable[Module], remote: Callable[[Any], Any]) -> Iterator[None]:
    """In the judge, for a run of tests. `remote` gives a function of this module as the answer's process has it."""
    names = {f"{ROOT}/{path}": name for name, path, _ in modules}
    sent, change = _state(), remote(change_surroundings)

    def warn(message: str, category: type[Warning], file: str, line: int) -> None:
        warnings.warn_explicit(message, category, file, line, names.get(file, file.removesuffix(".py")))

    def send_changes() -> None:
        nonlocal sent
        if (state := _state()) != sent:
            before, sent = sent, state
            changed = {name: value for name, value in state[1].items() if before[1].get(name) != value}
            change(state[0] if state[0] != before[0] else None, changed, list(before[1].keys() - state[1].keys()))

    remote(forward_warnings)(warn)
    link.before_request.append(send_changes)
    try:
        yield
    finally:
        link.before_request.remove(send_changes)


def _state() -> tuple[str, dict[bytes, bytes]]:
    return os.getcwd(), os.environ._data.copy()  # type: ignore[attr-defined]  # noqa: PTH109  # the public mapping is slow


def change_surroundings(folder: str | None, changed: dict[bytes, bytes], removed: list[bytes]) -> None:
    """In the answer's process, do what the tests have done to their folder and their environment."""
    if folder:
        os.chdir(folder)
    os.environb.update(changed)
    for name in removed:
        os.environb.pop(name, None)


def forward_warnings(warn: Callable[..., None]) -> None:
    """In the answer's process, leave every warning to the tests' filters, which may record it or raise it."""
    warnings.simplefilter("always")
    warnings.simplefilter("ignore", ResourceWarning)  # the garbage collector gives these, in the middle of any message
    warnings.showwarning = lambda message, category, file, line, *_: warn(str(message), category, file, line)
