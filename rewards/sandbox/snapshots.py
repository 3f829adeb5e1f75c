"""Notice which containers have changed, and give their copies in the other process the same contents."""

import ctypes
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, chain
from operator import is_
from typing import Any

from . import sets

MAPPINGS = {dict, Counter, OrderedDict, defaultdict}
CONTAINERS = {list, set, deque, *MAPPINGS}
_WORD = ctypes.sizeof(ctypes.c_void_p)
_ITEMS_AT = list.__basicsize__ - 2 * _WORD  # CPython's PyListObject ends with ob_item and allocated
_COMPARE = ctypes.PyDLL(None).memcmp
_COMPARE.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


class Snapshot:
    """The very objects that some containers hold. Equality wouldn't do, since it takes 1.0 for 1."""

    def __init__(self, objects: Mapping[int, Any], keys: list[int]) -> None:
        """The containers are those of `objects` with these keys. It keeps no reference of its own to them."""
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
        return len(items) == len(self._items) and not (items and _COMPARE(*arrays, len(items) * _WORD))


def is_buffer(value: Any) -> bool:
    """Whether it is a bytearray, or an array of numbers."""
    kind = type(value)
    if kind.__name__ == "ndarray":
        return kind.__module__ == "numpy" and not value.dtype.hasobject
    return kind is bytearray or kind.__name__ == kind.__module__ == "array"


def items_of(container: Any) -> Collection[Any]:
    """Return the objects that can be replaced in it: of a mapping, the keys and then the values."""
    if type(container) in MAPPINGS:
        return [*container, *container.values()]
    return container if type(container) in CONTAINERS else ()


def contents(container: Any) -> tuple[Any, ...]:
    """Return what `refill` needs."""
    if type(container) is set:
        return (sets.layout(container), *container)
    return (_bytes_of(container),) if is_buffer(container) else tuple(items_of(container))


def refill(container: Any, parts: Sequence[Any]) -> None:
    """Replace what a container holds with the `contents` of its copy."""
    kind = type(container)
    if kind is set:
        sets.refill(container, parts[0], parts[1:])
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
