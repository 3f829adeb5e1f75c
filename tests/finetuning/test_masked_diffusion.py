import random
from itertools import combinations
from math import comb

import pytest
import torch
from scipy.integrate import quad

from anchordlm import InputError, Task, load_backbone, load_recipe, train_backbone
from anchordlm.canvas import Canvas
from anchordlm.finetuning.masked_diffusion import IGNORE, collate, corrupt, loss
from anchordlm.finetuning.training import training_pairs

CANVAS, RESPONSE = Canvas((3, 50, 51), 3, (1,), False), [60, 70, 80]


def test_the_expected_loss_is_the_diffusion_bound(backbone):
    """The bound by brute force over every mask pattern and by quadrature over t, from the full logits."""
    mask, bound, expected = backbone.codec.mask_id, 0.0, 0.0
    for count in (1, 2, 3):
        weight = quad(lambda t, k=count: t**k * (1 - t) ** (3 - k) / t, 0, 1)[0]
        for hidden in combinations(range(3), count):
            row = [mask if index in hidden else token for index, token in enumerate(RESPONSE)]
            ids = torch.tensor([[*CANVAS.before, *row, *CANVAS.after]])
            log_probs = backbone.logits(ids)[0].log_softmax(-1)
            bound -= weight * sum(log_probs[3 + index, RESPONSE[index]].item() for index in hidden) / 3
            labels = torch.tensor([[*CANVAS.before, *RESPONSE, *CANVAS.after]]).where(ids == mask, IGNORE)
            expected += loss(backbone.model, ids, torch.ones_like(ids), labels).item() / 3 / comb(3, count)
    assert expected == pytest.approx(bound, rel=1e-5)

    rng = random.Random(0)
    batch = collate([corrupt(CANVAS, RESPONSE, mask, rng) for _ in range(4000)], 0)
    assert loss(backbone.model, **batch).item() == pytest.approx(bound, rel=0.02)
    assert (batch["input_ids"][:, [0, 1, 2, 6]] == torch.tensor([3, 50, 51, 1])).all()


def test_responses_are_filled_with_end_tokens_and_long_ones_are_dropped(backbone, caplog):
    codec, tasks = backbone.codec, [Task("a", "p", reference="zq", alternatives=("zqzqzq",))]
    ((_, responses),) = training_pairs(tasks, codec, 4)
    assert responses == [[*codec.encode("zq"), codec.end_id, codec.end_id]]
    assert "1 solutions don't fit" in caplog.text
    with pytest.raises(InputError, match=r"Raise decoding\.length"):
        training_pairs(tasks, codec, 1)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_tuning_a_pretrained_model_lowers_the_loss(debug_recipe, model_folder, tmp_path, jsonl, optimizer):
    changes = [f"backbone.model={model_folder('bert')}", "decoding.length=100", "finetune.steps=30"]
    changes += [f"finetune.optimizer={optimizer}", "finetune.save_every=100"]
    folder = train_backbone(load_recipe(debug_recipe, changes), tmp_path)
    losses = [row["loss"] for row in jsonl(tmp_path / "metrics.jsonl") if "loss" in row]
    assert losses[-1] < 0.7 * losses[0]
    assert load_backbone(folder).decoding.length == 100


def test_further_training_keeps_the_recommended_length(debug_recipe, finished_run, tmp_path):
    recipe = load_recipe(debug_recipe, [f"backbone.model={finished_run / 'backbone'}", "decoding={}"])
    assert load_backbone(train_backbone(recipe, tmp_path)).decoding.length == 44
    assert load_recipe(tmp_path / "recipe.yaml").decoding.length == 44


def test_accumulation_leaves_the_gradient_as_it_is(debug_recipe, tmp_path, jsonl):
    first = []
    for parts in (1, 2):
        train_backbone(load_recipe(debug_recipe, [f"finetune.accumulation={parts}"]), tmp_path / str(parts))
        row = jsonl(tmp_path / str(parts) / "metrics.jsonl")[0]
        first.append((row["loss"], row["grad_norm"]))
    assert first[0] == pytest.approx(first[1], rel=1e-3)
