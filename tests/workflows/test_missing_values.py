"""Runs and measures in which some rollouts have no value."""

import json
import math
import re
from types import SimpleNamespace

import pytest
from transformers import TrainerState

from anchordlm import Task, load_recipe, train
from anchordlm.cli.display import show_results
from anchordlm.evaluation.measures import _rates
from anchordlm.evaluation.results import load_results
from anchordlm.rewards import Status
from anchordlm.rewards.grader import Grade
from anchordlm.training.loop import _Recorder

PLUGINS = """
from anchordlm import Anchor, Arm, Splits, Task

def prompts():
    made = [Task(str(n), f"Prompt {n}", language="text") for n in range(28)]
    return Splits(made[12:20], made[20:], made[:12])

def cost(task, anchors, text):
    return None if anchors and int(task.task_id) % 3 == 0 else -int(task.task_id)

class Opening(Arm):
    def anchors(self, task, rng):
        return [Anchor("def", 0)]
"""


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_a_run_compares_its_arms_on_the_tasks_that_all_have_a_reward_for(model_folder, tmp_path, capsys, real_plots):
    (mine := tmp_path / "mine.py").write_text(PLUGINS)
    settings = {
        "device": "cpu",
        "env": {"name": f"{mine}:prompts"},
        "backbone": {"model": model_folder("modernbert")},
        "decoding": {"length": 4, "steps": 2},
        "policy": {"kind": "scorer"},
        "grpo": {"steps": 4, "batch_size": 8, "validate_every": 2},
        "logging": {"every": 1},
        "rewards": [f"{mine}:cost"],
        "evaluation": {"arms": ["policy", f"{mine}:Opening"]},
    }
    results = train(load_recipe(settings), run := tmp_path / "run")
    assert {(row["tasks"], row["scored_tasks"], row["mean_reward"]) for row in results["rows"]} == {(12, 8, -6)}
    assert "added nothing" in results["validation"]["conclusion"]
    show_results(load_results(run), run)
    printed = capsys.readouterr().out
    assert re.search(r"no anchors +-6.000", printed) and "on 8 of 12 held-out" in printed
    assert "4 in Opening" in " ".join(printed.split())
    for path in run.rglob("*.json*"):
        texts = path.read_text().splitlines() if path.suffix == ".jsonl" else [path.read_text()]
        assert None not in map(strict_json, texts)


def test_a_trainers_nan_is_logged_as_null(tmp_path):
    logs = {"loss": 0.0, "reward": math.nan, "kl": math.inf, "frac_reward_zero_std": 0.0, "unscored": 1.0}
    recorder = _Recorder(SimpleNamespace(name="grpo"), tmp_path / "metrics.jsonl", SimpleNamespace(n=0))
    recorder.on_log(None, state := TrainerState(log_history=[logs]), None, logs=logs)
    state.save_to_json(tmp_path / "state.json")
    line, saved = (strict_json((tmp_path / name).read_text()) for name in ("metrics.jsonl", "state.json"))
    assert (line["reward"], line["kl"], line["unscored"], saved["log_history"][0]["reward"]) == (None, None, 1, None)


def test_a_backbones_measures_leave_grader_faults_out():
    statuses = [Status.PASSED, Status.GRADER_FAULT, Status.PASSED, Status.WRONG_ANSWER]
    grades = [Grade(status, True, True, {}, None) for status in statuses]
    found = _rates([Task(name, name) for name in "aabb"], grades, 2)
    assert (found["success_rate"], found["pass_at_k"]) == (0.75, {"1": 0.75})
