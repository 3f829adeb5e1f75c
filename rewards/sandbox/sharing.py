"""Make a list, dict, set or array that has crossed between the judge and the answer behave as one object.

Each side keeps its copy under the same key. A message names such an object by its key, and brings along the contents of
those that the sender has changed. Once either side has no other use for its copy, both forget the key.
"""

import ctypes
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, chain
from operator import is_
from sys import getrefcount
from typing import Any

from .values import SCALARS, refill_set, set_layout

MAPPINGS = {dict, Counter, OrderedDict, defaultdict}
CONTAINERS = {list, set, deque, *MAPPINGS}
_WORD = ctypes.sizeof(ctypes.c_void_p)
_ITEMS_AT = list.__basicsize__ - 2 * _WORD  # CPython's PyListObject ends with ob_item and allocated
_MEMCMP = ctypes.PyDLL(None).memcmp
_MEMCMP.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]
_IMMUTABLE = {tuple, frozenset, str, bytes}
_LARGE = 64  # items in a large object, or containers in a large value
_OUTERMOST = 8  # how many of a snapshot's containers are checked for having gone out of use
_ONLY_OURS = 2  # references to an object that nothing else uses: that of `objects`, and getrefcount's argument
Changes = list[tuple[int, tuple[Any, ...]]]  # keys, each with its container's contents
# What goes along with a message: the first new key, the new objects, the changes, and the keys to forget.
Update = tuple[int, list[Any], Changes, list[int]]


def is_large(value: Any) -> bool:
    return (type(value) in CONTAINERS or type(value) in _IMMUTABLE) and len(value) >= _LARGE


class SharedData:
    """One side's record of the objects that both sides share."""

    def __init__(self, is_judge: bool) -> None:
        self.objects: dict[int, Any] = {}  # by key, each before the containers that it holds
        self.keys: dict[int, int] = {}  # by the object's id
        self._next_key = int(is_judge)  # the judge's keys are odd, and the answer's even
        self._unused: list[int] = []  # keys that the other side has yet to forget
        # What the objects held when the two sides last agreed. Snapshots are slower to take, and faster to check.
        self._small: dict[int, tuple[Any, ...]] = {}
        self._snapshots: list[Snapshot] = []

    def update_for(self, message: Any, arguments: Sequence[Any]) -> tuple[Update | None, bool, bool]:
        """Return the update that goes along with a message, and two facts that decide how the message is encoded.

        These are whether it names a shared object, and whether it has a frozenset, whose order pickle would lose.
        Large `arguments` are shared even if they can't change, so that the next call needn't copy them again.
        """
        changes = self._take_changes() if self.objects else []
        pending = [message]
        new: list[Any] = []
        for _, parts in changes:
            pending.append(parts)
        for value in arguments:
            if type(value) in _IMMUTABLE and len(value) >= _LARGE:
                pending.append(value)
                if id(value) not in self.keys and not any(value is other for other in new):
                    new.append(value)
        names_shared, has_frozenset = self._find_new(pending, new, changes)
        if new or changes or self._unused:
            return (self._next_key, new, changes, self._unused), names_shared, has_frozenset
        return None, names_shared, has_frozenset

    def _find_new(self, pending: list[Any], new: list[Any], changes: Changes) -> tuple[bool, bool]:
        """Walk the `pending` values, and add to `new` each mutable container in them that isn't shared yet.

        Returns whether the walk met a shared object, and whether it met a frozenset.
        """
        seen = set()
        names_shared = has_frozenset = False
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
        return names_shared, has_frozenset

    def sent(self, update: Update) -> None:
        """Record an update that this side has sent."""
        first_key, new, _, _ = update
        self._next_key, self._unused = first_key + 2 * len(new), []
        self._watch(self._add(first_key, new))

    def received(self, update: Update) -> None:
        """Apply an update from the other side."""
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
        """Record what these objects hold, so that later changes can be found."""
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


class Snapshot:
    """A record of what some containers hold, by identity. Comparing by equality would miss a change from 1 to 1.0."""

    def __init__(self, objects: Mapping[int, Any], keys: list[int]) -> None:
        """Record the containers that `objects` has under `keys`, without keeping a reference to them."""
        self._objects, self.keys = objects, keys
        parts = self._parts()
        self._sizes, self._items = list(map(len, parts)), list(chain.from_iterable(parts))
        others = (key for key in keys if type(objects[key]) not in CONTAINERS)
        self._bytes = {key: _bytes_of(objects[key]) for key in others if is_buffer(objects[key])}

    def changed_keys(self) -> list[int]:
        changed = [key for key, data in self._bytes.items() if _bytes_of(self._objects[key]) != data]
        parts = self._parts()
        if list(map(len, parts)) == self._sizes and self._has_items_of(parts):
            return changed
        for key, part, size, end in zip(self.keys, parts, self._sizes, accumulate(self._sizes), strict=True):
            if len(part) != size or not all(map(is_, part, self._items[end - size : end])):
                changed.append(key)
        return changed

    def _parts(self) -> list[Collection[Any]]:
        containers = map(self._objects.__getitem__, self.keys)
        return [container if type(container) is list else items_of(container) for container in containers]

    def _has_items_of(self, parts: list[Collection[Any]]) -> bool:
        items = parts[0] if len(parts) == 1 and type(parts[0]) is list else list(chain.from_iterable(parts))
        arrays = (ctypes.c_void_p.from_address(id(each) + _ITEMS_AT) for each in (items, self._items))
        return len(items) == len(self._items) and not (items and _MEMCMP(*arrays, len(items) * _WORD))


def is_buffer(value: Any) -> bool:
    """Return whether a value is a bytearray or an array of numbers."""
    kind = type(value)
    if kind.__name__ == "ndarray":
        return kind.__module__ == "numpy" and not value.dtype.hasobject
    return kind is bytearray or kind.__name__ == kind.__module__ == "array"


def items_of(container: Any) -> Collection[Any]:
    """Return the objects that a container holds. For a mapping, these are the keys and then the values."""
    if type(container) in MAPPINGS:
        return [*container, *container.values()]
    return container if type(container) in CONTAINERS else ()


def contents(container: Any) -> tuple[Any, ...]:
    """Return a container's contents in the form that `refill` takes."""
    if type(container) is set:
        return (set_layout(container), *container)
    return (_bytes_of(container),) if is_buffer(container) else tuple(items_of(container))


def refill(container: Any, parts: Sequence[Any]) -> None:
    """Replace what a container holds with the `contents` of its copy."""
    kind = type(container)
    if kind is set:
        refill_set(container, parts[0], parts[1:])
    elif kind in MAPPINGS:
        container.clear()
        for key, value in zip(parts[: len(parts) // 2], parts[len(parts) // 2 :], strict=True):
            container[key] = value
    elif kind.__name__ == "ndarray":
        with suppress(ValueError):  # it is read-only here, or its copy was resized
            container[...] = kind(container.shape, container.dtype, bytes(parts[0]))
    elif kind.__name__ == "array":
        container[:] = kind(container.typecode, parts[0])
    elif kind is deque:
        container.clear()
        container.extend(parts)
    else:
        container[:] = parts[0] if kind is bytearray else parts


def _bytes_of(buffer: Any) -> bytes:
    return bytes(buffer) if type(buffer) is bytearray else buffer.tobytes()
