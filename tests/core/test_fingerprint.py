import os
import random
import re
import subprocess
import sys
from dataclasses import fields, replace
from functools import cache, partial

import numpy as np
import pytest

from anchordlm import Cases, Hole, Task, rewards
from anchordlm.core.fingerprint import fingerprint, rollout_fingerprint
from anchordlm.core.task import Project
from anchordlm.envs import countdown, logic, sudoku
from anchordlm.utils.digests import code_digest, digest


@pytest.mark.parametrize(
    ("function", "stored"),
    [
        (countdown.is_solution, "5a952961994dc15ed0a7"),
        (logic.is_concluded, "9c85eace20eea885f922"),
        (sudoku.is_solution, "715622915f0486018167"),
        (rewards.syntax, "9cadcf93d5f2b9bb8493"),
    ],
)
def test_our_own_graders_keep_the_digests_that_stored_comparisons_know_them_by(function, stored):
    assert code_digest(function) == stored


def test_a_task_with_no_verdict_is_known_by_its_metadata_too():
    task = Task("t", "p", language="text", metadata={"tone": {"b", "a"}, "model": object()})
    assert fingerprint([task]) == fingerprint([replace(task, metadata={"model": object(), "tone": {"a", "b"}})])
    assert fingerprint([task]) != fingerprint([replace(task, metadata={"tone": {"b"}, "model": object()})])


@pytest.mark.parametrize(
    "source",
    [
        "def f(task, anchors, text): return len(text) / {}",
        "def f(task, anchors, text, scale={}): return scale",
        "def f(task, anchors, text): return sum(word in {{'a', '{}'}} for word in text)",
        "class f:\n    def __call__(self, task, anchors, text): return {}",
        "class f:\n    scale = {}",
    ],
)
def test_code_with_no_file_is_told_apart_by_its_constants(source):
    def defined(number):
        exec(source.format(number), scope := {"__name__": "notebook"})
        return code_digest(scope["f"])

    assert defined(1) == defined(1) != defined(2)


class Within:
    def __init__(self, limit):
        self.limit = limit

    def __call__(self, task, text):
        return len(text) < self.limit


class Private:
    __slots__ = ("_limit",)

    def __init__(self, limit):
        self._limit = limit

    def __call__(self, task, text):
        return len(text) < self._limit


def equal(wanted, task, text):
    return text == wanted


def closure(wanted):
    return lambda task, text: text == wanted


MAKERS = {
    **dict.fromkeys(["task_id", "reference", "setup", "starter", "harness", "answer", "problem", "draft"], (str,)),
    **dict.fromkeys(["tests", "examples", "alternatives", "stop"], (lambda n: [str(n)], lambda n: ["a", str(n)])),
    **dict.fromkeys(["cpu_seconds", "memory_mb"], (lambda n: 2000 + n,)),
    "prompt": (str, lambda n: [{"role": "user", "content": str(n)}]),
    "constraints": (lambda n: [f"use phrase {n}"],),
    "language": (lambda n: ["go", "rust"][n % 2],),
    "hole": (lambda n: Hole(str(n), ""), lambda n: Hole("", str(n)), lambda n: Hole("", "", n + 1)),
    "metadata": (
        lambda n: {"a": n},
        lambda n: {n: 0},
        lambda n: {"a": [{"b": {n}}]},
        lambda n: {"a": np.arange(2000) == 900 + n % 2},
        lambda n: {"a": Within(n)},
        lambda n: {"a": re.compile("a" * 300 + str(n))},
        lambda n: {"a": 10**5000 + n},
    ),
    "cases": (
        lambda n: Cases.of([[n]], [0], "f"),
        lambda n: Cases.of([[0]], [n], "f"),
        lambda n: Cases.of([[0]], [{str(n)}], "f"),
        lambda n: Cases.of([[0]], [0], f"f{n}"),
        lambda n: Cases.of([[0]], [0], "f", tolerance=n),
        lambda n: Cases.of([[0]], [0], "f", rule=str(n)),
    ),
    "project": (
        lambda n: Project(str(n), 0, 0, (), ()),
        lambda n: Project("", n, 0, (), ()),
        lambda n: Project("", 0, n, (), ()),
        lambda n: Project("", 0, 0, (("a", "a.py", str(n)),), ()),
        lambda n: Project("", 0, 0, (), (("a", "a.py", str(n)),)),
    ),
    "verifier": (
        Within,
        Private,
        lambda n: closure(type("nonempty", (str,), {})(n)),
        lambda n: cache(closure(n)),
        closure,
        lambda n: Within(n).__call__,
        lambda n: partial(equal, n),
        lambda n: lambda task, text, wanted=n: text == wanted,
        lambda n: [lambda task, text: True, lambda task, text: False][n % 2],
    ),
}


@pytest.mark.parametrize("name", [field.name for field in fields(Task) if field.compare])
def test_changing_any_one_field_changes_the_fingerprint(name):
    rng, graders = random.Random(name), {"tests", "cases", "answer", "verifier"}
    others = sorted(MAKERS.keys() - graders - {name, "language"})
    for make in MAKERS[name] * 10:
        chosen = [*rng.sample(others, rng.randint(0, 6)), *([] if name in graders else ["answer"])]
        rest = {"task_id": "t", "prompt": "p"} | {key: rng.choice(MAKERS[key])(rng.randrange(99)) for key in chosen}
        number = rng.randrange(99)
        prints = [fingerprint([Task(**rest | {name: make(each)})]) for each in (number, number, number + 1)]
        assert prints[0] == prints[1] != prints[2] != fingerprint([Task(**rest)])


def test_a_fingerprint_is_the_same_in_every_process():
    source = (
        "from anchordlm import Cases, Task\nfrom anchordlm.core.fingerprint import fingerprint\nwords = set('abcdef')\n"
        "print(fingerprint([Task('t', 'p', cases=Cases.of([[words]], [1], 'f'), metadata={1: words, 2: object()})]))"
    )
    environments = (os.environ | {"PYTHONHASHSEED": seed} for seed in "12")
    assert len({subprocess.check_output([sys.executable, "-c", source], env=each) for each in environments}) == 1


def test_a_verifier_that_is_an_object_names_the_cells_that_it_did_in_format_1():
    task = Task("t", "p", verifier=Within(1), metadata={"a": 1}, stop="x")
    fields = [("task_id", "t"), ("prompt", "p"), ("cpu_seconds", 5.0), ("memory_mb", 1024), ("language", "python")]
    assert rollout_fingerprint([task]) == digest([*fields, "2dcd2b66853bd8626204"])
