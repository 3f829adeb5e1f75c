"""A run that was stopped, or extended, ends bit for bit as an unbroken one does."""

import itertools
import logging
import math
import shutil
import signal
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file

from anchordlm import (
    InputError,
    load_policy,
    load_recipe,
    train,
    train_backbone,
)
from anchordlm.rewards.grader import Grader
from anchordlm.training import loop
from anchordlm.training.checkpoints import Termination

EXAMPLE = Path(__file__).parents[2] / "examples/own_tasks"

# The command line, with a signal sent to its own process at the end of one step.
SIGNALLED = """
import os, runpy
from anchordlm.training.loop import _Recorder

def on_step_end(self, args, state, control, **_):
    if f"{self.stage.name} {state.global_step}" == os.environ["STEP"]:
        os.kill(os.getpid(), int(os.environ["SIGNAL"]))

_Recorder.on_step_end = on_step_end
runpy.run_module("anchordlm", run_name="__main__")
"""


def outcome(folder, jsonl):
    """Return all that a resumed run must reproduce: weights, rollouts and logged losses."""
    weights = {str(path.relative_to(folder)): path.read_bytes() for path in folder.glob("*/*.safetensors")}
    varying = dict.fromkeys(["backbone", "seconds", "policy_seconds", "peak_memory"])
    rollouts = [record | varying for record in jsonl(folder / "rollouts.jsonl")]
    losses = [(row["stage"], row["step"], row["loss"]) for row in jsonl(folder / "metrics.jsonl") if "loss" in row]
    return weights, rollouts, losses


def interrupt_at(monkeypatch, stops):
    """Raise KeyboardInterrupt once at each (stage, step)."""

    def on_step_end(self, args, state, control, **kwargs):
        if (self.stage.name, state.global_step) in stops:
            stops.remove((self.stage.name, state.global_step))
            raise KeyboardInterrupt

    monkeypatch.setattr(loop._Recorder, "on_step_end", on_step_end)


def weights(folder):
    return load_file(next(folder.glob("*.safetensors")))


@pytest.fixture
def warmed_run(finished_run, tmp_path):
    """A copy of `finished_run` as it was before GRPO began."""
    (folder := tmp_path / "run").mkdir()
    for name in ("backbone", "warm_start"):
        shutil.copytree(finished_run / name, folder / name)
    for name in ("anchordlm.json", "metrics.jsonl"):
        shutil.copy(finished_run / name, folder)
    return folder


def test_a_run_stopped_in_every_stage_ends_the_same(finished_run, debug_recipe, tmp_path, monkeypatch, jsonl):
    interrupt_at(monkeypatch, [("finetune", 3), ("warm_start", 33), ("grpo", 1), ("grpo", 5)])
    recipe = load_recipe(debug_recipe)
    for _ in range(4):
        with pytest.raises(KeyboardInterrupt):
            train(recipe, tmp_path)
    # As a kill would leave them: a checkpoint and a line of metrics, both half written.
    (tmp_path / "checkpoints/grpo/checkpoint-4/complete").unlink()
    (tmp_path / "checkpoints/grpo/checkpoint-4/optimizer.pt").write_bytes(b"half")
    with (tmp_path / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"loss": ')
    train(recipe, tmp_path)
    assert outcome(tmp_path, jsonl) == outcome(finished_run, jsonl)

    (tmp_path / "results.json").unlink()
    saved = tmp_path / "checkpoints/evaluation/none_full.jsonl"
    saved.write_text("".join(saved.read_text().splitlines(keepends=True)[:2]))
    train(recipe, tmp_path)
    assert outcome(tmp_path, jsonl) == outcome(finished_run, jsonl)


@pytest.mark.parametrize("step", [5, 12], ids=["in a step", "in validation"])
def test_a_broken_reward_saves_the_last_step_and_the_run_ends_the_same(
    finished_run, debug_recipe, warmed_run, monkeypatch, jsonl, step
):
    recipe, calls = load_recipe(debug_recipe), itertools.count()
    reward = Grader(recipe.rewards).rewards[1].source

    def is_training():
        return (warmed_run / "recipe.yaml").exists()  # a few rewards are tried before that is written

    def failing(value):  # validation grades four rollouts, and each step eight
        return math.nan if is_training() and next(calls) >= 2 * (4 + step * 8) else len(value)

    with monkeypatch.context() as patch:
        patch.setitem(reward.__globals__, "len", failing)
        with pytest.raises(InputError, match=rf"'letters' returned nan on task .* Step {step} is saved"):
            train(recipe, warmed_run)
    assert (warmed_run / f"checkpoints/grpo/checkpoint-{step}/complete").exists()
    train(recipe, warmed_run)
    assert outcome(warmed_run, jsonl)[:2] == outcome(finished_run, jsonl)[:2]  # one logged mean covers a step less


def test_sigterm_saves_the_step_and_the_run_ends_the_same(debug_recipe, finished_run, tmp_path, monkeypatch, jsonl):
    stops = [("warm_start", 3), ("grpo", 5)]

    def terminate(self, args, state, control, **_):
        if (self.stage, state.global_step + 1) in stops:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Termination, "on_step_begin", terminate)
    for stage, step in stops:
        with pytest.raises(SystemExit, match="143"):
            train(load_recipe(debug_recipe), tmp_path)
        assert (tmp_path / f"checkpoints/{stage}/checkpoint-{step}/complete").exists()
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    train(load_recipe(debug_recipe), tmp_path)
    assert outcome(tmp_path, jsonl)[:2] == outcome(finished_run, jsonl)[:2]
    last = (weights(run / "checkpoints/grpo/checkpoint-12") for run in (tmp_path, finished_run))
    torch.testing.assert_close(*last, atol=0, rtol=0)


def test_the_command_resumes_after_ctrl_c_and_after_a_kill(python, finished_run, debug_recipe, tmp_path, jsonl):
    (tmp_path / "signalled.py").write_text(SIGNALLED)
    arguments = ["train", debug_recipe, "--out", "run"]
    for step, stop, status in [("warm_start 24", signal.SIGINT, 130), ("grpo 5", signal.SIGKILL, -signal.SIGKILL)]:
        stopped = python("signalled.py", *arguments, cwd=tmp_path, env={"STEP": step, "SIGNAL": int(stop)}).wait()
        assert stopped.returncode == status and "Traceback" not in stopped.stderr, stopped.stderr
    last = python("-m", "anchordlm", *arguments, cwd=tmp_path).wait()
    assert last.returncode == 0 and "Resuming grpo from step 4" in last.stderr and " left]" in last.stderr, last.stderr
    assert "missing keys" not in last.stderr
    assert "none_full" in last.stdout and "loss" not in last.stdout
    assert outcome(tmp_path / "run", jsonl) == outcome(finished_run, jsonl)


@pytest.mark.parametrize(
    ("name", "is_older"),
    [("optimizer.pt", False), ("complete", False), ("optimizer.pt", True), ("model.safetensors", True)],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(finished_run, debug_recipe, tmp_path, caplog, name, is_older):
    folder = shutil.copytree(finished_run, tmp_path / "run")
    shutil.rmtree(folder / "policy")
    (folder / "results.json").unlink()
    damaged = folder / "checkpoints/grpo/checkpoint-12" / name
    damaged.write_bytes(damaged.read_bytes()[:20])
    if is_older:
        damaged.with_name("complete").write_text("")
    with caplog.at_level(logging.INFO, "anchordlm"):
        train(load_recipe(debug_recipe), folder)
    assert f"{damaged} is cut short" in caplog.text and "Resuming grpo from step 10" in caplog.text
    weights = (load_file(run / "checkpoints/grpo/checkpoint-12/model.safetensors") for run in (folder, finished_run))
    torch.testing.assert_close(*weights, atol=0, rtol=0)


@pytest.mark.parametrize(("kind", "beta"), [("llama", 0.0), ("gpt2", 0.1)])
def test_the_example_runs_with_lora_and_resumes(model_folder, tmp_path, monkeypatch, jsonl, kind, beta):
    changes = [f"backbone.model={model_folder('bert')}", f"policy.model={model_folder(kind)}", f"grpo.beta={beta}"]
    changes += [
        "warm_start.steps=4",
        "warm_start.save_every=2",
        "grpo.save_every=2",
        "grpo.accumulation=2",
        "device=cpu",
    ]
    changes += ["grpo.invalid_penalty=0", "decoding.temperature=1", "warm_start.search_tasks=2"]
    changes.append("env.cpu_seconds=0.2")  # one of the tasks loops for ever while its hole is empty
    if beta:  # the other case runs every arm
        changes.append("evaluation.arms=[policy]")
    recipe = load_recipe(EXAMPLE / "recipe.yaml", changes)
    results = train(recipe, tmp_path / "whole")
    assert [row["tasks"] for row in results["rows"]] == [4] * (2 if beta else 8)
    for record in jsonl(tmp_path / "whole/rollouts.jsonl"):
        share = 1 - sum(len(anchor["text"]) for anchor in record["anchors"]) / len(record["text"])
        assert record["reward"] == pytest.approx(record["success"] + 0.2 * share)
    policy = load_policy(tmp_path / "whole/policy")
    assert (policy.card.base_model, policy.backbone) == (model_folder(kind), model_folder("bert"))
    assert any(weight.any() for name, weight in policy.model.named_parameters() if "lora_B" in name)

    interrupt_at(monkeypatch, [("warm_start", 3), ("grpo", 3)])
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            train(recipe, tmp_path / "stopped")
    train(recipe, tmp_path / "stopped")
    assert outcome(tmp_path / "stopped", jsonl) == outcome(tmp_path / "whole", jsonl)


def test_more_steps_go_on_from_the_last_and_keep_the_shorter_result(finished_run, debug_recipe, tmp_path, jsonl):
    run = shutil.copytree(finished_run, tmp_path / "run")
    results = train(longer := load_recipe(debug_recipe, ["grpo.steps=14", "grpo.accumulation=2"]), run)
    before, after = (
        [row for row in jsonl(folder / "metrics.jsonl") if "reward" in row] for folder in (finished_run, run)
    )
    assert after[:-1] == before and after[-1]["step"] == 14
    assert [point["step"] for point in results["validation"]["points"]] == [0, 12, 14]
    assert (run / "results-12.json").read_bytes() == (finished_run / "results.json").read_bytes()
    torch.testing.assert_close(weights(run / "policy-12"), weights(finished_run / "policy"), atol=0, rtol=0)
    assert load_policy(run / "policy-12").backbone == str(run / "backbone")
    assert train(longer, run) == results


def test_an_extension_that_is_taken_back_gives_the_same_policy(brief, tmp_path, monkeypatch):
    results = train(brief(), tmp_path)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("anchordlm.workflows.runner.StageRunner.run_stage", Mock(side_effect=KeyboardInterrupt))
        train(brief("grpo.steps=4000"), tmp_path)
    assert train(brief(), tmp_path)["rows"][1]["mean_reward"] == results["rows"][1]["mean_reward"]
    torch.testing.assert_close(weights(tmp_path / "policy"), weights(tmp_path / "policy-2"), atol=0, rtol=0)


def test_without_checkpoints_a_longer_run_equals_one_that_was_so_from_the_start(brief, tmp_path):
    train(brief(), tmp_path / "short")
    shutil.rmtree(tmp_path / "short/checkpoints")
    for name in ("short", "long"):
        train(brief("grpo.steps=4"), tmp_path / name)
    torch.testing.assert_close(weights(tmp_path / "short/policy"), weights(tmp_path / "long/policy"), atol=0, rtol=0)


def test_one_more_step_changes_a_backbone(debug_recipe, tmp_path):
    for steps in (2, 3):
        train_backbone(load_recipe(debug_recipe, ["policy=null", f"finetune.steps={steps}"]), tmp_path)
    shorter, longer = weights(tmp_path / "backbone-2"), weights(tmp_path / "backbone")
    assert not all(torch.equal(shorter[name], longer[name]) for name in shorter)
