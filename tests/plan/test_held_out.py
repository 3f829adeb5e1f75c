"""A backbone is not reported on tasks that it learns from, in this run or an earlier one."""

import json
import shutil
from pathlib import Path

import pytest

from anchordlm import InputError, Policy, load_comparison, load_recipe, train_backbone
from anchordlm.plan import plan_backbone_training, read_inputs
from anchordlm.plan.comparison import plan_comparison
from anchordlm.plan.held_out import unchecked
from anchordlm.rewards.grader import Grader
from anchordlm.training import documents

STORED = Path(__file__).parents[1] / "stored"
SPLITS = ["train"] * 4 + ["validation"] + ["test"] * 3
TASKS = [
    {"task_id": f"t{n}", "prompt": f"What is {n} + 7?", "reference": f"It is {n + 7}", "answer": n + 7, "split": split}
    for n, split in enumerate(SPLITS)
]
OTHERS = [{"prompt": f"What is {n} + 8?", "reference": f"It is {n + 8}"} for n in range(40)]
LAYOUTS = {
    "pairs": lambda task: {"prompt": task["prompt"], "response": task["reference"]},
    "alpaca": lambda task: {
        "system": "Add.",
        "instruction": "Solve.",
        "input": task["prompt"],
        "output": task["reference"],
    },
    "chats": lambda task: {
        "messages": [{"role": "user", "content": task["prompt"]}, {"role": "assistant", "content": task["reference"]}]
    },
    "text": lambda task: {"text": f"Q: {task['prompt']}\nA: {task['reference']}"},
}


def save(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


@pytest.fixture
def recipe(tmp_path, model_folder):
    """recipe(tasks, *overrides) trains on the `tasks` as finetune.data, or with None on the env's training tasks."""

    def make(tasks, *overrides, layout="pairs"):
        data = tasks and {"train": save(tmp_path / "data.jsonl", map(LAYOUTS[layout], tasks))}
        settings = {
            "device": "cpu",
            "env": {"name": "math", "data": save(tmp_path / "tasks.jsonl", TASKS)},
            "backbone": {"model": model_folder("modernbert")},
            "finetune": {"steps": 1, "batch_size": 2, "data": data},
            "decoding": {"length": 16},
        }
        return load_recipe(settings, overrides)

    return make


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("stream", [False, True])
def test_data_that_holds_held_out_tasks_is_refused_or_dropped(recipe, layout, stream):
    def rows(tasks, overlap="refuse"):
        changes = f"finetune.data.stream={stream}", f"evaluation.overlap={overlap}"
        return [row["ids"] for row in plan_backbone_training(recipe(tasks, *changes, layout=layout)).rows.dataset()]

    for task in TASKS[4:6]:
        with pytest.raises(InputError, match=f"finetune.data .* holds task {task['task_id']}. Set evaluation.overlap"):
            rows([*OTHERS, task])
    assert rows(OTHERS + TASKS, "keep") != rows(OTHERS + TASKS, "drop") == rows(OTHERS + TASKS[:4])


def test_the_tasks_of_the_evaluations_own_env_are_held_out(recipe, tmp_path):
    other = save(tmp_path / "other.jsonl", [OTHERS[5] | {"answer": 13, "split": "test", "task_id": "theirs"}])
    with pytest.raises(InputError, match="holds task theirs"):
        plan_backbone_training(recipe(OTHERS, f"evaluation.env={{name: math, data: {other}}}"))


def test_a_copy_of_a_measured_document_is_not_trained_on(recipe, tmp_path):
    test = save(tmp_path / "measured.jsonl", map(LAYOUTS["pairs"], OTHERS[:20]))
    rows = plan_backbone_training(recipe(OTHERS, "env=null", "measures={}", f"finetune.data.test={test}")).rows
    train, test = ({document.prompt for document in rows.corpus.documents(split)} for split in ("train", "test"))
    assert len(test) == 20 and len(rows.dataset()) == len(train) > 15 and not train & test


def test_the_rest_of_a_long_stream_is_searched_as_it_is_read(recipe, monkeypatch):
    monkeypatch.setattr(documents, "_SEARCHED_AHEAD", 100)
    tasks = OTHERS * 10 + TASKS[-1:]
    rows = plan_backbone_training(recipe(tasks, "finetune.data.stream=true")).rows
    with pytest.raises(InputError, match="holds task t7"):
        list(rows.dataset())
    corpus = plan_backbone_training(recipe(tasks, "finetune.data.stream=true", "evaluation.overlap=drop")).rows.corpus
    assert TASKS[-1]["prompt"] not in {document.prompt for document in corpus.documents("train")}


@pytest.mark.parametrize("how", ["tasks", "pairs", "text", "stream", "lora"])
def test_an_earlier_backbones_tasks_are_no_longer_held_out(recipe, tmp_path, how):
    if how == "tasks":
        dealt = save(tmp_path / "dealt.jsonl", [task | {"split": "train"} for task in TASKS[:7]])
        first = recipe(None, f"env.data={dealt}")
    else:
        changes = {"stream": ["finetune.data.stream=true"], "lora": ["finetune.lora={rank: 2}"]}.get(how, [])
        first = recipe(OTHERS + TASKS[:7], "env=null", *changes, layout="text" if how == "text" else "pairs")
    folder = shutil.move(train_backbone(first, tmp_path / "first"), tmp_path / "moved")
    (tmp_path / "data.jsonl").unlink(missing_ok=True)
    more = recipe(OTHERS[:9], "env=null", f"backbone.model={folder}", "finetune.lora={rank: 2}")
    for model in (folder, train_backbone(more, tmp_path / "second")):
        later = recipe(None, f"backbone.model={model}")
        compared = {"envs": [later.env.model_dump()], "backbones": [str(model)], "arms": ["none"]}
        message = r"the backbone .* has learned from 2 test tasks of .*, such as t5\. Set evaluation.overlap=drop"
        with pytest.raises(InputError, match=message):
            read_inputs(later)
        with pytest.raises(InputError, match=message):
            plan_comparison(load_comparison(compared), Grader(later.rewards))
        assert [task.task_id for task in read_inputs(load_recipe(later, ["evaluation.overlap=drop"])).splits.test] == [
            "t7"
        ]
        plan = plan_comparison(load_comparison(compared, ["evaluation.overlap=drop"]), Grader(later.rewards))
        assert [task.task_id for task in plan.envs[0].tasks] == ["t7"]


def test_a_backbone_goes_on_with_the_env_that_it_was_trained_on(recipe, tmp_path):
    folder = train_backbone(recipe(None), tmp_path / "run")
    assert len(read_inputs(recipe(None, f"backbone.model={folder}")).splits.test) == 3


def test_a_whole_policy_that_is_given_as_the_model_is_checked_too(recipe, tmp_path, backbone, model_folder):
    policy = Policy.from_model(model_folder("llama"), backbone)
    policy.training_tasks.add(read_inputs(recipe(None)).splits.test[:1])
    policy.save(tmp_path / "policy")
    with pytest.raises(InputError, match="has learned from 1 test tasks of this recipe, such as t5"):
        read_inputs(recipe(None, f"policy={{model: {tmp_path / 'policy'}}}"))


def test_only_models_that_an_earlier_release_trained_are_named_as_unchecked(recipe, tmp_path):
    untrained, old = train_backbone(recipe(None, "finetune.steps=0"), tmp_path / "run"), STORED / "v1/backbone"
    backbones = [
        recipe(None, *change).backbone for change in ([], [f"backbone.model={untrained}"], [f"backbone.model={old}"])
    ]
    found = unchecked(backbones, [STORED / "v1/policy", STORED / "v6/policy"])
    assert found == {"overlap_unchecked": [str(old), str(STORED / "v1/policy")]}


def test_a_backbone_that_cant_be_read_costs_a_comparison_only_its_own_rows(recipe, tmp_path):
    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(tmp_path / "gone")}))
    good = recipe(None)
    compared = {"envs": [good.env.model_dump()], "backbones": [good.backbone.model, str(adapter)], "arms": ["none"]}
    plan = plan_comparison(load_comparison(compared), Grader(good.rewards))
    assert [bool(spec.errors) for spec in plan.models] == [False, True]
