import json
import re
from statistics import fmean

import pytest

from anchordlm import InputError, load_env
from anchordlm.envs.logic import right_or_guess
from anchordlm.rewards import tests as passes


def implied(prompt, name):
    """All that the prompt's rules say of `name`, by forward chaining."""
    rules = re.findall(r"(\w+) is (?:a )?([\w ]+)\.", re.split("True or false|Is ", prompt)[0])
    known = {name}
    for _ in rules:
        known |= {then for given, then in rules if given in known}
    return known


@pytest.mark.parametrize(("hops", "distractors"), [(1, 0), (3, 5), (8, 20)])
def test_generated_answers_follow_from_the_rules(hops, distractors):
    for task in load_env("prontoqa", train=0, hops=hops, distractors=distractors).validation:
        name, claim = re.search(r"false: (\w+) is (.+)\.", task.prompt).groups()
        opposite = claim.removeprefix("not ") if "not " in claim else f"not {claim}"
        assert implied(task.prompt, name) & {claim, opposite} == {
            claim if task.reference.endswith("True") else opposite
        }
    for task in load_env("prosqa", train=0, hops=hops, distractors=distractors).validation:
        name, *options = re.search(r"Is (\w+) a (\w+) or (\w+)\?", task.prompt).groups()
        assert implied(task.prompt, name) & set(options) == {task.reference.split()[-1].strip(".")}


def test_only_a_reply_that_settles_on_the_right_option_passes(tmp_path):
    record = {
        "question": "Is Tom a wumpus or lempus?",
        "steps": ["Tom is a rempus.", "Rempuses are lempuses."],
        "answer": "Tom is a lempus.",
    }
    (tmp_path / "a.json").write_text(json.dumps([record]))
    (task,) = load_env("prosqa", data=str(tmp_path / "a.json"), train=1).test
    assert task.metadata["important"] == ["Tom", "rempus", "lempus"]
    assert all(
        passes(task, [], text) for text in (task.reference, "No wumpus here. So he is a **Lempus**.", "### lempus")
    )
    wrong = ("", "A lempus or wumpus.", "Tom is not a lempus.", "Tom is a lempus.\n#### Tom is a wumpus.")
    assert not any(passes(task, [], text) for text in wrong)
    for change, message in [({"answer": "Tom is a zumpus."}, "must be True, False"), ({"question": " "}, "is empty")]:
        (tmp_path / "a.json").write_text(json.dumps([record | change]))
        with pytest.raises(InputError, match=message):
            load_env("prosqa", data=str(tmp_path / "a.json"))


@pytest.mark.parametrize(
    ("name", "data", "count"),
    [
        ("prosqa", "prosqa", 500),
        ("prontoqa", "prontoqa/prontoqa_test.json.gz", 800),
        ("prontoqa", "prontoqa/logiclm_dev.json.gz", 500),
    ],
)
def test_the_public_files_load_and_their_references_pass(public_data, name, data, count):
    tasks = load_env(name, data=str(public_data / data), train=1).test
    assert len(tasks) == count and all(passes(task, [], task.reference) for task in tasks)
    assert not any(passes(task, [], f"#### {task.metadata['wrong']}") for task in tasks)


def singular(text):
    text = re.sub(r"(\w+pus)es are ", lambda found: f"{found[1].lower()} is ", text)
    return text.replace("puses", "pus").replace(" an ", " a ")


@pytest.mark.parametrize("name", ["prontoqa", "prosqa"])
def test_tasks_like_the_published_ones_are_right_and_have_their_size_and_words(public_data, name):
    splits = load_env(name, data=str(public_data / name / f"{name}_valid.json.gz"), train=300, like_data=True)
    for task in splits.train:
        person = re.search(r"(?:false:|Is) (\w+)", task.prompt)[1]
        known, (*steps, answer) = implied(singular(task.prompt), person), task.reference.split("\n")
        if name == "prosqa":
            assert task.metadata["right"] in known and task.metadata["wrong"] not in known
            assert all(step in task.prompt for step in steps)
        else:
            assert (task.prompt.rpartition(" is ")[2].strip(".") in known) == answer.endswith("True")
            assert all(step.partition(". ")[2] in task.prompt for step in steps)
    for size in (lambda task: len(task.prompt.split()), lambda task: task.reference.count("\n")):
        assert fmean(map(size, splits.train)) == pytest.approx(fmean(map(size, splits.test)), rel=0.06)
    ours, theirs = ({word for task in tasks for word in task.prompt.split()} for tasks in (splits.train, splits.test))
    assert len(ours & theirs) > 0.95 * len(ours | theirs)
    with pytest.raises(InputError, match=r"Name those in env\.data"):
        load_env(name, like_data=True)


@pytest.mark.parametrize("name", ["prontoqa", "prosqa"])
def test_only_the_easy_share_of_training_tasks_changes_and_they_are_shorter(name):
    mixed, usual = (load_env(name, train=60, easy_share=share) for share in (0.5, 0))
    ours, theirs = ([task.prompt for task in (*splits.train, *splits.test)] for splits in (mixed, usual))
    assert ours[30:] == theirs[30:] and fmean(map(len, ours[:30])) < 0.8 * fmean(map(len, theirs[:30]))


def test_a_reply_that_names_neither_option_counts_as_a_guess():
    (task, *_) = load_env("prosqa", train=0).test
    right, wrong = task.metadata["right"], task.metadata["wrong"]
    replies = [f"#### a {right}", f"#### a {wrong}", f"#### {right} or {wrong}", f"{right}\n#### a cat", ""]
    assert [right_or_guess(task, [], reply) for reply in replies] == [1, 0, 0, 0.5, 0.5]
