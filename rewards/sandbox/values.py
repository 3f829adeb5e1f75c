"""Values that cross between processes as copies: plain data, the standard types that are made of it, and exceptions.

The judge rebuilds each from its parts with the real type, so none of the answer's methods comes along.
"""

import collections
import ctypes
import sys
from collections.abc import Callable, Container, Sequence
from importlib import import_module
from itertools import islice
from operator import is_
from typing import Any

SCALARS = frozenset({type(None), bool, int, float, str, bytes})
# How to read what an instance of a subclass holds. These use the base type's methods, whatever the subclass overrides.
CONTENTS: dict[type, Callable[[Any], Any]] = {
    int: lambda value: int.__add__(value, 0),
    float: lambda value: float.__mul__(value, 1.0),
    complex: complex.__complex__,
    str: str.__str__,
    bytes: lambda value: bytes(memoryview(value)),
    list: list.copy,
    tuple: lambda value: tuple(tuple.__iter__(value)),
    dict: lambda value: dict(dict.items(value)),
    set: lambda value: set(set.__iter__(value)),
    frozenset: lambda value: frozenset(frozenset.__iter__(value)),
    collections.deque: lambda value: collections.deque(collections.deque.__iter__(value)),
}
_EMPTY, _ITEM, _DELETED = range(3)  # what a slot of a set's hash table holds
_WORD = ctypes.sizeof(ctypes.c_ssize_t)
_FIRST_PLACEHOLDER = 0x1B5A9C3F << 30  # in any table, this number plus n hashes to slot n
_MAX_SHUFFLED_ITEMS = 5000  # in all attempts at one frozenset
_MAX_CAUSES = 20


def _flat_items(value: Any) -> list[Any]:
    return [part for pair in value.items() for part in pair]


def _mapping(*parts: Any) -> dict[Any, Any]:
    return dict(zip(parts[::2], parts[1::2], strict=True))


def _bounds(value: Any) -> list[Any]:
    return [value.start, value.stop, value.step]


def _construct(kind: Any, *parts: Any) -> Any:
    return kind(*parts)


def _from_isoformat(kind: Any, text: str) -> Any:
    return kind.fromisoformat(text)


def _array(kind: Any, dtype: str, shape: tuple[int, ...], data: bytes) -> Any:
    return import_module("numpy").frombuffer(data, dtype).reshape(shape).copy()


def _view(base: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    numpy = import_module("numpy")
    if type(base) is not numpy.ndarray or base.dtype.hasobject:  # numbers must never be read as addresses
        raise TypeError
    return numpy.ndarray(shape, base.dtype, numpy.ascontiguousarray(base), offset, strides)


_BASE_CONTENTS, _VIEW = "held", "view"
# By module and name: how to take a value apart, and how to put it together again, given its type.
_COPIED: dict[str, tuple[Callable[[Any], Any], Callable[..., Any]]] = {
    **dict.fromkeys(["builtins list", "builtins tuple", "builtins set"], (list, lambda kind, *parts: kind(parts))),
    **dict.fromkeys(
        ["builtins dict", "collections Counter", "collections OrderedDict"],
        (_flat_items, lambda kind, *parts: kind(_mapping(*parts))),
    ),
    **dict.fromkeys(["builtins range", "builtins slice"], (_bounds, _construct)),
    **dict.fromkeys(
        ["decimal Decimal", "fractions Fraction", "pathlib PosixPath", "pathlib PurePosixPath", "uuid UUID"],
        (lambda value: [str(value)], _construct),
    ),
    **dict.fromkeys(
        ["datetime date", "datetime datetime", "datetime time"], (lambda value: [value.isoformat()], _from_isoformat)
    ),
    "array array": (lambda value: [value.typecode, value.tobytes()], _construct),
    "builtins bytearray": (lambda value: [bytes(value)], _construct),
    "builtins complex": (lambda value: [value.real, value.imag], _construct),
    "builtins dict_items": (lambda value: _flat_items(value.mapping), lambda kind, *parts: _mapping(*parts).items()),
    "builtins dict_keys": (list, lambda kind, *parts: dict.fromkeys(parts).keys()),
    "builtins frozenset": (lambda value: [set_layout(value), *value], lambda kind, *parts: _ordered_frozenset(*parts)),
    "collections defaultdict": (
        lambda value: [value.default_factory, *_flat_items(value)],
        lambda kind, factory, *parts: kind(factory, _mapping(*parts)),
    ),
    "collections deque": (lambda value: [list(value), value.maxlen], _construct),
    "datetime timedelta": (lambda value: [value.days, value.seconds, value.microseconds], _construct),
    "numpy ndarray": (lambda value: [value.dtype.str, value.shape, value.tobytes()], _array),
}


def take_apart(value: Any, shared: Container[int], as_base: bool = False) -> tuple[str, list[Any]] | None:
    """Return the name of a value's type and its parts, or None if it doesn't cross as a copy.

    A view of an array whose id is in `shared` stays a view of it. With `as_base`, an instance of a built-in type's
    subclass crosses as an instance of that built-in type.
    """
    kind = type(value)
    name = f"{kind.__module__.partition('.')[0]} {kind.__name__}"
    if name not in _COPIED or (name == "numpy ndarray" and value.dtype.hasobject):
        base = base_of(value) if as_base else None
        return (_BASE_CONTENTS, [CONTENTS[base](value)]) if base else None
    is_view = name == "numpy ndarray" and value.size and id(value.base) in shared and type(value.base) is kind
    if is_view and value.base.flags.c_contiguous and value.base.dtype == value.dtype:
        return _VIEW, [value.base, value.ctypes.data - value.base.ctypes.data, value.shape, value.strides]
    return name, _COPIED[name][0](value)


def put_together(name: str, parts: list[Any]) -> Any:
    """Rebuild a value from what `take_apart` returned."""
    if name == _BASE_CONTENTS:
        return parts[0]
    if name == _VIEW:
        return _view(*parts)
    build = _COPIED[name][1]
    module, attribute = name.split()
    return build(getattr(import_module(module), attribute, None), *parts)


def unwrap_scalar(value: Any) -> Any:
    """Convert a NumPy scalar to a Python one, and return any other value as it is."""
    numpy = sys.modules.get("numpy")
    return value.item() if numpy and isinstance(value, numpy.generic) else value


def base_of(value: Any) -> type | None:
    """Return the built-in type that a value's class extends, if any."""
    return next((kind for kind in type(value).__mro__ if kind in CONTENTS), None)


def set_layout(items: set[Any] | frozenset[Any]) -> bytes:
    """Return what each slot of a set's hash table holds, which decides its order. This reads CPython's PySetObject."""
    filled, used, mask, table = (ctypes.c_size_t * 4).from_address(id(items) + object.__basicsize__)
    words = memoryview(ctypes.string_at(table, 2 * _WORD * (mask + 1))).cast("l")  # each slot's address and hash
    slots = bytes(map(bool, words[::2]))
    if filled == used:
        return slots
    return bytes(_DELETED if code == -1 else use for use, code in zip(slots, words[1::2], strict=True))


def refill_set(target: set[Any], slots: bytes, items: Sequence[Any]) -> None:
    """Put `items` into the slots that `set_layout` described, so that the set iterates in its original order.

    Only set methods are used, so no message can corrupt memory. Placeholders first take all used slots. Each item then
    goes to the only slot that is free on its path, which is its own.
    """
    if set_layout(target) == slots and all(map(is_, target, items)):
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


def _ordered_frozenset(slots: bytes, *items: Any) -> frozenset[Any]:
    """Build a frozenset that iterates as `items` do. It can't hold placeholders, so orders of insertion are tried."""
    import random  # slow to import, and seldom needed

    refill_set(arranged := set[Any](), slots, items)
    result, order, shuffler = frozenset(arranged), list(items), random.Random(0)
    for _ in range(1 + _MAX_SHUFFLED_ITEMS // (1 + len(items))):
        if all(map(is_, result, items)):
            break
        result = frozenset(order)
        shuffler.shuffle(order)
    return result


def error_fields(error: BaseException) -> dict[str, Any]:
    """Return an exception's public attributes, its exit code, and its cause unless the causes seem endless."""
    fields = {name: field for name, field in vars(error).items() if not name.startswith("_")}
    if isinstance(error, SystemExit):
        fields["code"] = error.code
    last = error
    for _ in range(_MAX_CAUSES):
        if last.__cause__ is None:
            return fields | {"__cause__": error.__cause__}
        last = last.__cause__
    return fields


def rebuild_error(kind: type[BaseException], args: tuple[Any, ...], fields: dict[str, Any], message: str) -> Any:
    """Make an exception from its arguments and `error_fields`, without running its class's own `__init__`."""
    error = kind.__new__(kind, *args)
    error.args = args
    if isinstance(error, SyntaxError):  # these two keep their arguments in fields of their own
        SyntaxError.__init__(error, *args)
    elif isinstance(error, StopIteration):
        StopIteration.__init__(error, *args)
    vars(error).update(fields, _message=message)
    error.__cause__ = vars(error).pop("__cause__", None)
    if isinstance(error, SystemExit):
        error.code = vars(error).pop("code", None)
    return error


def error_message(error: BaseException) -> str:
    """Return the text that a rebuilt exception had in the other process."""
    return vars(error).get("_message") or BaseException.__str__(error)
