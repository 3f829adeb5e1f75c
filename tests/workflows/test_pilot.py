import json
from itertools import product
from math import prod
from pathlib import Path

import pytest
from typer.testing import CliRunner

from anchordlm import InputError, load_recipe
from anchordlm.cli import app
from anchordlm.workflows.pilot import advise, headroom, pilot
from anchordlm.workflows.pilot.headroom import signal

EXAMPLE = Path(__file__).parents[2] / "examples/own_tasks/tasks.jsonl"
PLUGINS = """
import torch
from anchordlm import Anchor, Candidate, ChoicePolicy, Hole, Splits, Task

def holes(wanted):
    check = lambda task, text: wanted in text
    made = [Task(str(n), f"{n}", hole=Hole(f"# {n}\\ny = ", "", 4), verifier=check) for n in range(24)]
    return Splits(made[:4], made[4:20], made[20:])

def prose():
    made = [Task(str(n), f"{n}", hole=Hole(f"# {n}\\ny = ", "", 4), language="text") for n in range(24)]
    return Splits(made[:4], made[4:20], made[20:])

def cost(task, anchors, text):
    if anchors and int(task.task_id) % 4 == 0:
        return None
    return -int(task.task_id)

def numbers(view):
    return [Candidate([Anchor(number, 0)]) for number in ("79", "80", "81")]

class Table(ChoicePolicy):
    def new_network(self):
        return torch.nn.ParameterDict({"logits": torch.zeros(3)})

    def choices(self, backbone, prompt):
        return numbers(None), self.network["logits"]
"""


@pytest.fixture
def recipe(tmp_path, model_folder):
    (tmp_path / "mine.py").write_text(PLUGINS)
    return lambda wanted, *changes: load_recipe(
        {
            "env": {"name": f"{tmp_path}/mine.py:holes", "wanted": wanted},
            "backbone": {"model": model_folder("bert")},
            "decoding": {"steps": 2},
            "policy": {"scorer": {"menu": ["lengths", f"{tmp_path}/mine.py:numbers"]}},
        },
        changes,
    )


@pytest.mark.parametrize("rewards", [[0, 1, 0, 0.5], [None, 1, 0, 1], [None, 1, None, 1]])
def test_the_chance_of_a_signal_is_that_of_brute_force(rewards):
    chances = [0.4, 0.3, 0.2, 0.1]
    groups = (group for group in product(range(4), repeat=3) if len({rewards[at] for at in group} - {None}) > 1)
    assert signal(rewards, chances, 3) == pytest.approx(sum(prod(chances[at] for at in group) for group in groups))


@pytest.mark.parametrize(
    ("wanted", "verdict", "ceiling"),
    [("81", "train", 1), ("", "already_succeeds", 1), ("no such text", "anchors_wont_help", 0)],
)
def test_the_advice_follows_from_what_there_is_to_win(recipe, tmp_path, wanted, verdict, ceiling):
    found = pilot(recipe(wanted), tmp_path / "out", 10)
    rows = {row["name"]: row for row in found["rows"]}
    assert (found["tasks"], found["advice"]["verdict"], rows["menu/numbers"]["mean"]) == (16, verdict, ceiling)
    assert found["advice"]["kind"] == ("scorer" if verdict == "train" else None)
    assert (found["signal"]["scorer"]["mean"] > 0) == (verdict == "train")


def test_a_rollout_with_no_value_is_no_zero(recipe, tmp_path):
    changes = [f"env={{name: {tmp_path}/mine.py:prose}}", f"rewards=[{tmp_path}/mine.py:cost]"]
    found = pilot(recipe("", *changes), tmp_path / "out", 10)
    tasks = [task for task in range(4, 20) if found["scored_tasks"] == 16 or task % 4]
    assert {(row["mean"], row["gain"]["mean"]) for row in found["rows"]} == {(-sum(tasks) / len(tasks), 0)}


def test_the_advice_names_the_rows_of_its_figures_and_claims_no_more_than_their_intervals():
    def advice(tasks, highest_gain):
        rows = [
            {"name": name, "kind": None, "description": f"the best {name}", "mean": 0.3 if name == "none" else 0.5}
            | {"gain": {"mean": 0, "interval": [-highest_gain, highest_gain]}}
            for name in ("none", "tuned", "more_steps", "menu", "rule", "spans")
        ]
        found = {"rows": rows, "metric": "success", "tuned_decoding": "order=margin"}
        return advise(found | dict.fromkeys(("tasks", "problems", "validation_tasks"), tasks), 1)

    assert [advice(*case).verdict for case in [(1, 0), (10, 0.4), (200, 0.03)]] == ["unclear"] * 2 + ["tune_decoding"]
    assert "The best menu gives 50.0%, against 50.0% with no anchor and the best decoding." in advice(10, 0.4)[2][0]


@pytest.mark.parametrize(("chance", "verdict"), [(0, "anchors_wont_help"), (0.98, "unclear")])
def test_with_no_success_the_advice_denies_a_signal_only_where_the_table_has_none(chance, verdict):
    names = ("none", "tuned", "more_steps", "menu", "rule", "spans")
    row = {"kind": None, "description": "a row", "mean": 0, "gain": {"mean": 0, "interval": [-0.3, 0.3]}}
    found = {"rows": [row | {"name": name} for name in names], "metric": "success", "tuned_decoding": "steps=2"}
    found |= dict.fromkeys(("tasks", "problems", "validation_tasks"), 10) | {"signal": {"scorer": {"mean": chance}}}
    advice = advise(found, 1)
    assert advice.verdict == verdict and ("no signal" in advice.sentences[0]) == (not chance)


def test_a_spent_budget_ends_it_and_the_same_command_adds_tasks(recipe, tmp_path):
    found = [pilot(recipe("81"), tmp_path / "out", 1e-9) for _ in range(2)]
    assert [each["tasks"] for each in found] == [1, 2] and found[1]["advice"]["verdict"] == "unclear"
    for row in found[0]["rows"]:
        assert row["interval"][1] - row["interval"][0] > 0.97 and row["gain"]["interval"][0] < -0.9
    twice = pilot(recipe("81", "seeds=[0, 1]"), tmp_path / "out", 1e-9)
    assert twice["tasks"] == 3 and twice["hours"] == pytest.approx(sum(twice["hours_by_stage"].values()))


def test_later_tasks_are_tried_with_only_the_best_decodings(recipe, tmp_path, monkeypatch, jsonl):
    monkeypatch.setattr(headroom, "_NARROW_AFTER", 1)
    for _ in range(2):
        pilot(recipe("81"), tmp_path / "out", 1e-9)
    first, second = (trial["plain"].keys() - {"more_steps"} for trial in jsonl(next(tmp_path.rglob("trials.jsonl"))))
    assert second < first and len(second) == 3


def test_a_users_own_policy_is_timed_by_its_trainer(recipe, tmp_path):
    found = pilot(recipe("81", f"policy={{kind: '{tmp_path}/mine.py:Table'}}"), tmp_path / "out", 1e-9)
    assert found["hours_by_stage"]["grpo"] > 0


def test_a_backbone_is_tried_without_the_weight_head_that_it_would_gain(debug_recipe, model_folder, tmp_path):
    changes = [f"backbone={{model: {model_folder('bert')}}}", "finetune.predict_weights=true", "policy={kind: scorer}"]
    found = pilot(load_recipe(debug_recipe, [*changes, "decoding.length=160"]), tmp_path / "out", 1e-9)
    assert found["tasks"] == 1 and found["stages_left_out"] == ["finetune"]


def test_the_command_trains_a_backbone_from_scratch_and_times_a_writer(debug_recipe, tmp_path):
    arguments = ["pilot", str(debug_recipe), "warm_start.steps=4", "grpo.steps=2", "--out", str(tmp_path)]
    printed = CliRunner().invoke(app, arguments, catch_exceptions=False).stdout
    found = json.loads((tmp_path / "pilot.json").read_text())
    assert list(found["hours_by_stage"]) == ["loading", "backbone", "warm_start", "grpo", "evaluation"]
    assert "4 of 4 validation tasks" in printed and "GiB" in printed and "too early to tell" in printed


def test_bad_input_is_refused_first(debug_recipe, finished_run, tmp_path, no_weights):
    for changes, minutes, out, message in [
        ([], 0, tmp_path, "above 0"),
        ([f"env={{name: code, data: {EXAMPLE}, validation_share: 0}}"], 1, tmp_path, "no validation tasks"),
        ([], 1, finished_run, "holds a run, not a pilot"),
    ]:
        with pytest.raises(InputError, match=message):
            pilot(load_recipe(debug_recipe, changes), out, minutes)


@pytest.mark.parametrize("shift", [0, -10])
def test_the_advice_rests_on_gains_and_not_on_the_level_of_the_rewards(shift):
    gains = dict.fromkeys(("none", "tuned", "more_steps", "menu", "rule"), 0) | {"spans": 0.8}
    rows = [
        {"name": name, "description": name, "kind": "writer", "mean": gain + shift}
        | {"gain": {"mean": gain, "interval": [gain / 2, gain]}}
        for name, gain in gains.items()
    ]
    found = {"rows": rows, "metric": "reward", "tuned_decoding": "steps=2", "signal": {"writer": {"mean": 1}}}
    assert advise(found | {"tasks": 20, "problems": 20, "validation_tasks": 20}, 1)[:2] == ("train", "writer")
