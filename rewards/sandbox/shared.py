"""The dicts that tests take from an answer's module. They are copies, so what a test does to one is sent back."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .answer import MODULE, UPDATE
from .rpc import Connection
from .snapshots import Snapshot
from .values import update

_MAX_BYTES = 2**16  # each request waits for a look at these dicts, so a large table stays a plain copy
Changes = tuple[dict[Any, Any], list[Any]]  # the items that were set, and the keys that were removed


class _Copy:
    """A dict, and what it held when the two sides last agreed."""

    def __init__(self, value: dict[Any, Any], link: Connection) -> None:
        self.value, self._pack = value, link.pack
        self._remember()

    def take_changes(self) -> Changes:
        if self._snapshot.holds():
            return {}, []
        changes = self._changes_in(self.value)
        self._remember()
        return changes

    def refresh(self, latest: dict[Any, Any]) -> None:
        """Items that are unchanged stay the same objects, since a test may hold them."""
        update(self.value, *self._changes_in(latest))
        self._remember()

    def _changes_in(self, other: dict[Any, Any]) -> Changes:
        """Keys and items are compared as they would be sent, which asks the answer nothing."""
        keys = set(map(self._pack, other))
        changed = {key: item for key, item in other.items() if (self._pack(key), self._pack(item)) not in self._items}
        return changed, [key for packed, key in self._keys.items() if packed not in keys]

    def _remember(self) -> None:
        self._snapshot = Snapshot(self.value)
        self._keys = {self._pack(key): key for key in self.value}
        self._items = {(self._pack(key), self._pack(item)) for key, item in self.value.items()}


class SharedDicts:
    def __init__(self, link: Connection) -> None:
        self._link = link
        self._copies: dict[int, _Copy] = {}  # by the address of the answer's own

    def get(self, module: str, name: str) -> Any:
        """Any attribute of a module. One dict of the answer's always has the same copy."""
        value, address = self._link.call(MODULE, ("share", module, name), {})
        if type(value) is dict and address in self._copies:
            with self._paused():
                self._copies[address].refresh(value)
            value = self._copies[address].value
        elif type(value) is dict and len(self._link.pack(value)) <= _MAX_BYTES:
            self._copies[address] = _Copy(value, self._link)
            self._link.before_request = self._send_changes
        self._link.last_result = (value,)
        return value

    def _send_changes(self) -> None:
        with self._paused():
            for address, copy in list(self._copies.items()):
                if any(changes := copy.take_changes()):
                    self._link.call(UPDATE, (address, *changes), {})

    @contextmanager
    def _paused(self) -> Iterator[None]:
        """The requests that are made here send no changes ahead."""
        self._link.before_request = None
        try:
            yield
        finally:
            self._link.before_request = self._send_changes
