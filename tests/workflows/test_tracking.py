"""The evaluation's figures reach TensorBoard and W&B. W&B's tests run offline, and only where it is installed."""

import json
import shutil
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from anchordlm import InputError, load_recipe, load_results, train
from anchordlm.workflows.tracking import Trackers, figures

SUCCESS = "eval/test/policy/success_rate"


@pytest.fixture
def changes(finished_run):
    frozen = [f"backbone.model={finished_run / 'backbone'}", "finetune=null", "evaluation.arms=[policy]"]
    return [*frozen, "warm_start={steps: 2, search_tasks: 0}", "grpo.steps=2", "logging.report_to=[tensorboard]"]


@pytest.fixture
def tracked(debug_recipe, changes):
    return lambda *more: load_recipe(debug_recipe, [*changes, *more])


def tensorboard_runs(folder):
    """Return each run's scalars, by name, as (step, value) pairs."""
    runs = {}
    for run in {path.parent for path in folder.rglob("events.out.tfevents.*")}:
        events = EventAccumulator(str(run), purge_orphaned_data=False).Reload()
        scalars = {tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
        runs[str(run.relative_to(folder))] = scalars
    return runs


def test_tensorboard_gets_each_evaluation_once_beside_its_curves(tracked, tmp_path):
    returned = train(tracked(), tmp_path)
    train(tracked(), tmp_path)
    runs = tensorboard_runs(tmp_path)
    scalars = runs.pop("checkpoints/grpo/tensorboard")
    assert not any(name.startswith("eval/") for run in runs.values() for name in run)
    assert scalars["eval/test/policy/reward"] == [(2, pytest.approx(returned["rows"][1]["mean_reward"]))]
    expected = {name: [(2, pytest.approx(value))] for name, value in figures(load_results(tmp_path)).items()}
    assert {name: points for name, points in scalars.items() if name.startswith("eval/")} == expected
    assert "the trained policy" in returned._repr_html_()

    train(tracked("grpo.steps=4"), tmp_path)
    scalars = tensorboard_runs(tmp_path)["checkpoints/grpo/tensorboard"]
    assert [[step for step, _ in scalars[name]] for name in (SUCCESS, "train/loss")] == [[2, 4], [2, 4]]


def test_a_run_that_was_stopped_before_its_evaluation_sends_it_on_resuming(tracked, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("anchordlm.workflows.runner.evaluate_policy", lambda *_: 1 / 0)
        train(tracked(), tmp_path)
    train(tracked(), tmp_path)
    scalars = tensorboard_runs(tmp_path)["checkpoints/grpo/tensorboard"]
    assert len(scalars[SUCCESS]) == len(scalars["train/loss"]) == 1
    (tmp_path / "trackers.json").write_text("{")
    with pytest.raises(InputError, match="is damaged"):
        train(tracked(), tmp_path)


def test_seeds_with_no_grpo_steps_have_a_run_each_and_a_pooled_one(tracked, tmp_path):
    for _ in range(2):
        train(tracked("seeds=[0, 1]", "grpo.steps=0"), tmp_path)
    runs = tensorboard_runs(tmp_path)
    pooled = runs.pop("tensorboard")
    assert sorted(runs) == [f"seed-{seed}/checkpoints/warm_start/tensorboard" for seed in (0, 1)]
    assert all("train/loss" in run and len(run[SUCCESS]) == 1 for run in runs.values())
    rewards = [run["eval/test/none/reward"][0][1] for run in runs.values()]
    assert pooled["eval/test/none/reward"] == [(0, pytest.approx(sum(rewards) / 2))] and f"{SUCCESS}_seed_sd" in pooled


def test_seeds_that_share_a_tensorboard_folder_are_told_apart(finished_run, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", str(tmp_path / "shared"))
    (tmp_path / "seed-3").mkdir()
    shutil.copy(finished_run / "results.json", tmp_path / "seed-3")
    Trackers(["tensorboard"], tmp_path / "seed-3", is_seed=True).send_results()
    assert "eval/test/seed-3/policy/success_rate" in tensorboard_runs(tmp_path)["shared"]


def test_only_the_main_process_sends(debug_recipe, changes, python, tmp_path):
    job = python("-m", "anchordlm", "train", debug_recipe, *changes, "--out", tmp_path, processes=2).wait()
    assert job.returncode == 0, job.stderr
    assert len(tensorboard_runs(tmp_path)["checkpoints/grpo/tensorboard"][SUCCESS]) == 1


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    library = pytest.importorskip("wandb", minversion="0.19")
    yield library
    library.teardown()


def wandb_runs(folder):
    """Return the id and the logged rows of each offline session, oldest first."""
    from wandb.proto.wandb_internal_pb2 import Record

    sessions = []
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns):
        rows = [Record.FromString(entry).history.item for entry in log_entries(path)]
        named = [{item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in row} for row in rows]
        sessions.append((path.stem.removeprefix("run-"), list(filter(None, named))))
    return sessions


def log_entries(path: Path):
    """Yield the entries of a .wandb file, which has LevelDB's log format after a header of 7 bytes."""
    data, at, entry = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        entry, at = entry + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # a whole entry, or its last piece
            yield entry
            entry = b""
        if (left := -at % 2**15) < 7:
            at += left


def test_wandb_has_a_run_for_each_seed_that_a_later_command_resumes(tracked, wandb, tmp_path):
    seeds = "seeds=[0, 1]", "logging.report_to=[wandb]"
    for steps in (2, 2, 4):
        train(tracked(*seeds, f"grpo.steps={steps}"), tmp_path / "run")
    ids, sessions = zip(*wandb_runs(tmp_path)[:5], strict=True)  # the pooled figures follow again if they changed
    assert wandb.run is None and len(set(ids)) == 3 and ids[:2] == ids[3:]
    steps = [[row["train/global_step"] for row in rows if SUCCESS in row] for rows in sessions]
    assert steps == [[2], [2], [0], [4], [4]]
    assert [any("train/loss" in row for row in rows) for rows in sessions] == [True, True, False, True, True]


def test_wandb_keeps_the_figures_in_a_users_run_that_is_far_past_their_step(tracked, wandb, tmp_path):
    run = wandb.init()
    run.log({"mine": 1}, step=1000)
    train(tracked("logging.report_to=[wandb]", "grpo.steps=0"), tmp_path / "run")
    assert wandb.run is run
    run.finish()
    ((_, rows),) = wandb_runs(tmp_path)
    (row,) = (row for row in rows if SUCCESS in row)
    assert figures(load_results(tmp_path / "run")).items() <= row.items()
