"""The published sets with a final answer, and the generated word problems."""

import re

import pytest

from anchordlm import InputError, load_env
from anchordlm.rewards import run_all, success

from .rows import sizes


@pytest.mark.parametrize(
    ("env", "name", "options", "counts"),
    [
        ("gsm8k", "gsm8k", {}, [6973, 500, 1319]),
        ("math500", "math500/test.jsonl", {}, [0, 0, 500]),
        ("countdown", "countdown/countdown_cd3_test.jsonl", {"train": 300}, [300, 500, 256]),
        ("sudoku", "sudoku/4x4_test_sudoku.csv", {"train": 300}, [300, 500, 500]),
    ],
)
def test_references_pass_and_empty_answers_fail(public_data, env, name, options, counts):
    splits = load_env(env, data=str(public_data / name), **options)
    assert sizes(splits) == counts
    # Every test task, and of the others a sample and those whose answer has a sign or commas.
    others = enumerate([*splits.train, *splits.validation])
    tasks = [*splits.test, *(task for row, task in others if row % 50 == 0 or re.search(r"\D", task.answer or ""))]
    assert set(run_all(tasks, [task.reference for task in tasks])) == {"passed"}
    assert set(run_all(tasks, ["<answer></answer>"] * len(tasks))) == {"wrong_answer"}
    assert not {task.prompt for task in splits.train} & {task.prompt for task in splits.test}


@pytest.mark.parametrize("steps", [3, 5])
def test_the_answer_follows_from_the_story_and_appears_only_at_the_end(steps):
    splits = load_env("word_problems", steps=steps, train=100, validation=20, test=100)
    for task in splits.all:
        total = int(re.search(r"has (\d+)", task.prompt)[1])
        events = re.findall(r"(gets|loses|doubles) (\w+)", task.prompt)
        for verb, amount in events:
            total += total if verb == "doubles" else int(amount) * (1 if verb == "gets" else -1)
        assert (len(events), task.answer) == (steps, str(total))
        for solution in task.solutions:
            assert re.findall(r"\d+", task.prompt + solution.rpartition("=")[0]).count(task.answer) == 0
    assert all(success(task, [], solution) for task in splits.test[:10] for solution in task.solutions)


def test_more_problems_than_there_are_is_refused():
    with pytest.raises(InputError, match="Ask for fewer"):
        load_env("word_problems", steps=2)
