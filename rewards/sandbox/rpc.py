"""Calls between the judge and an answer. Data crosses as a copy that is kept in step, any other object as a `Remote`.

Both ends run this code, since a test may hand the answer a function. The judge trusts nothing that it receives.
"""

import builtins
import copy
import io
import operator
import pickle
import re
import sys
import types
from _thread import RLock
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, redirect_stderr, redirect_stdout, suppress
from typing import Any

from . import values
from .protocol import PROJECT_ROOT, Channel, NotPlain, dumps, loads
from .sharing import SharedData, is_large

_MAX_MESSAGE_BYTES = 2**30
_KEPT_CALLS = 4
_BASES = {kind.__name__: kind for kind in (*values.CONTENTS, types.GeneratorType, re.Match)}
_TYPES = {kind.__name__: kind for kind in (*values.CONTENTS, *values.SCALARS)}
_INTERPRETER_OBJECTS = (types.FrameType, types.TracebackType, types.CodeType, types.ModuleType)
_ALLOWED_PRIVATE = [("getattr", f"__{name}__") for name in ("name", "qualname", "doc")]  # for functools.wraps
# The special methods that `Remote` simply forwards, and what each does in the process that owns the object.
FORWARDED: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("getitem", "setitem", "delitem", "neg", "pos", "invert", "index")},
    **{builtin.__name__: builtin for builtin in (abs, bool, float, format, int, repr, round, str)},
    **{builtin.__name__: builtin for builtin in (iter, len, next, reversed, getattr, setattr, delattr, callable)},
    "copy": copy.copy,
    "enter": lambda value: value.__enter__(),
    "instancecheck": lambda kind, value: isinstance(value, kind),
    "subclasscheck": lambda kind, other: issubclass(other, kind),
}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_BINARY = {name: getattr(operator, f"__{name}__") for name in (*_COMPARISONS, *_ARITHMETIC)}
# What the other requests do, which `Remote` sends from methods of its own.
_REQUESTS: dict[str, Callable[..., Any]] = {
    **FORWARDED,
    "contains": lambda target, item: item in target and not _accepts_anything(target.__contains__),
    "contents": lambda target: values.CONTENTS[values.base_of(target) or object](target),
    "deepcopy": copy.deepcopy,
    "exit": lambda target, kind, error: target.__exit__(kind, error, None),
    "hash": hash,
    "iterable": lambda target: hasattr(target, "__iter__"),
}


class ConnectionLost(BaseException):
    """The other end died or sent nonsense. The connection stays lost, so a test gains nothing by catching this."""


class Remote:
    """A stand-in for an object that lives in the other process.

    Operations on it are forwarded, except those by which an answer could declare itself right. An answer's own object
    is never asked how it compares with a test's value, or how far from it it lies. If its class extends a built-in
    type, its contents are compared in its place.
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
    """Make the method of `Remote` for one binary operator."""

    def method(self: Remote, other: Any) -> Any:
        link = self._link
        if type(other) is Remote and not (name in ("eq", "ne") and self._base and other._base):
            return link.ask("binary", self._handle, name, reflected, other)
        if (held := link.contents(self)) is not self:
            other = link.contents(other) if type(other) is Remote else other
            return _BINARY[name](other, held) if reflected else _BINARY[name](held, other)
        if link.is_judge and name in (*_COMPARISONS, "add", "sub"):
            return NotImplemented
        result = link.ask("binary", self._handle, name, reflected, other)
        # The judge takes only another opaque object, as from `vector * 2`. A number could be whatever the answer likes.
        is_opaque = type(result) is Remote and not result._base
        return result if is_opaque or not link.is_judge else NotImplemented

    return method


for _name in FORWARDED:
    setattr(Remote, f"__{_name}__", _forward(_name))
for _name in _BINARY:
    setattr(Remote, f"__{_name}__", _binary(_name, reflected=False))
for _name in _ARITHMETIC:
    setattr(Remote, f"__r{_name}__", _binary(_name, reflected=True))


class Connection:
    """One end of the connection between the judge and an answer."""

    def __init__(self, channel: Channel, is_judge: bool) -> None:
        self.channel, self.is_judge, self.lost = channel, is_judge, False
        self.exported: dict[int, Any] = {}
        self.copies_only = False  # for results that are streamed, when no request about them could be served
        self.last_result: tuple[Any, ...] = ()  # holds the result of the last call, if there was one
        self.request_count = 0
        self.before_request: list[Callable[[], None]] = []
        self._imported: dict[int, Any] = {}
        self._functions: set[int] = set()  # the imported handles that stand for plain functions
        self._shared = SharedData(is_judge)
        self._recent_arguments: deque[Any] = deque(maxlen=_KEPT_CALLS)  # kept shared, since they may come again
        # Rebuilding a set or a dict may ask for a hash. Until the message is read, neither side touches what is shared.
        self._is_reading = self._other_is_reading = False
        self._lock: Any = RLock()  # one thread at a time sends a request and waits for the reply

    def ask(self, request: str, handle: int, *details: Any) -> Any:
        """Send a request about the other side's object `handle`, and return the reply."""
        with self._lock:
            if not self._is_reading:
                for send_changes in self.before_request:
                    send_changes()
            self.request_count += 1
            self.send((request, handle, details), details[0] if request == "call" else ())
            return self.wait()

    def call(self, handle: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call a function of the other side's as if it were here, so that a test can capture what it prints."""
        given = (*args, *kwargs.values())
        captured = (sys.stdout is not sys.__stdout__, sys.stderr is not sys.__stderr__)
        result, same_as, error, printed, printed_errors = self.ask("call", handle, given, tuple(kwargs), *captured)
        if printed:
            sys.stdout.write(printed)
        if printed_errors:
            sys.stderr.write(printed_errors)
        if error is not None:
            raise error
        self.last_result = (result if same_as is None else given[same_as],)
        return self.last_result[0]

    def contents(self, remote: Remote) -> Any:
        """Fetch the contents of an instance of a built-in type's subclass. Any other `Remote` is returned as is."""
        held = self.ask("contents", remote._handle) if remote._base in values.CONTENTS else remote
        return held if type(held) is remote._base else remote

    def send(self, message: Any, arguments: Sequence[Any] = (), shares: bool = True) -> None:
        if shares and not (self.copies_only or self._is_reading or self._other_is_reading):
            update, names_shared, has_frozenset = self._shared.update_for(message[2], arguments)
            data = self._pack((message, update, False), names_shared, has_frozenset)
            if update:
                self._shared.sent(update)
        else:
            data = self._pack((message, None, self._is_reading))
        try:
            self.channel.send(data)
        except OSError:
            self.lost = True
            raise ConnectionLost from None

    def receive(self) -> bytes:
        if not self.lost:
            try:
                return self.channel.receive(_MAX_MESSAGE_BYTES)
            except (OSError, EOFError):
                pass
        self.lost = True
        raise ConnectionLost

    def wait(self) -> Any:
        """Wait for the reply to this side's request, and serve the requests that come before it."""
        with self._lock:
            while True:
                request, handle, details = self._unpack(self.receive())
                if request == "return":
                    return details
                if request == "raise":
                    raise details
                self.reply(self._serve_unlocked, request, handle, *details)

    def _serve_unlocked(self, *request: Any) -> Any:
        """Serve a request with the lock released, since serving it may start threads that send their own."""
        held = self._lock._release_save()  # as `threading.Condition` does
        try:
            return self._serve(*request)
        finally:
            self._lock._acquire_restore(held)

    def reply(self, function: Callable[..., Any], *args: Any) -> None:
        """Call a function, and send its result or its exception to the other side."""
        try:
            self.send(("return", 0, function(*args)))
        except ConnectionLost:
            raise
        except BaseException as error:
            error.__traceback__ = error.__context__ = None  # frees what a program that ran out of memory holds
            self.send(("raise", 0, error), shares=not isinstance(error, MemoryError))

    def _serve(self, request: str, handle: int, *details: Any) -> Any:
        """Do what the other side asks with the object that was exported under `handle`."""
        target = self.exported[handle]
        if self.is_judge:
            _check_allowed(request, details)
        match request:
            case "call":
                return self._call(target, *details)
            case "binary":
                name, reflected, other = details
                if name in ("eq", "ne") and _accepts_anything(lambda probe: target == probe):
                    return (target is other) == (name == "eq")
                return _BINARY[name](other, target) if reflected else _BINARY[name](target, other)
            case "setattr" if isinstance(target, type) and not self.is_judge:
                return setattr(target, details[0], self._as_method(details[1]))
            case "await":
                import asyncio  # slow to import, and seldom needed

                return asyncio.run(target)
        return _REQUESTS[request](target, *details)

    def _as_method(self, value: Any) -> Any:
        """Wrap a test's function that is set on a class, so that it is given `self` as a real function is."""
        is_function = type(value) is Remote and value._handle in self._functions
        return (lambda *args, **kwargs: value(*args, **kwargs)) if is_function else value

    def _call(
        self, function: Any, given: Sequence[Any], keywords: Sequence[str], captures_stdout: bool, captures_stderr: bool
    ) -> tuple[Any, ...]:
        """Call a function for the other side, and return what `call` unpacks."""
        if captures_stdout or captures_stderr:
            with (
                redirect_stdout(io.StringIO()) if captures_stdout else nullcontext() as out,
                redirect_stderr(io.StringIO()) if captures_stderr else nullcontext() as err,
            ):
                outcome = self._call(function, given, keywords, False, False)[:3]
            return *outcome, out and out.getvalue(), err and err.getvalue()
        if not self.is_judge:
            self._recent_arguments.append(tuple(filter(is_large, given)))
        first_keyword = len(given) - len(keywords)
        result = error = None
        try:
            named = dict(zip(keywords, given[first_keyword:], strict=True)) if keywords else {}
            result = function(*given[:first_keyword], **named)
        except (Exception, SystemExit) as raised:
            error = raised.with_traceback(None)
            error.__context__ = None  # frees what a program that ran out of memory holds
        if isinstance(error, MemoryError):
            raise error
        if type(result) not in values.SCALARS:
            for index, value in enumerate(given):
                if value is result:
                    return None, index, None, None, None
        return result, None, error, None, None

    def _pack(self, value: Any, names_shared: bool = False, has_frozenset: bool = False) -> bytes:
        try:
            if not has_frozenset:
                return dumps((True, value), self._shared.keys if names_shared else None)
        except (NotPlain, RecursionError):
            pass
        return dumps((False, self._encode(value)))

    def _unpack(self, data: bytes) -> Any:
        was_reading, self._is_reading = self._is_reading, True
        try:
            is_plain, value = loads(data, self._shared.objects)
            message, update, other_is_reading = value if is_plain else self._decode(value)
            if update:
                self._shared.received(update)
            self._other_is_reading = other_is_reading
            return message
        except MemoryError:
            raise
        except Exception:
            self.lost = True
            raise ConnectionLost from None
        finally:
            self._is_reading = was_reading

    def _encode(self, whole: Any) -> list[Any]:
        """Encode a value as a flat list of nodes, so that any depth can be handled.

        A copy comes after its parts, and a part that occurs again is named by its place in the list.
        """
        nodes: list[Any] = []
        places: dict[int, tuple[Any, int | None]] = {}  # by id; a copy has no place until its parts are done
        pending: list[tuple[Any, Any]] = [(whole, None)]
        while pending:
            value, node = pending.pop()
            if node:
                places[id(value)] = value, len(nodes)
            elif id(value) in self._shared.keys:
                node = ("shared", self._shared.keys[id(value)])
            elif type(value := values.unwrap_scalar(value)) in values.SCALARS:
                node = value
            elif id(value) in places:
                node = self._encode_object(value) if (place := places[id(value)][1]) is None else ("again", place)
            elif copy := values.take_apart(value, self._shared.keys, self.copies_only):
                places[id(value)] = value, None
                pending += [(value, ("copy", copy[0], len(copy[1]))), *((part, None) for part in reversed(copy[1]))]
                continue
            else:
                node = self._encode_object(value)
            nodes.append(node)
        return nodes

    def _encode_object(self, value: Any) -> Any:
        """Encode a value that doesn't cross as a copy, as a tuple whose first item names its kind."""
        if type(value) is Remote:
            return ("yours", value._handle)
        if isinstance(value, BaseException):
            return ("error", *map(self._encode, (type(value), value.args, values.error_fields(value))), str(value))
        if isinstance(value, type) and issubclass(value, BaseException):
            if "_handle" in vars(value):
                return ("yours", vars(value)["_handle"])
            parent = next((base for base in value.__bases__ if issubclass(base, BaseException)), None)
            return ("error type", self._export(value), value.__module__, value.__name__, self._encode(parent))
        if isinstance(value, type) and _TYPES.get(value.__name__) is value:
            return ("type", value.__name__)
        if self.copies_only:
            return ("object",)
        if isinstance(value, types.CoroutineType):
            return ("coroutine", self._export(value))
        if self.is_judge:
            if isinstance(value, _INTERPRETER_OBJECTS):
                raise TypeError(f"A test can't hand an answer a {type(value).__name__}.")
            if not isinstance(value, Iterator) and isinstance(getattr(value, "__self__", builtins), types.ModuleType):
                with suppress(Exception):  # what the test itself defines can't be pickled
                    _Pickler(data := io.BytesIO()).dump(value)
                    return ("pickle", data.getvalue())
        return ("mine", self._export(value), (values.base_of(value) or type(value)).__name__)

    def _decode(self, nodes: list[Any]) -> Any:
        made: list[Any] = []
        stack: list[Any] = []
        for node in nodes:
            match node:
                case ("copy", name, int(count)) if 0 <= count <= len(stack):
                    value = values.put_together(name, stack[len(stack) - count :])
                    del stack[len(stack) - count :]
                case ("again", int(place)):
                    value = made[place]
                case ("shared", int(key)):
                    value = self._shared.objects[key]
                case _:
                    value = node if type(node) in values.SCALARS else self._decode_object(node)
            made.append(value)
            stack.append(value)
        return stack.pop()

    def _decode_object(self, node: Any) -> Any:
        match node:
            case ("mine", int(handle), base):
                if base == "function":
                    self._functions.add(handle)
                return self._imported.setdefault(handle, Remote(self, handle, _BASES.get(base)))
            case ("yours", handle):
                return self.exported[handle]
            case ("object",):
                return object()
            case ("type", name):
                return _TYPES[name]
            case ("coroutine", int(handle)):
                return self._awaited(handle)
            case ("pickle", data) if not self.is_judge:
                return pickle.loads(data)
            case ("error type", int(handle), module, name, parent):
                return self._error_type(handle, module, name, parent)
            case ("error", kind, args, fields, str(message)) if issubclass(kind := self._decode(kind), BaseException):
                return values.rebuild_error(kind, self._decode(args), self._decode(fields), message)
        raise ValueError

    def _error_type(self, handle: int, module: str, name: str, parent: list[Any]) -> type:
        """Return this side's exception class of that name, or else a stand-in with the same parent."""
        known = getattr(sys.modules.get(module), "__dict__", {}).get(name) if module != "answer" else None
        if isinstance(known, type) and issubclass(known, BaseException) and not _controls_test_runner(known):
            return known
        if handle not in self._imported:
            members = {"__str__": values.error_message, "_handle": handle}
            self._imported[handle] = type(name, (self._decode(parent),), members)
        return self._imported[handle]

    def _export(self, value: Any) -> int:
        handle = id(value)
        self.exported[handle] = value
        return handle

    async def _awaited(self, handle: int) -> Any:
        return self.ask("await", handle)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Refuse what a test file defines. It would be pickled by a name that the answer can't import."""
        module = sys.modules.get(value.__module__) if isinstance(value, type | types.FunctionType) else None
        if str(getattr(module, "__file__", "")).startswith(f"{PROJECT_ROOT}/"):
            raise pickle.PicklingError
        return NotImplemented


def _check_allowed(request: str, details: tuple[Any, ...]) -> None:
    """Refuse a request by which an answer could look inside a test's object."""
    is_private = request.endswith("attr") and (type(details[0]) is not str or details[0][:1] == "_")
    if is_private and (request, details[0]) not in _ALLOWED_PRIVATE:
        raise AttributeError("An answer can use only the public attributes of a test's object.")
    if request.endswith("copy"):
        raise TypeError("An answer can't copy a test's object.")


def _controls_test_runner(kind: type) -> bool:
    """Return whether an answer could call off its own test by raising this, as with `unittest.SkipTest`."""
    return any(base.__module__.partition(".")[0] in ("unittest", "_pytest") for base in kind.__mro__)


def _accepts_anything(test: Callable[[Any], Any]) -> bool:
    """Return whether a predicate is true of a new object that it can know nothing about."""
    try:
        return bool(test(object()))
    except Exception:
        return False
