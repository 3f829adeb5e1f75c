import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from anchordlm import InputError, Task, load_recipe, train_backbone
from anchordlm.training.acot import ChainDataset

TASK = Task("t", "Q?", reference="3 + 4 = 7\n7 * 2 = 14\n#### 14", answer="14")


def dataset(recipe):
    return ChainDataset(recipe.acot, recipe.backbone.model, "acot", [TASK], recipe.seed)


@pytest.fixture
def recipe(model_folder):
    return lambda *more: load_recipe("acot_cpu", [f"backbone.model={model_folder('gpt2')}", "device=cpu", *more])


def taught(chains, example):
    """For each token that has a loss, what it is to predict."""
    spell, (ids, labels) = chains.tokenizer.decode, example.values()
    return [(spell(token), spell(label).strip()) for token, label in zip(ids, labels[1:], strict=False) if label >= 0]


def test_each_slot_predicts_an_important_token_and_the_reply_follows_the_row(recipe):
    chains = dataset(recipe("acot.slots=8"))
    pairs = taught(chains, chains.example(TASK, 8))
    assert pairs[:7] == [*(("<ANT>", number) for number in "347721"), ("<EoA>", "3")]
    assert "".join(label for _, label in pairs[6:]) == "3+4=77*2=14####14<end>"


def test_slots_grow_from_none_and_may_each_replace_a_step(recipe):
    chains = dataset(recipe("acot={slots: 2, steps: 10, batch_size: 1, drop_steps: true}"))
    assert [chains.tokenizer.decode(chains[index]["input_ids"]) for index in range(10)] == (
        [f"Q?\n{TASK.reference}<end>"] * 3
        + ["Q?\n<BoA><ANT><EoA>7 * 2 = 14\n#### 14<end>"] * 3
        + ["Q?\n<BoA><ANT><ANT><EoA>#### 14<end>"] * 4
    )


def test_short_questions_may_come_first_and_the_rest_stay_shuffled(recipe):
    tasks = [Task(str(n), "Q" * n + "?", reference=TASK.reference, answer="14") for n in range(12)]
    mixed, ordered = (
        ChainDataset(each.acot, each.backbone.model, "cot", tasks, 0).order
        for each in (recipe(f"acot={{steps: 6, batch_size: 4, short_first_share: {share}}}") for share in (0, 0.25))
    )
    assert ordered == [0, 1, 2, 0, 1, 2, *(index for index in mixed if index > 2)]


@pytest.mark.parametrize("start", [[], ["backbone={model: scratch, size: {width: 32, window: 4}}"]])
def test_three_models_are_trained_prompted_as_they_were_taught_and_compared(recipe, tmp_path, jsonl, start):
    tasks = [
        {"task_id": n, "prompt": f"Q{n}?", "reference": "3+4=7\n#### 7", "answer": 7, "split": "train" if n else "test"}
        for n in range(9)
    ]
    (tmp_path / "t.json").write_text(json.dumps(tasks))
    changes = [f"env={{name: math, data: '{tmp_path}/t.json'}}", "acot={steps: 60, learning_rate: 0.01, batch_size: 2}"]
    folder = train_backbone(recipe(*changes, *start, "acot.slots=2", "decoding.length=20"), tmp_path / "run")
    turn = [{"role": "user", "content": "Q?"}]
    assert AutoTokenizer.from_pretrained(folder).apply_chat_template(turn, tokenize=False) == "Q?\n<BoA><ANT><ANT><EoA>"
    found = {
        each["backbone"]: (each["text"], each["passed"]) for each in jsonl(tmp_path / "run/comparison/rollouts.jsonl")
    }
    assert found == {"acot": ("3+4=7\n#### 7", True), "cot": ("3+4=7\n#### 7", True), "no_cot": ("#### 7", True)}


@pytest.mark.parametrize(
    ("change", "message"),
    [("env={name: generated, train: 2}", "has reasoning"), ("env.distractors=20", "context"), ("finetune={}", "alone")],
)
def test_bad_settings_are_refused_before_any_weights_load(recipe, no_weights, tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        train_backbone(recipe(change), tmp_path / "run")


def test_the_seed_alone_decides_a_reasoners_weights(tmp_path):
    task = {"prompt": "Q?", "reference": "3+4=7\n#### 7", "answer": 7}
    tasks = [task | {"task_id": n, "prompt": f"Q{n}?", "split": "train" if n else "test"} for n in range(9)]
    (tmp_path / "t.json").write_text(json.dumps(tasks))
    changes = [f"env={{name: math, data: '{tmp_path}/t.json'}}", "acot={steps: 1, batch_size: 2, methods: [acot]}"]
    changes += ["backbone={model: scratch, size: {width: 32}}", "device=cpu", "decoding.length=2"]
    weights = []
    for state in (1, 2):
        torch.manual_seed(state)
        folder = train_backbone(load_recipe("acot_cpu", changes), tmp_path / str(state))
        weights.append(load_file(folder / "model.safetensors"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
