"""Values that cross between processes as copies: plain data, and the standard types that are made of it.

The judge rebuilds each from its parts with the real type, so no method of the answer's comes along.
"""

import collections
import sys
from collections.abc import Callable, Container
from importlib import import_module
from typing import Any

from . import sets

SCALARS = frozenset({type(None), bool, int, float, str, bytes})
# What a subclass really holds, read by the base type's own method, whatever the subclass overrides.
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


def _items(value: Any) -> list[Any]:
    return [part for pair in value.items() for part in pair]


def _mapping(*parts: Any) -> dict[Any, Any]:
    return dict(zip(parts[::2], parts[1::2], strict=True))


def _bounds(value: Any) -> list[Any]:
    return [value.start, value.stop, value.step]


def _construct(kind: Any, *parts: Any) -> Any:
    return kind(*parts)


def _parse(kind: Any, text: str) -> Any:
    return kind.fromisoformat(text)


def _array(kind: Any, dtype: str, shape: tuple[int, ...], data: bytes) -> Any:
    return import_module("numpy").frombuffer(data, dtype).reshape(shape).copy()


def _view(base: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    numpy = import_module("numpy")
    if type(base) is not numpy.ndarray or base.dtype.hasobject:  # numbers must never be read as addresses
        raise TypeError
    return numpy.ndarray(shape, base.dtype, numpy.ascontiguousarray(base), offset, strides)


_HELD, _VIEW = "held", "view"
# By module and name: how to take a value apart, and how to put it together again, given its type.
_COPIED: dict[str, tuple[Callable[[Any], Any], Callable[..., Any]]] = {
    **dict.fromkeys(["builtins list", "builtins tuple", "builtins set"], (list, lambda kind, *parts: kind(parts))),
    **dict.fromkeys(
        ["builtins dict", "collections Counter", "collections OrderedDict"],
        (_items, lambda kind, *parts: kind(_mapping(*parts))),
    ),
    **dict.fromkeys(["builtins range", "builtins slice"], (_bounds, _construct)),
    **dict.fromkeys(
        ["decimal Decimal", "fractions Fraction", "pathlib PosixPath", "pathlib PurePosixPath", "uuid UUID"],
        (lambda value: [str(value)], _construct),
    ),
    **dict.fromkeys(
        ["datetime date", "datetime datetime", "datetime time"], (lambda value: [value.isoformat()], _parse)
    ),
    "array array": (lambda value: [value.typecode, value.tobytes()], _construct),
    "builtins bytearray": (lambda value: [bytes(value)], _construct),
    "builtins complex": (lambda value: [value.real, value.imag], _construct),
    "builtins dict_items": (lambda value: _items(value.mapping), lambda kind, *parts: _mapping(*parts).items()),
    "builtins dict_keys": (list, lambda kind, *parts: dict.fromkeys(parts).keys()),
    "builtins frozenset": (lambda value: [sets.layout(value), *value], lambda kind, *parts: sets.frozen(*parts)),
    "collections defaultdict": (
        lambda value: [value.default_factory, *_items(value)],
        lambda kind, factory, *parts: kind(factory, _mapping(*parts)),
    ),
    "collections deque": (lambda value: [list(value), value.maxlen], _construct),
    "datetime timedelta": (lambda value: [value.days, value.seconds, value.microseconds], _construct),
    "numpy ndarray": (lambda value: [value.dtype.str, value.shape, value.tobytes()], _array),
}


def take_apart(value: Any, shared: Container[int], as_base: bool = False) -> tuple[str, list[Any]] | None:
    """The name of its type, and its parts. None if it doesn't travel as a copy.

    A view of an array whose id is in `shared` stays a view of it. With `as_base`, an instance of a built-in type's
    subclass travels as what it holds.
    """
    kind = type(value)
    name = f"{kind.__module__.partition('.')[0]} {kind.__name__}"
    if name not in _COPIED or (name == "numpy ndarray" and value.dtype.hasobject):
        base = base_of(value) if as_base else None
        return (_HELD, [CONTENTS[base](value)]) if base else None
    is_view = name == "numpy ndarray" and value.size and id(value.base) in shared and type(value.base) is kind
    if is_view and value.base.flags.c_contiguous and value.base.dtype == value.dtype:
        return _VIEW, [value.base, value.ctypes.data - value.base.ctypes.data, value.shape, value.strides]
    return name, _COPIED[name][0](value)


def put_together(name: str, parts: list[Any]) -> Any:
    if name == _HELD:
        return parts[0]
    if name == _VIEW:
        return _view(*parts)
    build = _COPIED[name][1]
    module, attribute = name.split()
    return build(getattr(import_module(module), attribute, None), *parts)


def unwrap_scalar(value: Any) -> Any:
    """A NumPy scalar becomes the Python one."""
    numpy = sys.modules.get("numpy")
    return value.item() if numpy and isinstance(value, numpy.generic) else value


def base_of(value: Any) -> type | None:
    """The built-in type that its class extends, if any."""
    return next((kind for kind in type(value).__mro__ if kind in CONTENTS), None)
