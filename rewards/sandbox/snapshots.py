"""Large data crosses once. After that each side only checks, by comparing addresses, that its copy is unchanged."""

import ctypes
from itertools import chain
from typing import Any

from .values import SCALARS

_LARGE, _SLOTS = 64, 8  # items in an argument that is worth keeping; arguments that are kept
_MUTABLE, _FROZEN = {list, dict, set}, {tuple, frozenset}
_WORD = ctypes.sizeof(ctypes.c_void_p)
_ITEMS_AT = list.__basicsize__ - 2 * _WORD  # CPython's PyListObject ends with ob_item and allocated
_COMPARE = ctypes.PyDLL(None).memcmp
_COMPARE.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]
Slots = dict[int, tuple[int, bool]]  # by an argument's position: its slot, and whether it comes with this call


class Snapshot:
    """The very objects that plain data holds. Equality wouldn't do, since it takes 1.0 for 1."""

    def __init__(self, value: Any) -> None:
        self.value, self._containers = value, _mutable_parts(value)
        self._dicts = [part for part in self._containers or () if type(part) is dict]
        self._sizes, self._items = list(map(len, self._containers or ())), self._contents().copy()

    def holds(self) -> bool:
        """Never, for data that isn't plain."""
        if self._containers is None or list(map(len, self._containers)) != self._sizes:
            return False
        items = self._contents()
        arrays = (ctypes.c_void_p.from_address(id(each) + _ITEMS_AT) for each in (items, self._items))
        return not items or not _COMPARE(*arrays, len(items) * _WORD)

    def _contents(self) -> list[Any]:
        containers = self._containers or []
        if len(containers) == 1 and type(containers[0]) is list:
            return containers[0]
        return list(chain.from_iterable(chain(containers, map(dict.values, self._dicts))))


def _mutable_parts(value: Any) -> list[Any] | None:
    parts, seen, level = [], set[int](), [value]
    while not (kinds := set(map(type, level))) <= SCALARS:
        if not kinds <= SCALARS | _MUTABLE | _FROZEN:
            return None
        fresh = {id(part): part for part in level if type(part) not in SCALARS and id(part) not in seen}
        seen |= fresh.keys()
        parts += [part for part in fresh.values() if type(part) in _MUTABLE]
        values = (part.values() for part in fresh.values() if type(part) is dict)
        level = list(chain.from_iterable(chain(fresh.values(), values)))
    return parts


class Sent:
    """The judge's record of the large arguments that the answer keeps. One is kept from the second call that has it."""

    def __init__(self) -> None:
        self._kept: dict[int, tuple[int, Any, Snapshot | None]] = {}  # by id, with the latest last

    @property
    def is_empty(self) -> bool:
        return not self._kept

    def abridge(self, given: tuple[Any, ...]) -> tuple[list[Any], Slots]:
        sent, slots = list(given), {}
        for position, value in enumerate(given[:_SLOTS]):
            if type(value) not in (list, dict, set, tuple, frozenset, str, bytes) or len(value) < _LARGE:
                continue
            if known := self._kept.pop(id(value), None):
                slot, _, snapshot = known
                if snapshot and snapshot.holds():
                    sent[position], slots[position] = None, (slot, False)
                else:
                    snapshot, slots[position] = Snapshot(value), (slot, True)
            else:
                slot = len(self._kept) if len(self._kept) < _SLOTS else self._kept.pop(next(iter(self._kept)))[0]
                snapshot = None
            self._kept[id(value)] = slot, value, snapshot
        return sent, slots
