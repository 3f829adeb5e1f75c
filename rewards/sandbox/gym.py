"""Generate and score reasoning-gym's items inside the sandbox. Only the servers for that library load this module.

Scoring happens here because some scorers evaluate the reply. Generating happens here because some kinds depend on the
order of sets, and the sandbox fixes Python's hash seed.
"""

import ast
import datetime
import json
import pickle
import random
import re
import sys
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from enum import Enum
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import sympy
from reasoning_gym.arithmetic import time_intervals
from reasoning_gym.factory import DATASETS
from sympy.core import random as sympy_random
from sympy.parsing import sympy_parser

# Where the kinds with no stored answer keep one right answer in their metadata.
_EXAMPLE_KEYS = ("example_answer", "example_correct_answer", "possible_answer")
_DATA_NODES = (ast.Expression, ast.Constant, ast.List, ast.Tuple, ast.Set, ast.Dict, ast.Subscript, ast.Slice, ast.Load)
_FORMULA_NODES = (ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Call, ast.Name)
_OPERATORS = (ast.operator, ast.unaryop, ast.boolop, ast.cmpop)
# The functions that a formula may call, besides SymPy's classes such as `sin`.
_FUNCTIONS = (abs, pow, round, sympy.sqrt, sympy.cbrt, sympy.root, sympy.real_root)
_NAME_OR_NUMBER = re.compile(r"'[\w.+-]+'")
_TODAY = datetime.datetime(2025, 1, 1)


def generate(kind: str, config: Any, indices: range, non_answer: str) -> list[dict[str, Any]]:
    """Return the items at these indices as plain data. An item that can't be used has only a `fault`."""
    _fix_todays_date()
    dataset, items = _dataset(kind, replace(config, size=indices.stop)), []
    for index in indices:
        for seed in (random.seed, np.random.seed, sympy_random.seed):  # some kinds draw from the global generators
            seed((config.seed + index) % 2**32)
        try:
            entry = dataset[index]
        except MemoryError:
            raise
        except Exception as error:
            items.append({"fault": f"the generator raises {error!r:.100}"})
        else:
            items.append(_checked(dataset, entry, non_answer))
    return items


def score(kind: str, config: Any, entry: bytes, answer: str) -> float:
    """Return the library's score of an answer to a pickled item."""
    dataset = _dataset(kind, config)
    for module in (sys.modules[dataset.score_answer.__module__], sympy_parser):
        vars(module)["eval"] = _evaluate
    return float(dataset.score_answer(answer, pickle.loads(entry)))


def _dataset(kind: str, config: Any) -> Any:
    return DATASETS[kind][0](config=config)


def _checked(dataset: Any, entry: dict[str, Any], non_answer: str) -> dict[str, Any]:
    """Try the scorer on an item's own answer and on a non-answer, and return the item or its fault."""

    def passes(answer: str) -> bool:
        try:
            return bool(dataset.score_answer(answer.strip(), deepcopy(entry)) == 1)
        except MemoryError:
            raise
        except Exception:
            return False

    answer = entry["answer"]
    if passes(non_answer):
        return {"fault": f"the scorer gives full marks to the reply {non_answer!r}"}
    if answer is None:
        examples = (entry["metadata"][key] for key in _EXAMPLE_KEYS if entry["metadata"].get(key))
        answer = next(filter(passes, (each if isinstance(each, str) else json.dumps(each) for each in examples)), None)
    elif not passes(answer := str(answer)):
        return {"fault": "the scorer rejects the stored answer"}
    parts = {"question": entry["question"], "answer": answer and answer.strip(), "metadata": entry["metadata"]}
    return {**_plain(parts), "entry": pickle.dumps(entry)}


def _plain(value: Any) -> Any:
    """Convert a value to JSON's types. An object of any other type becomes its text."""
    if isinstance(value, Enum):
        return _plain(value.value)
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, Mapping):
        return {str(_plain(key)): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, set | frozenset):
        return sorted(map(_plain, value), key=repr)
    if value is None or type(value) in (bool, int, float):
        return value
    return re.sub(r" at 0x[0-9a-f]+>", ">", str(value))


def _evaluate(source: str, global_names: dict[str, Any] | None = None, local_names: Any = None) -> Any:
    """Stand in for `eval` in a scorer. It evaluates data and formulas, and raises on any other code.

    The scorer and the reply share a process, so a reply that could run any code could also report any score.
    """
    tree = ast.parse(source.lstrip(" \t"), mode="eval")
    names, used = {**(global_names or {}), **(local_names or {})}, {}
    nodes = list(ast.walk(tree))
    has_calls = any(isinstance(node, ast.Call) for node in nodes)
    for node in nodes:
        if not isinstance(node, _DATA_NODES + _FORMULA_NODES + _OPERATORS):
            raise ValueError(f"{type(node).__name__} isn't part of a formula")
        if isinstance(node, ast.Name):
            used[node.id] = names.get(node.id)
            if not _is_mathematical(used[node.id]):
                raise NameError(node.id)
        # SymPy's parser writes Symbol('x') and Float('1.5'). Other text could end up in code that SymPy generates.
        is_text = isinstance(node, ast.Constant) and isinstance(node.value, str | bytes)
        if is_text and has_calls and not _NAME_OR_NUMBER.fullmatch(ast.unparse(node)):
            raise ValueError("text isn't part of a formula")
    return eval(compile(tree, "<reply>", "eval"), {"__builtins__": {}}, used)


def _is_mathematical(value: Any) -> bool:
    if isinstance(value, type):
        return issubclass(value, sympy.Basic)
    return isinstance(value, sympy.Basic) or any(value is function for function in _FUNCTIONS)


def _fix_todays_date() -> None:
    """The kind `time_intervals` puts today's date in its items, which would otherwise change overnight."""

    class Date(datetime.date):
        today = staticmethod(_TODAY.date)  # type: ignore[assignment]

    time_intervals.date = Date
    time_intervals.parser = SimpleNamespace(parse=partial(time_intervals.parser.parse, default=_TODAY))
