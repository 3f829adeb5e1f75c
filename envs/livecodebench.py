"""LiveCodeBench's code generation problems (Jain et al., 2024): scripts on standard input, and LeetCode methods."""

import base64
import json
import pickle
import re
import zlib
from collections.abc import Iterator
from datetime import date
from typing import Annotated, Any

from pydantic import Field

from anchordlm.core.task import Cases, Splits, Task
from anchordlm.envs.sources import HubSet, convert_rows, load_rows
from anchordlm.rewards.sandbox.protocol import NotPlain, loads
from anchordlm.utils.errors import InputError
from anchordlm.utils.files import MAX_CHARACTERS, Record, Row

_MAX_FILE = 8 * 10**9  # characters
_TOLERANCE = 1e-6
_AS_JSON = "close(json.loads(json.dumps(result)), expected)"  # so that a tuple is as good as a list
# LeetCode has these in scope, and the starter code counts on it. Its `pow` stays Python's.
_IN_SCOPE = """\
import bisect, collections, functools, heapq, itertools, math, operator, re, string, sys
from bisect import *
from collections import *
from functools import *
from heapq import *
from itertools import *
from math import *
from string import ascii_lowercase, ascii_uppercase
from typing import *
from builtins import pow
from collections import Counter, OrderedDict
sys.setrecursionlimit(100_000)
"""


def livecodebench(
    data: str | None = None,
    release: Annotated[int, Field(ge=1, le=6)] = 6,
    since: date | None = None,
    until: date | None = None,
    public_tests_only: bool = False,
) -> Splits:
    """Load the problems of the hub's `release`, from the contests between the days `since` and `until`, inclusive.

    `public_tests_only` accepts a copy of the data from which the private tests were removed.
    """
    files = ["test.jsonl", *(f"test{n}.jsonl" for n in range(2, release + 1))]
    hub = HubSet("livecodebench/code_generation_lite", files=files)
    rows = _between(load_rows(data, hub, ["question_id"], _MAX_FILE), since, until)

    def read(row: Row) -> Task:
        task = _read_task(row)
        if row.fields.get("private_test_cases") in (None, "") and not public_tests_only:
            raise InputError(
                "The record has no private_test_cases, so an answer that only repeats its statement's examples would "
                "pass. Use the whole data set, or set env.public_tests_only=true."
            )
        return task

    expected = "a LiveCodeBench record, with question_id, question_content and public_test_cases"
    return Splits([], [], convert_rows(rows, read, expected, keep_columns=False))


def _between(rows: Iterator[Row], since: date | None, until: date | None) -> Iterator[Row]:
    for row in rows:
        day = str(row.fields.get("contest_date", ""))[:10]
        if (since or until) and not day:
            raise InputError(f"{row.where} has no contest_date for env.since and env.until to go by.")
        if str(since or "") <= day <= str(until or date.max):
            yield row


def _read_task(row: Row) -> Task:
    record = row.fields
    private = _read_tests(record.get("private_test_cases"))
    tests = _read_tests(record["public_test_cases"]) + private
    inputs, outputs = ([test[key] for test in tests] for key in ("input", "output"))
    statement, starter = record["question_content"].strip(), record.get("starter_code", "")
    if tests[0]["testtype"] == "functional":
        metadata = _decoded(record.get("metadata") or {})
        method = metadata.get("func_name") or re.findall(r"^ +def (\w+)", starter, re.MULTILINE)[0]
        arguments = [[json.loads(line) for line in text.strip().split("\n")] for text in inputs]
        cases = Cases.of(arguments, map(json.loads, outputs), f"Solution().{method}", _TOLERANCE, _AS_JSON)
        request = f"Complete this Python code, and give the whole class.\n```python\n{starter.rstrip()}\n```"
    else:
        cases, starter = Cases.of(inputs, outputs, tolerance=_TOLERANCE), ""
        request = "Write a Python program that reads standard input and prints the answer."
    kept: Record = {key: str(record[key]) for key in ("platform", "difficulty", "contest_date") if key in record}
    return Task(
        str(record["question_id"]),
        f"{statement}\n\n{request}",
        cpu_seconds=6.0,  # the publisher's limit for a test
        memory_mb=2048,
        metadata={"description": statement, "private_tests": len(private), **kept},
        starter=starter and _IN_SCOPE + starter,
        cases=cases,
    )


def _read_tests(field: Any) -> list[dict[str, str]]:
    """Decode tests from JSON, or from a pickle of JSON that is compressed and in base 64. No pickled code is run."""
    if isinstance(field, str) and field.strip() and not field.lstrip().startswith("["):
        unpacker = zlib.decompressobj()
        try:
            packed = unpacker.decompress(base64.b64decode(field), MAX_CHARACTERS)
            if unpacker.unconsumed_tail:
                raise InputError(f"The tests hold over {MAX_CHARACTERS:,} characters.")
            field = loads(packed)
        except (NotPlain, zlib.error, pickle.UnpicklingError, EOFError):
            raise InputError("private_test_cases is neither JSON nor a compressed pickle of plain text.") from None
    return list(_decoded(field or []))


def _decoded(field: Any) -> Any:
    return json.loads(field) if isinstance(field, str) else field
