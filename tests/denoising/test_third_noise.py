"""A third noise process, defined in this file alone, is trained, saved, loaded, sampled from and reported.

Its noise is a blank: the padding token, which is no mask and no random token. Each step keeps the next share of the
positions from left to right, and blanks the rest again.
"""

import json
import shutil

import pytest
import torch
from torch.nn.functional import cross_entropy

from anchordlm import (
    Anchor,
    Decoding,
    Diffusion,
    Family,
    InputError,
    denoise,
    load_backbone,
    load_recipe,
    train,
    train_backbone,
)
from anchordlm.denoising import diffusion_of


class Blanks(Diffusion):
    def corrupt(self, row, rng):
        clean = torch.tensor(row["ids"])
        noisy, labels = clean.clone(), clean.clone()
        noisy[rng.randrange(row["start"], row["start"] + row["tokens"]) :] = self.codec.pad_id
        labels[: row["start"]] = self.codec.pad_id
        return {"input_ids": noisy, "attention_mask": torch.ones_like(clean), "labels": labels}

    def loss(self, model, batch):
        logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        # AnCoder has a term of this name too, which the recipe switches off. That must not reach this one.
        return {"weight_loss": cross_entropy(logits.transpose(1, 2), batch["labels"], ignore_index=self.codec.pad_id)}

    def fill(self, backbone, rows, decoding, options):
        return [self._fill_row(backbone, row, decoding.steps or row.canvas.length) for row in rows]

    def _fill_row(self, backbone, row, steps):
        canvas = row.canvas
        tokens = [self.codec.pad_id if token is None else token for token in row.pinned]
        set_at = [1 + at * steps // canvas.length if token is None else 0 for at, token in enumerate(row.pinned)]
        for step in range(1, steps + 1):
            best = backbone.logits([[*canvas.before, *tokens, *canvas.after]])[0, len(canvas.before) :].argmax(-1)
            tokens = [int(best[at]) if set_at[at] == step else token for at, token in enumerate(tokens)]
        return tokens, set_at, steps


FAMILY = Family("blanks", "llama", diffusion=Blanks)
TINY = {"layers": 1, "width": 32, "heads": 2}


def recipe(folder, *overrides):
    tasks = [
        {"prompt": f"Set x, {split}.", "reference": "x = 12", "tests": "assert x == 12", "split": split}
        for split in ("train", "validation", "test")
    ]
    (folder / "tasks.jsonl").write_text("".join(json.dumps(task) + "\n" for task in tasks))
    keys = {
        "device": "cpu",
        "env": {"name": "code", "data": folder / "tasks.jsonl"},
        "backbone": {"model": "scratch", "size": TINY, "family": f"{__file__}:FAMILY"},
        "finetune": {"steps": 30, "batch_size": 4, "learning_rate": 0.01},
        "decoding": {"length": 8, "steps": 2},
        "policy": {"kind": "scorer", "scorer": {"menu": ["tokens"]}},
        "grpo": {"steps": 1, "batch_size": 4, "group_size": 4},
        "evaluation": {"arms": ["none", "none_tuned", "policy"], "overlap": "keep"},
    }
    return load_recipe(keys, overrides)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("third_noise")
    train(recipe(folder), folder / "run")
    return folder / "run"


def test_it_is_trained_from_a_recipe_and_reported(run, jsonl):
    losses = [line["weight_loss"] for line in jsonl(run / "metrics.jsonl") if "weight_loss" in line]
    assert losses[-1] < 0.1 * losses[0]
    assert json.loads((run / "backbone/anchordlm.json").read_text())["objective"] == "custom"
    assert load_recipe(run / "recipe.yaml").finetune.objective == "custom"
    (reported,) = (line for line in jsonl(run / "rollouts.jsonl") if line["arm"] == "none")
    (rollout,) = denoise(load_backbone(run / "backbone", "cpu"), ["Set x, test."], Decoding(steps=2))
    assert (reported["text"], reported["forward_passes"]) == (rollout.text, 2)
    assert "none_tuned" in (run / "report.html").read_text()


def test_the_saved_backbone_denoises_with_it(run):
    backbone = load_backbone(run / "backbone", "cpu")
    plain, steered = denoise(backbone, ["Set x, train."] * 2, Decoding(steps=4), [[], [Anchor("y", 0)]])
    assert (plain.text, plain.set_at, plain.forward_passes) == ("x = 12", [1, 1, 2, 2, 3, 3, 4, 4], 4)
    size = backbone.codec.canvas("Set x, train.", 8).size
    assert plain.flops == 4 * backbone.cost.forward(size, size, 8)
    assert steered.text.startswith("y") and steered.anchors == [Anchor("y", 0)]
    with pytest.raises(InputError, match=r"decoding\.order doesn't apply.*It takes length, steps"):
        denoise(backbone, ["x"], Decoding(order="margin"))


def test_a_backbone_from_the_hub_may_not_name_code(run, hub, tmp_path):
    snapshot = hub("org/blanks", run / "backbone")
    for name in ("org/blanks", snapshot):
        with pytest.raises(InputError, match="would run the code"):
            load_backbone(name)
    assert load_backbone(shutil.copytree(snapshot, tmp_path / "trusted"), "cpu")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("finetune.objective=anchored", "Use custom"),
        ("finetune.predict_weights=true", "no masks"),
        ("reinforce={}", "no masks"),
    ],
)
def test_what_needs_masks_is_refused_before_weights_load(tmp_path, no_weights, change, message):
    with pytest.raises(InputError, match=message):
        train_backbone(recipe(tmp_path, change), tmp_path / "run")


def test_each_row_gets_its_seed_even_at_temperature_0(run, monkeypatch):
    backbone, seeds = load_backbone(run / "backbone", "cpu"), []
    process = type(diffusion_of(backbone.codec))
    fill = process._fill_row
    monkeypatch.setattr(process, "_fill_row", lambda *given: seeds.append(given[2].seed) or fill(*given))
    denoise(backbone, ["Set x, train."] * 2, Decoding(steps=1), seed=[3, 4])
    assert sorted(seeds) == [3, 4]
