"""A stand-in for an object that lives in the other process."""

import copy
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .rpc import Connection

# What each request does in the process that owns the object.
FORWARDED: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("getitem", "setitem", "delitem", "neg", "pos", "invert", "index")},
    **{
        builtin.__name__: builtin
        for builtin in (abs, bool, float, format, int, iter, len, next, repr, reversed, round, str)
    },
    **{builtin.__name__: builtin for builtin in (getattr, setattr, delattr)},
    "callable": callable,
    "copy": copy.copy,
    "enter": lambda value: value.__enter__(),
    "instancecheck": lambda kind, value: isinstance(value, kind),
    "subclasscheck": lambda kind, other: issubclass(other, kind),
}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
BINARY = {name: getattr(operator, f"__{name}__") for name in (*_COMPARISONS, *_ARITHMETIC)}


class Remote:
    """Uses of it are forwarded, except those by which an answer could declare itself right.

    An answer's own object is never asked how it compares with a test's value, or how far from it it lies. If its class
    extends a built-in type, what it holds is compared in its place.
    """

    __slots__ = ("_base", "_handle", "_link")
    _base: type | None
    _handle: int
    _link: "Connection"

    def __init__(self, link: "Connection", handle: int, base: type | None) -> None:
        for name, value in (("_link", link), ("_handle", handle), ("_base", base)):
            object.__setattr__(self, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._base or Remote

    @property
    def __doc__(self) -> Any:  # type: ignore[override]
        return self._link.ask("getattr", self._handle, "__doc__")

    def __deepcopy__(self, memo: object) -> Any:
        return self._link.ask("deepcopy", self._handle)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._link.call(self._handle, args, kwargs)

    def __hash__(self) -> int:
        held = self._link.contents(self)
        return self._link.ask("hash", self._handle) if held is self else hash(held)

    def __contains__(self, item: Any) -> bool:
        if (held := self._link.contents(self)) is not self:
            return item in held
        if self._link.ask("iterable", self._handle):
            return any(member is item or member == item for member in self)
        return self._link.ask("contains", self._handle, item) is True

    def __exit__(self, kind: Any, error: Any, trace: Any) -> bool:
        swallowed = self._link.ask("exit", self._handle, kind, error)
        return bool(swallowed) and not isinstance(error, AssertionError)


def _forward(name: str) -> Callable[..., Any]:
    return lambda self, *args: self._link.ask(name, self._handle, *args)


def _binary(name: str, reflected: bool) -> Callable[[Remote, Any], Any]:
    def method(self: Remote, other: Any) -> Any:
        link = self._link
        if type(other) is Remote and not (name in ("eq", "ne") and self._base and other._base):
            return link.ask("binary", self._handle, name, reflected, other)
        if (held := link.contents(self)) is not self:
            other = link.contents(other) if type(other) is Remote else other
            return BINARY[name](other, held) if reflected else BINARY[name](held, other)
        if link.is_judge and name in (*_COMPARISONS, "add", "sub"):
            return NotImplemented
        result = link.ask("binary", self._handle, name, reflected, other)
        # `vector * 2` is another object. A number could be anything that the answer likes.
        return result if not link.is_judge or (type(result) is Remote and not result._base) else NotImplemented

    return method


for _name in FORWARDED:
    setattr(Remote, f"__{_name}__", _forward(_name))
for _name in BINARY:
    setattr(Remote, f"__{_name}__", _binary(_name, reflected=False))
for _name in _ARITHMETIC:
    setattr(Remote, f"__r{_name}__", _binary(_name, reflected=True))
