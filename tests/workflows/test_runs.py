import itertools
import json
import math
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from filelock import FileLock

from anchordlm import InputError, load_policy, load_recipe, train
from anchordlm.rewards.grader import Grader
from anchordlm.training import stages

EXAMPLE = Path(__file__).parents[2] / "examples/own_tasks"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def outcome(folder, jsonl):
    """All that a resumed run must reproduce: weights, rollouts and logged losses."""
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

    monkeypatch.setattr(stages._Recorder, "on_step_end", on_step_end)


def test_the_folder_holds_the_recipe_versions_and_metrics(finished_run, debug_recipe, jsonl):
    assert load_recipe(finished_run / "recipe.yaml") == load_recipe(debug_recipe, ["policy.kind=writer"])  # no holes
    assert {"anchordlm", "torch", "trl"} <= json.loads((finished_run / "anchordlm.json").read_text())["versions"].keys()
    row = [row for row in jsonl(finished_run / "metrics.jsonl") if "reward" in row][-1]
    logged = {
        "reward/success",
        "reward/letters",
        "anchors/valid",
        "anchors/distinct",
        "entropy",
        "frac_reward_zero_std",
    }
    assert logged | {f"time/{stage}" for stage in ("propose", "denoise", "rewards", "update")} <= row.keys()
    expected = row["reward/success"] + 0.5 * row["reward/letters"] - 0.5 * (1 - row["anchors/valid"])
    assert row["reward"] == pytest.approx(expected, abs=1e-5)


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
    finished_run, debug_recipe, tmp_path, monkeypatch, jsonl, step
):
    recipe, calls = load_recipe(debug_recipe), itertools.count()
    reward = Grader(recipe.rewards).rewards[1].source

    def failing(value):  # after the warm start, validation grades four rollouts, and each step eight
        return math.nan if (tmp_path / "warm_start").exists() and next(calls) >= 2 * (4 + step * 8) else len(value)

    with monkeypatch.context() as patch:
        patch.setitem(reward.__globals__, "len", failing)
        with pytest.raises(InputError, match=rf"'letters' returned nan on task .* Step {step} is saved"):
            train(recipe, tmp_path)
    assert (tmp_path / f"checkpoints/grpo/checkpoint-{step}/complete").exists()
    train(recipe, tmp_path)
    assert outcome(tmp_path, jsonl)[:2] == outcome(finished_run, jsonl)[:2]  # one logged mean covers a step less


def test_the_command_resumes_after_ctrl_c_and_after_a_kill(finished_run, debug_recipe, tmp_path, jsonl):
    command = [sys.executable, "-m", "anchordlm", "train", str(debug_recipe), "--out", "run"]
    listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a job in the background inherits it ignored
    for line_start, stop, status in [("warm_start 24:", signal.SIGINT, 130), ("grpo 4:", signal.SIGKILL, -9)]:
        with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, preexec_fn=listen) as process:
            assert any(line_start in line for line in process.stderr)
            process.send_signal(stop)
            assert "Traceback" not in process.stderr.read()
        assert process.returncode == status
    last = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "Resuming grpo" in last.stderr and " left]" in last.stderr
    assert "missing keys" not in last.stderr
    assert "none_full" in last.stdout and "loss" not in last.stdout
    assert outcome(tmp_path / "run", jsonl) == outcome(finished_run, jsonl)


def test_another_run_is_never_overwritten(finished_run, debug_recipe, tmp_path, no_weights):
    before = contents(finished_run)
    with pytest.raises(InputError, match=r"another run: grpo\.steps is 12 there and 7 here"):
        train(load_recipe(debug_recipe, ["grpo.steps=7"]), finished_run)
    with FileLock(finished_run / ".lock"), pytest.raises(InputError, match="Another process"):
        train(load_recipe(debug_recipe), finished_run)
    assert len(train(load_recipe(debug_recipe), finished_run)["rows"]) == 8
    assert contents(finished_run) == before

    (tmp_path / "notes.txt").write_text("mine")
    for out in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(InputError, match="isn't a run folder"):
            train(load_recipe(debug_recipe), out)
    assert contents(tmp_path) == {tmp_path / "notes.txt": b"mine"}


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
    changes += ["grpo.invalid_penalty=0", "decoding.temperature=1"]
    recipe = load_recipe(EXAMPLE / "recipe.yaml", changes)
    results = train(recipe, tmp_path / "whole")
    assert [row["tasks"] for row in results["rows"]] == [4] * 8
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


def test_whole_answers_to_tasks_without_references_and_a_changed_file(model_folder, tmp_path, jsonl):
    folder = shutil.copytree(EXAMPLE, tmp_path / "example")
    tasks = [{**task, "reference": None} for task in jsonl(folder / "tasks.jsonl")]
    (folder / "tasks.jsonl").write_text(json.dumps(tasks))
    changes = [f"backbone.model={model_folder('bert')}", "policy={model: scratch}", "decoding.length=8"]
    recipe = load_recipe(folder / "recipe.yaml", [*changes, f"env={{name: code, data: {folder}/tasks.jsonl}}"])
    assert "oracle" not in [row["arm"] for row in train(recipe, tmp_path / "run")["rows"]]
    (folder / "tasks.jsonl").write_text(json.dumps(tasks[1:]))
    with pytest.raises(InputError, match="its tasks differ"):
        train(recipe, tmp_path / "run")


def test_a_project_may_move_and_split_its_batches_but_not_swap_its_backbone(model_folder, tmp_path, monkeypatch):
    shutil.copytree(EXAMPLE, tmp_path / "old")
    shutil.copytree(model_folder("bert"), tmp_path / "old/model")

    def attempt(project, *more):
        changes = [f"backbone.model={tmp_path / project}/model", "policy={model: scratch}", "grpo.save_every=2", *more]
        return train(load_recipe(tmp_path / project / "recipe.yaml", changes), tmp_path / project / "run")

    interrupt_at(monkeypatch, [("grpo", 3)])
    with pytest.raises(KeyboardInterrupt):
        attempt("old")
    (tmp_path / "old").rename(tmp_path / "new")
    assert len(attempt("new", "grpo.accumulation=2")["rows"]) == 8
    shutil.copytree(model_folder("roberta"), tmp_path / "new/model", dirs_exist_ok=True)
    with pytest.raises(InputError, match=r"another run: backbone\.model"):
        attempt("new")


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


@pytest.mark.cuda
def test_the_whole_loop_on_a_gpu(debug_recipe, tmp_path):
    assert train(load_recipe(debug_recipe, ["device=cuda"]), tmp_path)["device"].startswith("cuda")
