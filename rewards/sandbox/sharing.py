"""Make a list, dict, set or array that has crossed between the two processes behave as one object.

Each side keeps its copy under the same key. A message names such an object by its key, and brings along the contents of
those that the sender has changed. Once either side has no other use for its copy, both forget the key.
"""

from collections.abc import Callable, Iterable, Sequence
from sys import getrefcount
from typing import Any, NamedTuple

from .snapshots import CONTAINERS, Snapshot, contents, is_buffer, items_of, refill
from .values import SCALARS

_IMMUTABLE = (tuple, frozenset, str, bytes)
_LARGE = 64  # items in an argument that is worth keeping for the next call
_OUTERMOST = 8  # containers of a large snapshot that are watched for going out of use
_ONLY_OURS = 2  # references to an object that nothing else uses: that of `objects`, and getrefcount's argument
Changes = tuple[tuple[int, tuple[Any, ...]], ...]  # keys, each with its container's contents


class Update(NamedTuple):
    """What goes along with a message."""

    first_key: int  # that of the first new object; the judge's keys are odd, and the answer's even
    new: list[Any]  # each before the containers that it holds
    changes: Changes


def is_large(value: Any) -> bool:
    return (type(value) in CONTAINERS or type(value) in _IMMUTABLE) and len(value) >= _LARGE


class SharedData:
    def __init__(self, is_judge: bool) -> None:
        self.objects: dict[int, Any] = {}  # by key
        self.keys: dict[int, int] = {}  # by the object's id
        self._snapshots: list[Snapshot] = []
        self._next_key = int(is_judge)

    def update_for(self, message: Any, arguments: Sequence[Any]) -> tuple[Update, bool, bool]:
        """Also say whether the message names a shared object, and whether it has a frozenset, whose order pickle loses.

        Large `arguments` are shared even if they can't change, so that the next call needn't copy them again.
        """
        changes = [(key, contents(self.objects[key])) for each in self._snapshots for key in each.changed_keys()]
        large = {id(value): value for value in arguments if type(value) in _IMMUTABLE and is_large(value)}
        new = [value for address, value in large.items() if address not in self.keys]
        names_shared, has_frozenset = len(new) < len(large), False
        pending, seen = [message, *(parts for _, parts in changes)], set()
        for value in pending:
            if id(value) in self.keys:
                names_shared = True
            elif id(value) not in seen:
                seen.add(id(value))
                kind = type(value)
                has_frozenset |= kind is frozenset
                if kind is set and len(value) > 1:  # refilling its copy puts that in the same order
                    changes.append((self._next_key + 2 * len(new), contents(value)))
                if kind in CONTAINERS or (kind is not tuple and is_buffer(value)):
                    new.append(value)
                parts = value if kind in (tuple, list, frozenset) else items_of(value)
                pending += [part for part in parts if type(part) not in SCALARS]
        return Update(self._next_key, new, tuple(changes)), names_shared, has_frozenset

    def sent(self, update: Update) -> list[int]:
        """Take note that the other side gets this update. Return the keys of the objects that nothing here uses."""
        changed, unused = {key for key, _ in update.changes}, []

        def is_due(snapshot: Snapshot) -> bool:
            return not changed.isdisjoint(snapshot.keys) or any(map(self._is_unused, snapshot.keys[:_OUTERMOST]))

        batches = self._drop_snapshots(is_due)
        for keys in batches:
            for key in filter(self._is_unused, keys):  # forgetting a container may leave those in it unused
                unused.append(key)
                del self.keys[id(self.objects.pop(key))]
        self._next_key += 2 * len(update.new)
        self._take_snapshots([*batches, self._add(update)])
        return unused

    def received(self, update: Update, unused: Sequence[int]) -> None:
        if not all(type(value) in CONTAINERS or type(value) in _IMMUTABLE or is_buffer(value) for value in update.new):
            raise TypeError("Only containers are shared.")
        added = self._add(update)
        for key, parts in update.changes:
            refill(self.objects[key], parts)
        touched = {*unused, *(key for key, _ in update.changes)}
        batches = self._drop_snapshots(lambda snapshot: not touched.isdisjoint(snapshot.keys)) if touched else []
        for key in unused:
            del self.keys[id(self.objects.pop(key))]
        self._take_snapshots([*batches, added])

    def _add(self, update: Update) -> list[int]:
        keys = list(range(update.first_key, update.first_key + 2 * len(update.new), 2))
        self.objects.update(zip(keys, update.new, strict=True))
        self.keys.update(zip(map(id, update.new), keys, strict=True))
        if len(self.objects) != len(self.keys):
            raise ValueError("An object has two keys, or a key has two objects.")
        return keys

    def _is_unused(self, key: int) -> bool:
        return getrefcount(self.objects[key]) <= _ONLY_OURS

    def _drop_snapshots(self, is_due: Callable[[Snapshot], bool]) -> list[list[int]]:
        """Return their keys: those of all small snapshots together, and those of each large one that is due."""
        small, batches, kept = [], [], []
        for snapshot in self._snapshots:
            if not snapshot.is_large:
                small += snapshot.keys
            elif is_due(snapshot):
                batches.append(snapshot.keys)
            else:
                kept.append(snapshot)
        self._snapshots = kept
        return [small, *batches]

    def _take_snapshots(self, batches: Iterable[list[int]]) -> None:
        for batch in batches:
            if keys := [key for key in batch if key in self.objects]:
                self._snapshots.append(Snapshot(self.objects, keys))
