"""Rebuild a set so that it iterates in its original order, which depends on how its hash table was filled."""

import ctypes
from collections.abc import Sequence
from itertools import islice
from operator import is_
from typing import Any

_EMPTY, _ITEM, _DELETED = range(3)  # what a slot of the table holds
_WORD = ctypes.sizeof(ctypes.c_ssize_t)
_FIRST_PLACEHOLDER = 0x1B5A9C3F << 30  # in any table, this number plus n hashes to slot n
_MOST_SHUFFLED_ITEMS = 5000  # over all tries at one frozenset


def layout(items: set[Any] | frozenset[Any]) -> bytes:
    """Say what each slot of a set's hash table holds, by reading CPython's PySetObject."""
    filled, used, mask, table = (ctypes.c_size_t * 4).from_address(id(items) + object.__basicsize__)
    words = memoryview(ctypes.string_at(table, 2 * _WORD * (mask + 1))).cast("l")  # each slot's address and hash
    slots = bytes(map(bool, words[::2]))
    if filled == used:
        return slots
    return bytes(_DELETED if code == -1 else use for use, code in zip(slots, words[1::2], strict=True))


def refill(target: set[Any], slots: bytes, items: Sequence[Any]) -> None:
    """Put `items` into the slots that `layout` described, by set methods alone, so that no message can corrupt memory.

    Placeholders first take all used slots. Each item then goes to the only slot that is free on its path: its own.
    """
    if layout(target) == slots and all(map(is_, target, items)):
        return
    # Adding this many to an empty set at once gives a table of the right size.
    presizing = {8: 0, 16: 5}.get(len(slots), len(slots) // 4)
    placeholders = [_FIRST_PLACEHOLDER + slot for slot, use in enumerate(slots) if use != _EMPTY]
    spare = (_FIRST_PLACEHOLDER + slot for slot, use in enumerate(slots) if use == _EMPTY)
    if len(placeholders) < presizing:
        placeholders += islice(spare, presizing - len(placeholders))
    target.clear()
    target.update(dict.fromkeys(placeholders[:presizing]), placeholders[presizing:])
    for slot, item in zip((slot for slot, use in enumerate(slots) if use == _ITEM), items, strict=True):
        target.discard(_FIRST_PLACEHOLDER + slot)
        target.add(item)
    for placeholder in placeholders:
        target.discard(placeholder)


def frozen(slots: bytes, *items: Any) -> frozenset[Any]:
    """Build a frozenset that iterates as `items` do. It can't hold placeholders, so orders of insertion are tried."""
    import random  # slow to import, and seldom needed

    refill(arranged := set[Any](), slots, items)
    result, order, shuffler = frozenset(arranged), list(items), random.Random(0)
    for _ in range(1 + _MOST_SHUFFLED_ITEMS // (1 + len(items))):
        if all(map(is_, result, items)):
            break
        result = frozenset(order)
        shuffler.shuffle(order)
    return result
