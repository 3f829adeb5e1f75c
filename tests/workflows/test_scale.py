"""Several processes, vLLM's hooks, overlapped grading and the GPU recipes."""

import json
import subprocess
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

from anchordlm import Decoding, InputError, Task, load_recipe, train
from anchordlm.cli import app
from anchordlm.recipes.loading import shipped_recipes
from anchordlm.rewards.grader import Grader
from anchordlm.rewards.reward import RewardSettings
from anchordlm.rollouts.engine import RolloutEngine

ROOT = Path(__file__).parents[1]
WITNESS = """
import os, pathlib, torch.distributed as processes
calls = 0
def witness(task, anchors, text):
    global calls
    here = pathlib.Path(__file__).parent
    calls += (here / "run/warm_start").exists()
    (here / f"{processes.get_rank()} of {processes.get_world_size()}").touch()
    if (here / "break").exists() and processes.get_rank() == 1 and calls > 2 + 3 * 4:  # validation, 3 steps
        raise ValueError("broken")
    return len(set(text)) / 10 + len(anchors)
"""


def test_two_processes_train_and_evaluate_and_stop_together(launcher, debug_recipe, finished_run, tmp_path, jsonl):
    (tmp_path / "mine.py").write_text(WITNESS)
    command = [*launcher, "-m", "anchordlm", "train", debug_recipe, "rewards.1.name=mine.py:witness", "--out", "run"]
    (tmp_path / "break").touch()
    stopped = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert stopped.returncode and "raised ValueError: broken" in stopped.stderr, stopped.stderr
    assert (tmp_path / "run/checkpoints/grpo/checkpoint-3/complete").exists()
    (tmp_path / "break").unlink()
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr

    assert {path.name for path in tmp_path.glob("* of *")} == {"0 of 2", "1 of 2"}
    assert json.loads((tmp_path / "run/results.json").read_text())["processes"] == 2
    assert (result.stdout.count("held-out"), result.stderr.count("Resuming grpo from step 3")) == (1, 1)
    runs = (tmp_path / "run", finished_run)
    assert len({str([(each["arm"], each["task_id"]) for each in jsonl(run / "rollouts.jsonl")]) for run in runs}) == 1
    assert len({str([(each["stage"], each["step"]) for each in jsonl(run / "metrics.jsonl")]) for run in runs}) == 1
    # The same examples make a batch, so the backbone is the one that a single process trains.
    torch.testing.assert_close(*(load_file(run / "backbone/model.safetensors") for run in runs), atol=2e-3, rtol=0)


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch sees a GPU")
def test_a_gpu_recipe_never_falls_back_to_the_cpu(tmp_path, monkeypatch, no_weights):
    old = RuntimeError("The NVIDIA driver on your system is too old (found version 11040). Please update it.")
    monkeypatch.setattr(torch.cuda, "init", Mock(side_effect=old))
    for name in GPU_RECIPES:
        with pytest.raises(InputError, match=r"sees no GPU .*too old \(found version 11040\)\)"):
            train(name, tmp_path)


@pytest.mark.parametrize("mode", ["colocate", "server"])
def test_the_policy_is_sampled_through_trls_vllm_hook(debug_recipe, finished_run, tmp_path, monkeypatch, jsonl, mode):
    made = []

    class Engine:
        """In place of TRL's client for vLLM, which needs a GPU."""

        return_sampling_mask = False
        settings = {"model_config": {"logprobs_mode": "processed_logprobs", "return_sampling_mask": False}}  # noqa: RUF012
        vllm_client = SimpleNamespace(get_server_info=lambda: Engine.settings)

        def __init__(self, **options):
            self.options, self.syncs = options, 0
            made.append(self)

        def sync_weights(self):
            self.syncs += 1

        def sleep(self):
            """TRL calls this after each batch of rollouts, from 1.21 on."""

        def generate(self, prompts, **_):
            tokenizer = self.options["processing_class"]
            ids = [*tokenizer.encode('@0 "x"'), tokenizer.eos_token_id]
            return prompts, [ids] * len(prompts), [[[-1.0]] * len(ids)] * len(prompts), None, None

    overrides = [f"backbone.model={finished_run}/backbone", "finetune=null", "warm_start.steps=0", "grpo.steps=2"]
    recipe = load_recipe(debug_recipe, [*overrides, f"grpo.vllm.mode={mode}", "evaluation.arms=[none]"])
    monkeypatch.setattr("anchordlm.training.policy_trainer.find_spec", lambda name: None)
    with pytest.raises(InputError, match="extra `vllm`"):
        train(recipe, tmp_path)
    monkeypatch.setattr("anchordlm.training.policy_trainer.find_spec", lambda name: True)
    monkeypatch.setattr("trl.trainer.grpo_trainer.VLLMGeneration", Engine)
    train(recipe, tmp_path)
    (engine,) = made
    assert (engine.options["mode"], engine.syncs) == (mode, 2)
    assert engine.options["server_base_url"] == ("http://127.0.0.1:8000" if mode == "server" else None)
    assert jsonl(tmp_path / "metrics.jsonl")[0]["anchors/valid"] == 1
    made.clear()
    rounds = ["finetune={steps: 0}", "alongside={rounds: 2, steps: 0}"]
    train(load_recipe(recipe, rounds), tmp_path / "rounds")
    assert [engine.syncs for engine in made] == [4]


def test_a_batch_is_graded_while_the_next_is_denoised(conformance, monkeypatch):
    backbone, graded, overlapped = conformance("llada"), threading.Event(), []
    tasks = [Task(str(n), f"prompt {n}", verifier=lambda task, text: graded.set()) for n in range(2)]
    monkeypatch.setattr(RolloutEngine, "overlaps", True)
    engine = RolloutEngine(backbone, Decoding(length=4, steps=1), Grader([RewardSettings(name="tests")]), batch_size=1)
    with backbone.model.model.norm.register_forward_hook(
        lambda *_: overlapped.append(bool(overlapped) and graded.wait(10))
    ):
        rollouts = engine.denoise(tasks, [[], []], [0, 1])
    assert overlapped == [False, True]
    assert [grade.reward for grade in engine.grade(tasks, rollouts)] == [0, 0]


GPU_RECIPES = sorted(name for name in shipped_recipes() if name.endswith(("_code", "_math", "_24gb")))


@pytest.mark.parametrize("name", GPU_RECIPES)
def test_a_gpu_recipe_passes_check_and_runs_a_step(name, model_folder, tmp_path, jsonl):
    """With a conformance checkpoint, a tiny policy and three short tasks in the set's own layout."""
    is_code = load_recipe(name).env.name == "mbpp"
    code = [{"task_id": n, "text": f"{n}", "code": "x = 1", "test_list": ["assert x == 1"]} for n in (11, 511, 601)]
    for split, count in (("train", 10), ("test", 1)):
        records = (
            code[count > 1 :][: 1 + (count > 1)]
            if is_code
            else [{"question": f"{split}{n}", "answer": "#### 1"} for n in range(count)]
        )
        (tmp_path / f"{split}.json").write_text(json.dumps(records))
    family = "llada" if "llada" in name else "a2d_qwen3" if "24gb" in name else "dream"
    overrides = [
        f"backbone.model={ROOT}/conformance/{family}",
        f"policy.model={model_folder('llama')}",
        f"env.data={tmp_path}",
    ]
    overrides += [
        "decoding.length=32",
        "decoding.steps=2",
        "warm_start.steps=1",
        "grpo.steps=1",
        "evaluation.fixed_candidates=1",
    ]
    checked = CliRunner().invoke(app, ["check", name, *overrides], catch_exceptions=False)
    assert checked.exit_code == 0 and "Estimated memory on each GPU: 1." in checked.stdout
    assert len(train(load_recipe(name, [*overrides, "device=cpu"]), tmp_path / "run")["rows"]) == 8
    assert any("reward" in row for row in jsonl(tmp_path / "run/metrics.jsonl"))
