"""The stages that follow from a recipe, and their order. Nothing is trained here."""

import dataclasses
from itertools import product

import pytest

from anchordlm import load_recipe
from anchordlm.plan import plan_training, with_shared_batches
from anchordlm.plan.stages import FinetuneStage, GrpoStage, backbone_stages, training_stages


def recipe(**sections):
    return load_recipe({"env": {"name": "generated"}, "backbone": {"model": "m"}, "policy": {}} | sections)


def outline(stages):
    return [f"{type(stage).__name__} {stage.backbone or '-'} {stage.output or '-'}" for stage in stages]


def test_a_frozen_backbone_has_only_the_policys_stages():
    assert outline(training_stages(recipe(finetune={"steps": 0}))) == [
        "WarmStartStage - warm_start",
        "GrpoStage - policy",
    ]
    assert outline(training_stages(recipe(grpo={"steps": 0})))[-1] == "CopyPolicy - policy"


def test_the_backbone_between_finetuning_and_rl_is_kept_and_measured():
    assert outline(training_stages(recipe(finetune={}, reinforce={}, measures={}))) == [
        "FinetuneStage - before_rl/backbone",
        "MeasureBackbone before_rl/backbone before_rl/measures.json",
        "ReinforceStage before_rl/backbone backbone",
        "WarmStartStage backbone warm_start",
        "GrpoStage backbone policy",
    ]


def test_a_finetune_of_no_steps_runs_only_if_it_has_something_to_save():
    assert outline(backbone_stages(recipe(finetune={"steps": 0}))) == ["FinetuneStage - backbone"]
    assert len(backbone_stages(recipe(finetune={"steps": 0}, reinforce={}))) == 1
    assert len(backbone_stages(recipe(finetune={"steps": 0, "denoiser_layers": 1}, reinforce={}))) == 2


def test_rounds_take_turns_each_with_its_own_seed_and_its_own_part_of_a_stream():
    alongside = {"rounds": 2, "steps": 3, "learning_rate": 0.5}
    stages = training_stages(recipe(finetune={"steps": 5, "batch_size": 2}, alongside=alongside))
    assert [line for line in outline(stages) if not line.startswith("MeasureRound")] == [
        "FinetuneStage - rounds/0/backbone",
        "WarmStartStage rounds/0/backbone warm_start",
        "GrpoStage rounds/0/backbone rounds/1/policy",
        "FinetuneStage rounds/0/backbone rounds/1/backbone",
        "GrpoStage rounds/1/backbone rounds/2/policy",
        "FinetuneStage rounds/1/backbone backbone",
        "CopyPolicy backbone policy",
    ]
    updates = [stage for stage in stages if isinstance(stage, FinetuneStage)]
    assert [(each.settings.steps, each.settings.learning_rate, each.rows_seen) for each in updates] == [
        (5, 1e-4, 0),
        (3, 0.5, 10),
        (3, 0.5, 16),
    ]
    assert len({stage.seed for stage in stages if isinstance(stage, GrpoStage)} | {0}) == 3


@pytest.mark.parametrize(("finetune", "grpo", "update", "rounds"), list(product((0, 2), (0, 2), (0, 2), (1, 3))))
def test_each_stage_reads_the_newest_models_that_earlier_stages_made(finetune, grpo, update, rounds):
    sections = {
        "finetune": {"steps": finetune},
        "grpo": {"steps": grpo},
        "alongside": {"rounds": rounds, "steps": update},
    }
    backbone, policy, outputs = None, None, []
    for stage in training_stages(recipe(**sections)):
        assert (stage.backbone, getattr(stage, "policy", policy)) == (backbone, policy)
        if isinstance(stage, FinetuneStage):
            backbone = stage.output
        elif stage.output:
            policy = stage.output
        outputs += [stage.output] if stage.output else []
    assert len(set(outputs)) == len(outputs)
    assert (str(policy), backbone and str(backbone)) == ("policy", "backbone" if finetune or update else None)


@pytest.mark.parametrize(("processes", "size"), [(1, 64), (3, 72), (5, 80), (6, 72), (7, 56), (8, 64), (32, 128)])
def test_any_number_of_processes_can_share_a_batch(monkeypatch, processes, size):
    monkeypatch.setattr("anchordlm.utils.distributed.size", lambda: processes)
    assert with_shared_batches(load_recipe("llada15_writer"), ["grpo"]).grpo.batch_size == size


def test_a_plan_loads_no_weights_never_changes_and_follows_from_its_own_recipe(debug_recipe, no_weights):
    plan = plan_training(given := load_recipe(debug_recipe))
    assert (given.policy.kind, plan.recipe.policy.kind) == (None, "writer")
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.recipe = given
    again = plan_training(load_recipe(plan.recipe.model_dump()))
    assert (again.identity.model_dump(), outline(again.stages)) == (plan.identity.model_dump(), outline(plan.stages))
