"""Make a list, dict, set or array that has crossed between the two processes behave as one object.

Each side keeps its copy under the same key. A message names such an object by its key, and brings along the contents of
those that the sender has changed. Once either side has no other use for its copy, both forget the key.
"""

from collections.abc import Sequence
from operator import is_
from sys import getrefcount
from typing import Any

from .snapshots import CONTAINERS, Snapshot, contents, is_buffer, items_of, refill
from .values import SCALARS

_IMMUTABLE = {tuple, frozenset, str, bytes}
_LARGE = 64  # items in a large object, or containers in a large value
_OUTERMOST = 8  # containers of a snapshot that are watched for going out of use
_ONLY_OURS = 2  # references to an object that nothing else uses: that of `objects`, and getrefcount's argument
Changes = list[tuple[int, tuple[Any, ...]]]  # keys, each with its container's contents
# What goes along with a message: the first new key, the new objects, the changes, and the keys to forget.
Update = tuple[int, list[Any], Changes, list[int]]


def is_large(value: Any) -> bool:
    return (type(value) in CONTAINERS or type(value) in _IMMUTABLE) and len(value) >= _LARGE


class SharedData:
    def __init__(self, is_judge: bool) -> None:
        self.objects: dict[int, Any] = {}  # by key, each before the containers that it holds
        self.keys: dict[int, int] = {}  # by the object's id
        self._next_key = int(is_judge)  # the judge's keys are odd, and the answer's even
        self._unused: list[int] = []  # keys that the other side has yet to forget
        # What the objects held when the two sides last agreed. Snapshots are slower to take, and faster to check.
        self._small: dict[int, tuple[Any, ...]] = {}
        self._snapshots: list[Snapshot] = []

    def update_for(self, message: Any, arguments: Sequence[Any]) -> tuple[Update | None, bool, bool]:
        """Also say whether the message names a shared object, and whether it has a frozenset, whose order pickle loses.

        Large `arguments` are shared even if they can't change, so that the next call needn't copy them again.
        """
        changes = self._take_changes() if self.objects else []
        pending, seen = [message], set()
        new: list[Any] = []
        names_shared = has_frozenset = False
        for _, parts in changes:
            pending.append(parts)
        for value in arguments:
            if type(value) in _IMMUTABLE and len(value) >= _LARGE:
                pending.append(value)
                if id(value) not in self.keys and not any(value is other for other in new):
                    new.append(value)
        for value in pending:
            if (address := id(value)) in self.keys:
                names_shared = True
            elif address not in seen:
                seen.add(address)
                kind = type(value)
                has_frozenset |= kind is frozenset
                if kind is set and len(value) > 1:  # refilling its copy puts that in the same order
                    changes.append((self._next_key + 2 * len(new), contents(value)))
                if kind is not tuple and (kind in CONTAINERS or is_buffer(value)):
                    new.append(value)
                items = value if kind in (tuple, list, frozenset) else items_of(value)
                pending += [part for part in items if type(part) not in SCALARS]
        has_news = new or changes or self._unused
        return (self._next_key, new, changes, self._unused) if has_news else None, names_shared, has_frozenset

    def sent(self, update: Update) -> None:
        first_key, new, _, _ = update
        self._next_key, self._unused = first_key + 2 * len(new), []
        self._watch(self._add(first_key, new))

    def received(self, update: Update) -> None:
        first_key, new, changes, unused = update
        for value in new:
            if not (type(value) in CONTAINERS or type(value) in _IMMUTABLE or is_buffer(value)):
                raise TypeError("Only containers are shared.")
        added = self._add(first_key, new)
        for key, parts in changes:
            refill(self.objects[key], parts)
            if key in self._small:
                self._small[key] = tuple(items_of(self.objects[key]))
        for key in unused:
            self._forget(key)
        if self._snapshots and (touched := {*unused, *(key for key, _ in changes)}):
            for snapshot in [each for each in self._snapshots if not touched.isdisjoint(each.keys)]:
                self._snapshots.remove(snapshot)
                self._watch([key for key in snapshot.keys if key in self.objects])
        self._watch(added)

    def _take_changes(self) -> Changes:
        """Find what has changed here, and forget the objects that nothing here uses."""
        changes: Changes = []
        for key in list(self._small):
            if not self._is_unchanged(key):
                changes.append((key, contents(self.objects[key])))
                self._small[key] = tuple(items_of(self.objects[key]))
            self._forget_if_unused(key)
        for index in reversed(range(len(self._snapshots))):
            keys, changed = self._snapshots[index].keys, self._snapshots[index].changed_keys()
            changes += [(key, contents(self.objects[key])) for key in changed]
            if changed or any(getrefcount(self.objects[key]) <= _ONLY_OURS for key in keys[:_OUTERMOST]):
                del self._snapshots[index]  # it refers to the inner containers
                self._watch([key for key in keys if not self._forget_if_unused(key)])
        return changes

    def _is_unchanged(self, key: int) -> bool:
        items, before = items_of(self.objects[key]), self._small[key]
        return len(items) == len(before) and all(map(is_, items, before))

    def _add(self, first_key: int, new: list[Any]) -> range:
        keys = range(first_key, first_key + 2 * len(new), 2)
        for key, value in zip(keys, new, strict=True):
            if key in self.objects or id(value) in self.keys:
                raise ValueError("An object has two keys, or a key has two objects.")
            self.objects[key], self.keys[id(value)] = value, key
        return keys

    def _watch(self, keys: Sequence[int]) -> None:
        """Record what these objects hold."""
        if len(keys) < _LARGE:
            for key in keys:
                if type(value := self.objects[key]) not in CONTAINERS or len(value) >= _LARGE:
                    self._snapshots.append(Snapshot(self.objects, [key]))
                else:
                    self._small[key] = tuple(items_of(value))
        else:
            self._snapshots.append(Snapshot(self.objects, list(keys)))
        if len(self._small) >= _LARGE:
            self._snapshots.append(Snapshot(self.objects, list(self._small)))
            self._small = {}

    def _forget_if_unused(self, key: int) -> bool:
        if is_unused := getrefcount(self.objects[key]) <= _ONLY_OURS:
            self._unused.append(key)
            self._forget(key)
        return is_unused

    def _forget(self, key: int) -> None:
        del self.keys[id(self.objects.pop(key))]
        self._small.pop(key, None)
