"""Messages between processes. They hold built-in data only, so reading one never runs code."""

import io
import os
import pickle
from collections.abc import Mapping
from typing import Any, NoReturn

_HEADER = 8


class NotPlain(Exception):
    """The value holds something besides None, bools, ints, floats, text, bytes and the built-in containers."""


class _Writer(pickle.Pickler):
    def reducer_override(self, value: Any) -> NoReturn:  # pickle asks only about types that it has no opcode for
        raise NotPlain


class _SharingWriter(_Writer):
    keys: Mapping[int, int]

    def persistent_id(self, value: Any) -> int | None:
        return self.keys.get(id(value))


class _Reader(pickle.Unpickler):
    objects: Mapping[int, Any]

    def find_class(self, module: str, name: str) -> NoReturn:
        raise NotPlain

    def persistent_load(self, key: int) -> Any:
        if key not in self.objects:
            raise NotPlain
        return self.objects[key]


def dumps(value: Any, keys: Mapping[int, int] | None = None) -> bytes:
    """Serialize plain data. An object whose id is in `keys` is written as its key."""
    buffer = io.BytesIO()
    if keys:
        writer = _SharingWriter(buffer, protocol=5)
        writer.keys = keys
        writer.dump(value)
    else:
        _Writer(buffer, protocol=5).dump(value)
    return buffer.getvalue()


def loads(data: bytes, objects: Mapping[int, Any] | None = None) -> Any:
    """Read what `dumps` wrote. A key stands for that one of `objects`."""
    reader = _Reader(io.BytesIO(data))
    reader.objects = objects or {}
    return reader.load()


class Channel:
    """Byte strings, each sent after its length. The descriptors stay the caller's to close."""

    def __init__(self, reading: int, writing: int) -> None:
        self._reader, self._writing = io.BufferedReader(io.FileIO(reading, closefd=False), 2**16), writing

    def send(self, data: bytes) -> None:
        rest = memoryview(len(data).to_bytes(_HEADER) + data)
        while rest:
            rest = rest[os.write(self._writing, rest) :]

    def receive(self, limit: int = 2**40) -> bytes:
        header = self._reader.read(_HEADER)
        size = int.from_bytes(header)
        if len(header) < _HEADER or size > limit or len(data := self._reader.read(size)) < size:
            raise EOFError
        return data
