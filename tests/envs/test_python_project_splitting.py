"""A project's tasks are split near their shares, and no prompt shows another split's answer."""

import random

import pytest

from anchordlm import Task
from anchordlm.envs.python_project import split_project


def tasks_in(sizes):
    """One task for each function, with this many in each file."""
    names = [(f"m{file}.py", f"m{file}.py::f{number}") for file, size in enumerate(sizes) for number in range(size)]
    return [Task(name, name, problem=name, metadata={"file": file}) for file, name in names]


def test_the_files_of_toolz_are_split_near_their_shares():
    tasks = tasks_in([256, 141, 84, 61, 20, 16, 4, 4, 2])
    splits = split_project(tasks, {}, 0.3, 0.3)
    parts = (splits.train, splits.validation, splits.test)
    assert [len(part) / len(tasks) for part in parts] == pytest.approx([0.4, 0.3, 0.3], abs=0.04)
    assert sum(len({task.metadata["file"] for task in part}) for part in parts) == 9


@pytest.mark.parametrize("seed", range(20))
def test_any_files_are_split_near_their_shares_and_no_prompt_shows_another_splits_answer(seed):
    draw = random.Random(seed)
    tasks = tasks_in([60] + [round(draw.paretovariate(0.8)) % 200 for _ in range(draw.randrange(12))])
    shown = {task.problem: [] for task in tasks}
    for one, other in zip(tasks[::3], tasks[1::3], strict=False):
        shown[one.problem] = [other.problem] if one.metadata == other.metadata else []
    test, validation = draw.choice([(0.2, 0.1), (0.3, 0.3), (0.5, 0)])
    splits = split_project(tasks, shown, test, validation)
    parts = (splits.train, splits.validation, splits.test)
    assert len(splits.all) == len(tasks)
    for part, share in zip(parts, (1 - test - validation, validation, test), strict=True):
        assert len(part) == pytest.approx(share * len(tasks), rel=0.25, abs=2)
        assert {other for task in part for other in shown[task.problem]} <= {task.problem for task in part}
