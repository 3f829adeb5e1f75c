"""After an edit to a user's code, real rollouts are graded or made again, and the earlier figures are kept."""

import json
import sys
from pathlib import Path

import pytest

from anchordlm import InputError, compare, load_backbone, load_env, load_policy, load_recipe, train, train_backbone
from anchordlm.evaluation.tasks import EnvSpec, EvalSplit
from anchordlm.rewards.grader import Grader
from anchordlm.training import loop
from anchordlm.workflows.export import export

FILES = {
    "scale.py": "SCALE = 1",
    "scoring.py": "from scale import SCALE\ndef letters(task, anchors, text): return SCALE * len(set(text))",
    "limit.py": "LIMIT = 0",
    "tasks.py": """
import limit
from anchordlm import Splits, Task
def check(task, text): return text == "right" or len(text) < limit.LIMIT
def env():
    tasks = [Task(str(n), f"Give {n}.", reference="right", verifier=check) for n in range(6)]
    return Splits(tasks[:2], tasks[2:4], tasks[4:])
""",
    "word.py": "WORD = 'def'",
    "choices.py": """
import word
from anchordlm import Anchor, Arm, Candidate
def offer(view): return [Candidate([Anchor(word.WORD, 0)])]
class Opening(Arm):
    def anchors(self, task, rng): return [Anchor(word.WORD, 0)]
""",
}


@pytest.fixture
def project(tmp_path, monkeypatch, model_folder):
    """project(*overrides) is a small recipe, whose plug-ins each import a helper."""
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for workflow in ("train", "compare"):
        monkeypatch.setattr(f"anchordlm.workflows.{workflow}.write_report", lambda folder: None)
    recipe = {
        "device": "cpu",
        "env": {"name": "tasks.py:env"},
        "backbone": {"model": model_folder("bert")},
        "decoding": {"length": 8, "steps": 2},
        "policy": {"kind": "scorer", "scorer": {"menu": ["choices.py:offer"]}},
        "warm_start": {"steps": 1},
        "grpo": {"steps": 4, "batch_size": 4, "group_size": 2, "save_every": 2, "validate_every": 2},
        "rewards": ["scoring.py:letters"],
        "evaluation": {"arms": ["policy", "choices.py:Opening"]},
    }
    return lambda *changes: load_recipe(recipe, changes)


def rewards(results):
    return [row["mean_reward"] for row in results["rows"]]


def stored(path):
    return json.loads(Path(path).read_text())


def stopped(monkeypatch, recipe, step):
    def on_step_end(self, args, state, control, **kwargs):
        if (self.stage.name, state.global_step) == ("grpo", step):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop._Recorder, "on_step_end", on_step_end)
        train(recipe, "run")


def test_a_finished_run_is_graded_again_after_an_edit_to_what_a_reward_or_verifier_imports(project, request):
    before = train(project(), "run")
    request.getfixturevalue("no_weights")
    Path("scale.py").write_text("SCALE = 3")
    after = train(project(), "run")
    assert rewards(after) == pytest.approx([3 * reward for reward in rewards(before)]) and all(rewards(before))
    assert after["trained_with_rewards"] == ["letters"] and stored("run/results-earlier.json") == before
    with pytest.raises(InputError, match="would mix two rewards"):
        train(project("grpo.steps=6"), "run")
    Path("scale.py").write_text("SCALE = 1")
    assert train(project(), "run") == before
    Path("limit.py").write_text("LIMIT = 999")
    assert [results["rows"][0]["pass_rate"] for results in (before, train(project(), "run"))] == [0, 1]


def test_a_finished_run_is_graded_again_after_an_edit_to_a_data_file_that_its_code_reads(project):
    Path("limit.py").write_text("LIMIT = int(open('limit.txt').read())")
    Path("scale.py").write_text(
        "import pathlib\nSCALE = int((pathlib.Path(__file__).parent / 'scale.txt').read_text())"
    )
    rows = []
    for changes in ({"limit.txt": "0", "scale.txt": "1"}, {"limit.txt": "999"}, {"scale.txt": "2"}):
        for name, text in changes.items():
            Path(name).write_text(text)
        rows.append(train(project("grpo.steps=0"), "run")["rows"][0])
    assert [row["pass_rate"] for row in rows] == [0, 1, 1]
    assert rows[2]["mean_reward"] == 2 * rows[1]["mean_reward"] > 0


def test_a_reward_that_appends_to_a_log_resumes_and_stays_finished(project, monkeypatch, caplog):
    Path("noting.py").write_text(
        "def noted(task, anchors, text, log):\n    with open(log, 'a') as file: return file.write(ascii(text))"
    )
    option = "rewards=[{name: noting.py:noted, options: {log: ./seen.txt}}]"
    assert project(option).rewards[0].options == {"log": str(Path("seen.txt").resolve())}
    stopped(monkeypatch, project(option), 3)
    results = train(project(option), "run")
    caplog.set_level("INFO", "anchordlm")
    assert train(project(option), "run") == results and "trained_with_rewards" not in results
    assert "already finished" in caplog.text


def test_an_edit_half_way_through_grpo_is_recorded_with_its_step(project, monkeypatch, caplog):
    stopped(monkeypatch, project(), 3)
    Path("scale.py").write_text("SCALE = 3")
    results = train(project(), "run")
    assert results["reward_changes"] == [{"stage": "grpo", "step": 2, "names": ["letters"]}]
    assert "trained_with_rewards" not in results and "up to step 2" in caplog.text
    assert all(point["reward"] % 1.5 == 0 for point in results["validation"]["points"])
    assert train(project(), "run") == results


def test_an_edit_to_what_a_source_or_an_arm_imports_makes_their_rollouts_again(project, tmp_path, jsonl):
    before = train(project("cache=cache"), "run")
    Path("word.py").write_text("WORD = 'for'")
    with pytest.raises(InputError, match="offer has changed since the policy was evaluated"):
        export("run", tmp_path / "out")
    train(project("cache=cache"), "run")
    pinned = {anchor["text"] for line in jsonl("run/rollouts.jsonl") for anchor in line["anchors"]}
    assert pinned == {"for"} and stored("run/results-earlier.json") == before
    assert len(list(Path("cache").glob("*/menus-*"))) == 2

    export("run", tmp_path / "out")
    for name in ("word.py", "choices.py"):
        Path(name).unlink()
    sys.modules.pop("word")
    policy = load_policy(tmp_path / "out")
    (menu,) = policy.menus(load_backbone(policy.backbone), ["x"])
    assert '@0 "for"' in [choice.text for choice in menu.choices]


def test_cached_menus_are_made_again_once_the_scorers_own_code_has_changed(project, monkeypatch):
    for run in ("first", "second"):
        train(project("cache=cache", "grpo.steps=0"), run)
    assert len(list(Path("cache").glob("*/menus-*"))) == 1
    monkeypatch.setattr(
        "anchordlm.policy.scorer.packages_digest", lambda *names: "edited" if "anchordlm.policy" in names else ""
    )
    train(project("cache=cache", "grpo.steps=0"), "third")
    assert len(list(Path("cache").glob("*/menus-*"))) == 2


def test_measures_are_taken_again_after_an_edit_to_what_the_verifier_imports(project):
    recipe = project("policy=null", "finetune={steps: 1}", "measures={}")
    for limit in (0, 999):
        Path("limit.py").write_text(f"LIMIT = {limit}")
        train_backbone(recipe, "run")
    assert [stored(f"run/{name}.json")["success_rate"] for name in ("measures-earlier", "measures")] == [0, 1]


def test_a_comparison_and_its_probes_are_graded_again(project, request):
    recipe = project().model_dump(include={"device", "rewards"}) | {
        "envs": ["tasks.py:env"],
        "backbones": [project().backbone.model],
        "decoding": {"length": 8, "steps": 2},
        "arms": ["none"],
        "probes": {"tasks": 1, "spans": 1, "positions": 2},
    }

    def figures():
        results = compare(recipe, "out")
        reward_map = stored("out/probes.json")["probes"][0]["reward_map"]
        return [*rewards(results), reward_map["baseline"], reward_map["rewards"][0][0]]

    before = figures()
    (path,) = Path("out/cells").glob("probes-*")
    path.write_text(
        json.dumps(stored(path) | {"reward_map": stored("out/probes.json")["probes"][0]["reward_map"]}) + "\n"
    )
    Path("scale.py").write_text("SCALE = 2")
    assert figures() == [2 * figure for figure in before]  # a map as an earlier release saved it, with no rollouts
    request.getfixturevalue("no_weights")
    Path("scale.py").write_text("SCALE = 3")
    assert figures() == [3 * figure for figure in before] and all(before)


def test_an_edited_column_of_a_benchmarks_file_has_the_rollouts_graded_again(tmp_path):
    def weight(completions, weight, **_):
        return weight

    keys, path = [], tmp_path / "test.jsonl"
    for value in (1, 2, 1):
        path.write_text(json.dumps({"question": "What is 1 + 1?", "answer": "#### 2", "weight": value}))
        keys.append(EnvSpec("", load_env("gsm8k", data=str(path)), EvalSplit()).graded_by(Grader([weight])))
    assert keys[0] == keys[2] != keys[1]
