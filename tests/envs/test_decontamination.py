"""Held-out tasks are found among tasks and in text, and training tasks are not mistaken for them."""

import ast
import json
from functools import cache

import pytest

from anchordlm import Hole, InputError, Splits, Task, load_env, load_recipe
from anchordlm.backbones.training_record import make_record, save_record, trained_on
from anchordlm.core.chat import as_text
from anchordlm.envs import decontamination
from anchordlm.envs.decontamination import LeakFinder, load_splits, overlapping, wording
from anchordlm.envs.loading import EnvSettings
from anchordlm.plan import load_tasks
from anchordlm.policy.card import TrainingTasks
from anchordlm.utils.digests import digest
from anchordlm.utils.hub import ModelFiles
from anchordlm.utils.storage import CARD, write_versioned

LAYOUTS = {
    "pair": lambda prompt, reply: (prompt, reply),
    "instructed": lambda prompt, reply: (f"Solve this task:\n{prompt}\nBe brief.", reply),
    "labelled": lambda prompt, reply: (None, f"Question: {prompt}\r\nAnswer: {reply}".upper()),
    "chat": lambda prompt, reply: (None, f"<|im_start|>user\n{prompt}<|im_end|><|im_start|>assistant\n{reply}"),
}


@cache
def small(env):
    splits = load_env(env, train=60)
    return Splits(splits.train, [], splits.test[:30])


@pytest.fixture
def recorded(tmp_path):
    """recorded(splits, tasks, documents) gives the test tasks that a backbone trained on those has seen."""

    def seen(splits, tasks=(), documents=()):
        write_versioned(tmp_path / CARD, "backbone", save_record(tmp_path, make_record(tasks, documents), []))
        return trained_on([ModelFiles(str(tmp_path))], splits, "test")

    return seen


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("env", ["generated", "word_problems", "sudoku", "prontoqa"])
def test_exactly_the_held_out_tasks_are_found(recorded, env, layout):
    splits = small(env)
    train, test = (
        [LAYOUTS[layout](as_text(task.statement), task.reference) for task in tasks]
        for tasks in (splits.train, splits.test)
    )
    finder = LeakFinder(splits.test, splits.train)
    assert [finder.find(text, prompt) for prompt, text in test] == [task.task_id for task in splits.test]
    assert not any(finder.find(text, prompt) for prompt, text in train)
    assert recorded(splits, documents=train) == recorded(splits, splits.train) == []
    assert recorded(splits, documents=train + test[:7]) == recorded(splits, splits.test[:7]) == splits.test[:7]


@pytest.mark.parametrize(
    ("text", "is_leak"),
    [
        ("Q: what is 17+25 A: it is 42", True),
        ("What is 17 - 25? 42", False),
        ("What is 17 + 250? 42", False),
        ("What is 17 + 25? Nobody knows.", False),
        ("问题：小明有三个苹果，又买了五个。答：8", True),  # noqa: RUF001
        ("import os\n\ndef double( x ):\n\treturn 2*x  # twice\n", True),
        ("def double(x):\n    return 3 * x", False),
    ],
)
def test_a_short_question_counts_with_its_answer(text, is_leak):
    tasks = [
        Task("sum", "What is 17 + 25?", answer="42"),
        Task("apples", "小明有三个苹果，又买了五个。", answer="8"),  # noqa: RUF001
        Task("code", "Double it.", reference="def double(x):\n    return 2 * x"),
    ]
    assert bool(LeakFinder(tasks, []).find(text)) == is_leak


def test_a_hole_is_found_in_the_file_that_it_was_cut_from(recorded):
    source = 'import os\n\ndef size(path):\n    """In bytes."""\n    name = "x" + path  # why\n    return len(name)\n'
    body = "\n    name = 'x' + path\n    return len(name)"
    assert ast.unparse(ast.parse(source)).endswith(body)
    whole = Task("body", "def size(path):<hole>", reference=body, hole=Hole("def size(path):", ""))
    hole = Hole('# Measure it.\nimport os\n\ndef size(path):\n    """In bytes."""\n', "\n    return len(name)")
    line = Task("line", "Measure it.", reference='    name = "x" + path  # why', hole=hole)
    for task in (whole, line):
        assert LeakFinder([task], []).find(source) == task.task_id
        assert not LeakFinder([task], []).find(source.replace("+", "*"))
    assert recorded(Splits([], [], [whole]), documents=[(None, source)]) == [whole]


def test_public_sets_are_told_from_their_training_splits(public_data):
    gsm8k, mbpp = public_data / "gsm8k/test.jsonl.gz", public_data / "mbpp/mbpp.jsonl"
    tasks = load_env("gsm8k", data=str(gsm8k)).test
    finder = LeakFinder(tasks[:600], [])
    found = [finder.find(task.metadata["description"]) for task in tasks]
    assert found == [task.task_id for task in tasks[:600]] + [None] * (len(tasks) - 600)
    splits = load_env("mbpp", data=str(mbpp))
    finder = LeakFinder(splits.test, splits.train)
    assert not any(finder.find(task.reference, task.prompt) for task in splits.train)
    assert sum(bool(finder.find(task.reference)) for task in splits.test) >= 0.98 * len(splits.test)


def test_tasks_from_one_template_are_not_all_compared():
    tasks = [Task(str(n), f"Read the question below with care, and say what {n} is.", answer="1") for n in range(3000)]
    assert max(map(len, decontamination._index(LeakFinder(tasks, [])._excerpts)[4].values())) == 1


def sentences(*phrases, **more):
    return [
        Task(word, "Write a sentence.", constraints=f"use phrase {word}", language="text", **more) for word in phrases
    ]


def test_one_prompt_with_other_constraints_is_another_task(tmp_path, recorded):
    rows = [
        {"prompt": "Write a sentence.", "constraints": [f"use phrase {word}", "max words 9"][::order], "split": split}
        for word, order, split in [("cat", 1, "train"), ("dog", 1, "train"), ("owl", 1, "test"), ("dog", -1, "test")]
    ]
    env = EnvSettings(name="text", data=str(tmp_path / "a.jsonl"))
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows[:3])))
    splits = load_splits(env)
    assert (len(splits.train), len(splits.test)) == (2, 1)
    assert not LeakFinder(splits.test, splits.train).find("A cat.", splits.train[0].statement)
    policy = TrainingTasks()
    policy.add(splits.train)
    for later in (splits, Splits([], [], splits.test)):
        assert policy.shared_with(later, "test") == recorded(later, splits.train) == []
    bare = Splits([], [], [Task("bare", "Write a sentence.")])
    assert policy.shared_with(bare, "test") == recorded(bare, splits.train) == bare.test
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(InputError, match=r"1 train tasks .*\(1 is 3\)"):
        load_splits(env)
    assert len(load_splits(env, overlap="drop").train) == 1


@pytest.mark.parametrize("shared", [{"reference": "A cat saw a dog."}, {"answer": "4"}])
def test_the_same_prompt_and_answer_overlap_whatever_the_constraints(shared):
    assert overlapping(sentences("cat", **shared), sentences("dog", **shared), across_sets=False)


def test_a_policy_whose_record_has_no_constraints_is_still_checked():
    policy = TrainingTasks({digest(wording("Write a sentence.")): "train"})
    assert policy.shared_with(Splits([], [], sentences("cat")), "test") == sentences("cat")


def test_validation_tasks_are_held_out_where_they_are_reported_on(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,split\nOne,train\nTwo,train\none,validation\nThree,test\n")
    env = EnvSettings(name="text", data=str(tmp_path / "a.csv"))
    with pytest.raises(InputError, match="1 train tasks have a validation task's wording"):
        load_splits(env, reported="validation")
    assert [len(load_splits(env, None, "drop", split).train) for split in ("test", "validation")] == [2, 1]


def recipe(env, *overrides):
    return load_recipe("quickstart", [f"env={json.dumps(env)}", *overrides])


def test_training_on_mbpp_to_report_mbpp_plus_is_caught(public_data):
    env = {"name": "mbpp", "data": f"{public_data}/mbpp/mbpp.jsonl"}
    other = f"evaluation.env={{name: mbpp_plus, data: {public_data}/mbppplus/MbppPlus.jsonl.gz}}"
    with pytest.raises(InputError, match=r"108 train tasks are test problems.*39 validation.*evaluation\.overlap=drop"):
        load_tasks(recipe(env, other))
    splits = load_tasks(recipe(env, other, "evaluation.overlap=drop"))
    assert (250 < len(splits.train) <= 266, len(splits.test)) == (True, 378)
    assert not {task.metadata["problem"] for task in splits.train} & {task.metadata["problem"] for task in splits.test}
    assert len(load_tasks(recipe(env)).train) == 374


def test_a_repeated_prompt_in_a_users_splits_is_caught(tmp_path):
    rows = [("a", "Two and two?", "train"), ("b", "two and  two?", "test"), ("c", "One?", "train")]
    (tmp_path / "t.csv").write_text("task_id,prompt,split,answer\n" + "".join(",".join(row) + ",4\n" for row in rows))
    env = {"name": "math", "data": str(tmp_path / "t.csv")}
    with pytest.raises(InputError, match=r"\(a is b\)"):
        load_tasks(recipe(env))
    assert [len(load_tasks(recipe(env, f"evaluation.overlap={way}")).train) for way in ("drop", "keep")] == [1, 2]
