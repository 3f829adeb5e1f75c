"""Messages between processes. They hold built-in data only, so reading one never runs code."""

import io
import os
import pickle
from typing import Any, NoReturn

_HEADER = 8


class NotPlain(Exception):
    """The value holds something besides None, bools, ints, floats, text, bytes and the built-in containers."""


class _Writer(pickle.Pickler):
    def reducer_override(self, value: Any) -> NoReturn:  # pickle asks only about types that it has no opcode for
        raise NotPlain


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise NotPlain


def dumps(value: Any) -> bytes:
    buffer = io.BytesIO()
    _Writer(buffer, protocol=5).dump(value)
    return buffer.getvalue()


def loads(data: bytes) -> Any:
    return _Reader(io.BytesIO(data)).load()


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
