import random
from dataclasses import replace

import pytest

from anchordlm import InputError, load_env, rewards
from anchordlm.rewards.execution import run_all


@pytest.fixture(scope="module")
def splits():
    return load_env("generated")


def test_no_function_is_in_two_splits_and_the_tasks_never_change(splits):
    train, validation, test, _ = ({task.prompt for task in tasks} for tasks in vars(splits).values())
    assert not train & validation and not train & test and not validation & test
    assert len(test) == len(splits.test) == 500
    assert {task.task_id.split("/")[0] for task in splits.test} == {"list", "set", "sum", "last"}
    assert load_env("generated", train=5).test == splits.test


def test_tasks_have_several_answers_and_each_succeeds(splits):
    assert min(len(set(task.solutions)) for task in splits.all) >= 3
    pairs = [(task, text) for task in random.Random(0).sample(splits.all, 20) for text in task.solutions]
    assert set(run_all(*zip(*pairs, strict=True))) == {"passed"}
    assert all(rewards.constraints(task, [], text) == 1 for task, text in pairs)


def test_a_fenced_answer_holds_the_same_code_after_a_sentence_of_any_length(splits):
    fenced = load_env("generated", train=1, validation=1, test=20, fenced=True).test
    for task, plain in zip(fenced, splits.test, strict=False):
        assert [rewards.program(task, text).strip() for text in task.solutions] == list(plain.solutions)
    assert len({text.index("def f") for task in fenced for text in task.solutions}) == 6


def test_the_tests_tell_a_task_from_its_nearest_neighbours(splits):
    answers = {tuple(task.task_id.split("/")[:3]): task.reference for task in splits.all}
    pairs = [
        (task, answer)
        for task in splits.test[:3]
        for function, answer in answers.items()
        if sum(mine != theirs for mine, theirs in zip(task.task_id.split("/"), function, strict=False)) == 1
    ]
    assert len(pairs) > 150
    assert set(run_all(*zip(*pairs, strict=True))) == {"wrong_answer"}


def test_asking_for_too_many():
    with pytest.raises(InputError, match="2880 functions"):
        load_env("generated", test=3000)


def test_examples_are_right_and_not_among_the_tests_and_change_nothing_else():
    plain, tasks = (load_env("generated", test=20, validation=1, train=1, examples=count).all for count in (0, 3))
    assert [replace(task, examples=()) for task in tasks] == plain
    assert all(len(set(task.examples) - set(task.tests)) == 3 for task in tasks)
    as_tests = [replace(task, tests=task.examples) for task in tasks]
    assert set(run_all(as_tests, [task.reference for task in tasks])) == {"passed"}
