from dataclasses import replace

import pytest

from anchordlm import Task, rewards
from anchordlm.core.fingerprint import fingerprint
from anchordlm.envs import countdown, logic, sudoku
from anchordlm.utils.digests import of_code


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
    """Change one only with that file's verdicts, since it makes every comparison that uses it run again."""
    assert of_code(function) == stored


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
        return of_code(scope["f"])

    assert defined(1) == defined(1) != defined(2)
