"""Work that a release left unfinished goes on in every later one. Never write the folders v9 and v10 again.

Commit d7e4cdb stopped each run in v9 at the checkpoint of step 2, of 4, and the comparison after its first arm.
It stopped two runs with `alongside` likewise: v10/in_grpo, a scorer, in the GRPO of its second round, and
v10/in_update, a writer, in its first update of the backbone. Checkpoints of their finished stages are left out.
`unbroken` holds what that commit made of the same recipes without stopping.
"""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from anchordlm import compare, load_comparison, load_recipe, train, train_backbone

V9, V10 = Path(__file__).parent / "v9", Path(__file__).parent / "v10"


def resume(command, run):
    """Repeat a stopped run's command, and check that it goes on from step 2 and doesn't begin that stage again."""
    (weights,) = run.rglob("checkpoint-2/model.safetensors")
    saved_at = weights.stat().st_mtime_ns
    command(load_recipe(run / "recipe.yaml"), run)
    assert weights.stat().st_mtime_ns == saved_at and weights.parent.with_name("checkpoint-4").exists()


def assert_same_weights(ours, unbroken):
    torch.testing.assert_close(load_file(ours), load_file(unbroken), atol=1e-3, rtol=0)


def assert_same_rollouts(ours, unbroken):
    for key in ("arm", "task_id", "anchors", "text", "reward"):
        assert [record[key] for record in ours] == [record[key] for record in unbroken]


@pytest.mark.parametrize(
    ("name", "command", "weights"),
    [
        ("finetune", train_backbone, "backbone/model.safetensors"),
        ("reinforce", train_backbone, "backbone/model.safetensors"),
        ("reasoner", train_backbone, "acot/model/model.safetensors"),
        ("warm_start", train, "policy/model.safetensors"),
        ("writer", train, "policy/model.safetensors"),
        ("scorer", train, "policy/scorer.safetensors"),
    ],
)
def test_a_run_goes_on_from_its_checkpoint_to_the_same_weights(stored_copy, name, command, weights):
    resume(command, run := stored_copy / "v9" / name)
    assert_same_weights(run / weights, V9 / f"unbroken/{name}.safetensors")


@pytest.mark.parametrize(("name", "weights"), [("in_grpo", "scorer.safetensors"), ("in_update", "model.safetensors")])
def test_an_alternating_run_goes_on_to_the_same_weights_and_rollouts(stored_copy, jsonl, name, weights):
    resume(train, run := stored_copy / "v10" / name)
    assert_same_weights(run / "backbone/model.safetensors", V10 / f"unbroken/{name}_backbone.safetensors")
    assert_same_weights(run / "policy" / weights, V10 / f"unbroken/{name}_policy.safetensors")
    assert_same_rollouts(jsonl(run / "rollouts.jsonl"), jsonl(V10 / f"unbroken/{name}.jsonl"))


def test_a_comparison_keeps_its_finished_arm_and_ends_with_the_same_rollouts(stored_copy, jsonl):
    folder, (cell,) = stored_copy / "v9/comparison", (V9 / "comparison/cells").glob("none-*.jsonl")
    compare(load_comparison(folder / "recipe.yaml"), folder)
    ours = jsonl(folder / "rollouts.jsonl")
    assert_same_rollouts(ours, jsonl(V9 / "unbroken/comparison.jsonl"))
    kept = [record["seconds"] for record in ours if record["arm"] == "none"]
    assert kept == [record["seconds"] for record in jsonl(cell)]
