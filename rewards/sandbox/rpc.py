"""Calls between the judge and an answer. Data crosses as a copy that is kept in step, any other object as a `Remote`.

Both ends run this code, since a test may hand the answer a function. The judge believes nothing that it is sent.
"""

import builtins
import io
import pickle
import re
import sys
import types
from _thread import RLock
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, redirect_stderr, redirect_stdout, suppress
from copy import deepcopy
from typing import Any

from . import values
from .modules import ROOT
from .remote import BINARY, FORWARDED, Remote
from .sharing import SharedData, is_large
from .wire import Channel, NotPlain, dumps, loads

_MAX_MESSAGE = 2**30
_MAX_CAUSES = 20
_KEPT_CALLS = 4
_BASES = {kind.__name__: kind for kind in (*values.CONTENTS, types.GeneratorType, re.Match)}
_TYPES = {kind.__name__: kind for kind in (*values.CONTENTS, *values.SCALARS)}
_INNARDS = (types.FrameType, types.TracebackType, types.CodeType, types.ModuleType)
_LABELS = [("getattr", f"__{name}__") for name in ("name", "qualname", "doc")]  # for functools.wraps


class Lost(BaseException):
    """The other end died or sent nonsense. It stays lost, so a test that catches this gains nothing."""


class Connection:
    def __init__(self, channel: Channel, is_judge: bool) -> None:
        self.channel, self.is_judge, self.lost = channel, is_judge, False
        self.exported: dict[int, Any] = {}
        self.copies_only = False  # for results that are sent ahead, when no question could be answered
        self.last_result: tuple[Any, ...] = ()  # of the last call, if there was one
        self.asked = 0  # requests so far
        self.before_request: list[Callable[[], None]] = []
        self._imported: dict[int, Any] = {}
        self._functions: set[int] = set()  # the handles among those that stand for plain functions
        self._shared = SharedData(is_judge)
        self._kept: deque[Any] = deque(maxlen=_KEPT_CALLS)  # the latest calls' large arguments may come again
        # Rebuilding a set or a dict may ask for a hash. Until the message is read, neither side touches what is shared.
        self._is_reading = self._other_is_reading = False
        self._turn: Any = RLock()  # one thread at a time speaks, and waits for its reply

    def ask(self, request: str, handle: int, *details: Any) -> Any:
        with self._turn:
            if not self._is_reading:
                for send_changes in self.before_request:
                    send_changes()
            self.asked += 1
            self.send((request, handle, details), details[0] if request == "call" else ())
            return self.wait()

    def call(self, handle: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call as if the function were here: a test that captures printing gets it."""
        given = (*args, *kwargs.values())
        captured = (sys.stdout is not sys.__stdout__, sys.stderr is not sys.__stderr__)
        result, same_as, error, printed, complaint = self.ask("call", handle, given, tuple(kwargs), *captured)
        if printed:
            sys.stdout.write(printed)
        if complaint:
            sys.stderr.write(complaint)
        if error is not None:
            raise error
        self.last_result = (result if same_as is None else given[same_as],)
        return self.last_result[0]

    def contents(self, remote: Remote) -> Any:
        """What an instance of a built-in type's subclass holds. Any other object stands for itself."""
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
            raise Lost from None

    def receive(self) -> bytes:
        if not self.lost:
            with suppress(OSError, EOFError):
                return self.channel.receive(_MAX_MESSAGE)
        self.lost = True
        raise Lost

    def wait(self) -> Any:
        """The reply to our request. Requests that come before it are served."""
        with self._turn:
            while True:
                request, handle, details = self._unpack(self.receive())
                if request == "return":
                    return details
                if request == "raise":
                    raise details
                self.reply(self._serve_out_of_turn, request, handle, *details)

    def _serve_out_of_turn(self, *request: Any) -> Any:
        """What is called may start threads that ask in their turn."""
        held = self._turn._release_save()  # as `threading.Condition` does
        try:
            return self._serve(*request)
        finally:
            self._turn._acquire_restore(held)

    def reply(self, function: Callable[..., Any], *args: Any) -> None:
        try:
            self.send(("return", 0, function(*args)))
        except Lost:
            raise
        except BaseException as error:
            error.__traceback__ = error.__context__ = None  # frees what a program that ran out of memory holds
            self.send(("raise", 0, error), shares=not isinstance(error, MemoryError))

    def _serve(self, request: str, handle: int, *details: Any) -> Any:
        target = self.exported[handle]
        is_private = request.endswith("attr") and (type(details[0]) is not str or details[0][:1] == "_")
        if self.is_judge and is_private and (request, details[0]) not in _LABELS:
            raise AttributeError("An answer can use only the public attributes of a test's object.")
        if self.is_judge and request.endswith("copy"):
            raise TypeError("An answer can't copy a test's object.")
        match request:
            case "call":
                return self._call(target, *details)
            case "binary":
                name, reflected, other = details
                if name in ("eq", "ne") and _indiscriminate(lambda probe: target == probe):
                    return (target is other) == (name == "eq")
                return BINARY[name](other, target) if reflected else BINARY[name](target, other)
            case "setattr" if isinstance(target, type) and not self.is_judge:
                return setattr(target, details[0], self._as_method(details[1]))
            case "contains":
                return details[0] in target and not _indiscriminate(target.__contains__)
            case "contents":
                return values.CONTENTS[values.base_of(target) or object](target)
            case "iterable":
                return hasattr(target, "__iter__")
            case "deepcopy":
                return deepcopy(target)
            case "hash":
                return hash(target)
            case "exit":
                return target.__exit__(*details, None)
            case "await":
                import asyncio  # slow to import, and seldom needed

                return asyncio.run(target)
        return FORWARDED[request](target, *details)

    def _as_method(self, value: Any) -> Any:
        """A test's function that is put on a class must be given `self`, as a real function would be."""
        is_function = type(value) is Remote and value._handle in self._functions
        return (lambda *args, **kwargs: value(*args, **kwargs)) if is_function else value

    def _call(
        self, function: Any, given: tuple[Any, ...], keywords: tuple[str, ...], keep_out: bool, keep_err: bool
    ) -> tuple[Any, ...]:
        if not self.is_judge:
            self._kept.append(tuple(filter(is_large, given)))
        first_keyword = len(given) - len(keywords)
        result = error = None
        with (
            redirect_stdout(io.StringIO()) if keep_out else nullcontext() as out,
            redirect_stderr(io.StringIO()) if keep_err else nullcontext() as err,
        ):
            try:
                result = function(*given[:first_keyword], **dict(zip(keywords, given[first_keyword:], strict=True)))
            except (Exception, SystemExit) as raised:
                error = raised.with_traceback(None)
                error.__context__ = None  # frees what a program that ran out of memory holds
        if isinstance(error, MemoryError):
            raise error
        same = (index for index, value in enumerate(given) if value is result and type(value) not in values.SCALARS)
        same_as = next(same, None)
        return result if same_as is None else None, same_as, error, out and out.getvalue(), err and err.getvalue()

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
            raise Lost from None
        finally:
            self._is_reading = was_reading

    def _encode(self, whole: Any) -> list[Any]:
        """Flat, so that depth doesn't matter: each copy follows its parts. A part that recurs is named by its place."""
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
        """A tuple that starts with what it stands for."""
        if type(value) is Remote:
            return ("yours", value._handle)
        if isinstance(value, BaseException):
            return ("error", *map(self._encode, (type(value), value.args, _fields(value))), str(value))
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
            if isinstance(value, _INNARDS):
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
                known = getattr(sys.modules.get(module), "__dict__", {}).get(name) if module != "answer" else None
                if isinstance(known, type) and issubclass(known, BaseException) and not _steers_a_runner(known):
                    return known
                if handle not in self._imported:
                    self._imported[handle] = type(
                        name, (self._decode(parent),), {"__str__": _message, "_handle": handle}
                    )
                return self._imported[handle]
            case ("error", kind, args, fields, str(message)) if issubclass(kind := self._decode(kind), BaseException):
                error = kind.__new__(kind, *self._decode(args))
                error.args = self._decode(args)
                if isinstance(error, SyntaxError):  # these two keep their arguments in fields of their own
                    SyntaxError.__init__(error, *error.args)
                elif isinstance(error, StopIteration):
                    StopIteration.__init__(error, *error.args)
                vars(error).update(self._decode(fields), _message=message)
                error.__cause__ = vars(error).pop("__cause__", None)
                if isinstance(error, SystemExit):
                    error.code = vars(error).pop("code", None)
                return error
        raise ValueError

    def _export(self, value: Any) -> int:
        handle = id(value)
        self.exported[handle] = value
        return handle

    async def _awaited(self, handle: int) -> Any:
        return self.ask("await", handle)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """What a test file defines would be pickled by its name, which the answer can't import."""
        module = sys.modules.get(value.__module__) if isinstance(value, type | types.FunctionType) else None
        if str(getattr(module, "__file__", "")).startswith(f"{ROOT}/"):
            raise pickle.PicklingError
        return NotImplemented


def _fields(error: BaseException) -> dict[str, Any]:
    """Its public attributes, its exit code, and its cause, unless the chain of those seems to have no end."""
    fields = {name: field for name, field in vars(error).items() if not name.startswith("_")}
    if isinstance(error, SystemExit):
        fields["code"] = error.code
    last = error
    for _ in range(_MAX_CAUSES):
        if last.__cause__ is None:
            return fields | {"__cause__": error.__cause__}
        last = last.__cause__
    return fields


def _message(error: BaseException) -> str:
    return vars(error).get("_message") or BaseException.__str__(error)


def _steers_a_runner(kind: type) -> bool:
    """By raising the real `unittest.SkipTest`, say, an answer could call off its own test."""
    return any(base.__module__.partition(".")[0] in ("unittest", "_pytest") for base in kind.__mro__)


def _indiscriminate(test: Callable[[Any], Any]) -> bool:
    """Whether it says yes to an object that it can know nothing of."""
    try:
        return bool(test(object()))
    except Exception:
        return False
