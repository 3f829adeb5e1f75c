"""A recipe that can't run is refused before any weights load."""

import json
from pathlib import Path

import pytest

from anchordlm import InputError, load_env, load_recipe, train

EXAMPLE = Path(__file__).parents[2] / "examples/own_tasks"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("env.tset=3", "Did you mean 'test'"),
        ("rewards.0.name=sucess", "Did you mean 'success'"),
        ("decoding.length=50000", "Task .* exceed the backbone's context"),
        ("decoding.block=4", "too many for 2 steps"),
        ("policy.model=/no/such/folder", "Can't load the model"),
        ("policy=null", "no policy section"),
        ("logging.report_to=[tensorbored]", "logging.report_to"),
    ],
)
def test_bad_input_stops_before_weights_load_and_writes_nothing(debug_recipe, tmp_path, no_weights, override, message):
    with pytest.raises(InputError, match=message):
        train(load_recipe(debug_recipe, [override]), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_run_that_could_learn_nothing_is_refused(debug_recipe, tmp_path, no_weights, jsonl):
    tasks = [{**task, "reference": "x = 1"} for task in jsonl(EXAMPLE / "tasks.jsonl")]
    (tmp_path / "t.json").write_text(json.dumps(tasks))
    (tmp_path / "r.py").write_text("def forgetful(task, anchors, text):\n    len(text)\n")
    for override, message in [
        (f"env={{name: code, data: {tmp_path}/t.json}}", "None of 9 references"),
        (f"rewards.1.name={tmp_path}/r.py:forgetful", "forgetful gave no value"),
    ]:
        with pytest.raises(InputError, match=message):
            train(load_recipe(debug_recipe, [override]), tmp_path / "run")


def test_a_saved_policy_that_does_not_fit_is_refused(debug_recipe, finished_run, tmp_path, no_weights):
    with pytest.raises(InputError, match="is a writer"):
        train(load_recipe(debug_recipe, [f"policy={{kind: scorer, start: {finished_run}}}"]), tmp_path)
    learned = load_env("generated", train=3, validation=4, test=6).train[0].prompt
    splits = {learned: "test", "a": "train", "b": "validation"}
    records = [{"prompt": prompt, "tests": "assert f()", "split": split} for prompt, split in splits.items()]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, records)))
    with pytest.raises(InputError, match="has learned from 1 test tasks"):
        train(
            load_recipe(
                debug_recipe, [f"policy={{start: {finished_run}}}", f"env={{name: code, data: {tmp_path}/t.jsonl}}"]
            ),
            tmp_path / "run",
        )


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{t: [a]}", "text by position"),
        ("{t: {99: a}}", "templates.t: .*0 to 43"),
        ("{policy: {0: a}}", "can't be called"),
    ],
)
def test_a_bad_template_is_refused(debug_recipe, tmp_path, no_weights, template, message):
    with pytest.raises(InputError, match=message):
        train(load_recipe(debug_recipe, [f"templates={template}"]), tmp_path)
