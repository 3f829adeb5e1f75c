"""The arms beside a reviser, in a run and in a comparison."""

import json
import logging
import shutil

import pytest

from anchordlm import InputError, compare, load_comparison, load_recipe, load_results, train
from anchordlm.denoising.diffusion import Diffusion
from anchordlm.denoising.masked import MaskedDiffusion
from anchordlm.plan.comparison import plan_comparison
from anchordlm.policy.reviser import policy as reviser
from anchordlm.rewards.grader import Grader


@pytest.fixture(scope="module", autouse=True)
def no_report():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("anchordlm.workflows.compare.write_report", lambda folder: None)
        patch.setattr("anchordlm.workflows.train.write_report", lambda folder: None)
        yield


@pytest.fixture(scope="module")
def envs(tmp_path_factory):
    """An env to train on, and one that has only test tasks."""
    file = tmp_path_factory.mktemp("envs") / "mine.py"
    file.write_text(
        "from dataclasses import replace\n"
        "from anchordlm import Splits, Task\n"
        "def task(n):\n"
        "    right, tests = f'def f(x):\\n    return x + {n}\\n', [f'assert f(1) == {n + 1}']\n"
        "    return Task(str(n), f'Add {n}.', tests, right, draft=right.replace('+', '-'), examples=tests)\n"
        "def seen(has_drafts: bool = True):\n"
        "    return Splits(*([task(n) if has_drafts else replace(task(n), draft=None)] for n in (2, 3, 4)))\n"
        "def unseen(n: int = 5):\n"
        "    return Splits([], [], [task(n)])\n"
    )
    return {"name": f"{file}:seen"}, {"name": f"{file}:unseen"}


def cells(**settings):
    recipe = load_comparison({"device": "cpu", **settings})
    (model,) = plan_comparison(recipe, Grader(recipe.rewards)).models
    assert not model.errors
    return [(cell.arm.name, cell.decoding.tries) for cell in model.cells]


def test_given_drafts_get_their_arms_at_the_policys_costs_and_each_menu_is_built_once(
    envs, model_folder, tmp_path, monkeypatch
):
    built, build = [], reviser.build_edit_menus
    monkeypatch.setattr(
        reviser, "build_edit_menus", lambda *args: built.extend(draft.text for draft in args[-1]) or build(*args)
    )
    shared, backbone = {"device": "cpu", "cache": str(tmp_path / "cache")}, model_folder("modernbert")
    recipe = {"env": envs[0], "backbone": {"model": backbone}, "policy": {"kind": "reviser"}, "grpo": {"steps": 0}}
    trained = train(load_recipe(recipe | shared), tmp_path / "a")
    arms = ["none", "best_of_n", "random_spans", "mutations", "untrained", "warm_start", "policy"]
    assert [row["arm"] for row in trained["rows"]] == arms

    shutil.copytree(tmp_path / "a/policy", tmp_path / "b")
    settings = {
        "envs": [envs[1] | {"tune_on": envs[0]}],
        "backbones": [backbone, {"model": model_folder("llama"), "engine": "transformers", "decoding": {"length": 3}}],
        "policies": [str(tmp_path / "a"), str(tmp_path / "b")],
        "sweeps": {"tries": [4]},
        "sweep_arms": ["mutations", "policy"],
    }
    compare(load_comparison(settings | shared), tmp_path / "out")
    results = load_results(tmp_path / "out")
    assert not results.failures and not json.loads((tmp_path / "out/probes.json").read_text())["probes"]
    assert len(built) == len(set(built)) and "def f(x):\n    return x - 3\n" in built
    rows = {(row.backbone, row.arm, row.decoding["tries"]): row for row in results.rows}
    assert {arm for _, arm, _ in rows} == set(arms)
    assert all((row.tries or 0) <= tries for (_, _, tries), row in rows.items())
    none, spans, policy = (rows["modernbert", arm, 1] for arm in ("none", "random_spans", "policy"))
    assert (none.description, none.tries, policy.tries) == ("the draft as it is", None, 1)
    assert spans.forward_passes == policy.forward_passes > 0
    assert rows["modernbert", "mutations", 4].success_rate == 1
    assert [rows["llama", "none", tries].tries for tries in (1, 4)] == [1, 4]
    assert rows["llama", "none", 4].flops > rows["llama", "none", 1].flops > 0


def test_on_its_own_drafts_the_baselines_get_the_policys_passes(model_folder, tmp_path, monkeypatch, jsonl):
    monkeypatch.setattr(MaskedDiffusion, "decodings_to_try", lambda _: [{"schedule": "even"}, {"threshold": 1e-9}])
    recipe = {
        "device": "cpu",
        "env": {"name": "generated", "train": 2, "validation": 2, "test": 2},
        "backbone": {"model": model_folder("modernbert")},
        "decoding": {"length": 10, "steps": 2, "schedule": "adaptive", "threshold": 0.9, "tries": 2},
        "policy": {"kind": "reviser"},
        "grpo": {"steps": 0},
        "evaluation": {"split": "validation"},
    }
    passes = {row["arm"]: row["forward_passes"] for row in train(load_recipe(recipe), tmp_path)["rows"]}
    assert list(passes)[:5] == ["none", "none_tuned", "best_of_n", "resample", "random_spans"]
    assert passes["none"] < passes["resample"] <= passes["policy"]
    assert min(passes[arm] for arm in ("none_tuned", "best_of_n", "random_spans")) >= passes["policy"]
    search = jsonl(tmp_path / "checkpoints/evaluation/none_tuned_search.jsonl")
    # The third sets every token in its first pass, so it is tried again at a higher threshold.
    assert [each["decoding"].get("threshold", "own") for each in search] == ["own", None, 1e-9, 0.9]

    arms = cells(envs=[recipe["env"]], backbones=[model_folder("modernbert")], policies=[str(tmp_path)])
    assert not {"oracle", "fixed", "shuffled", "random_position", "in_prompt"} & dict(arms).keys()


def test_arms_for_revising_are_left_out_in_silence_unless_they_are_named(model_folder, caplog):
    settings = {"envs": [{"name": "generated", "train": 2, "test": 2}], "backbones": [model_folder("modernbert")]}
    with caplog.at_level(logging.INFO, "anchordlm"):
        assert not {"resample", "random_spans", "mutations"} & dict(cells(**settings)).keys()
        assert "mutations" not in caplog.text and "resample" not in caplog.text
        assert cells(**settings, arms=["mutations"]) == [("none", 1)]
    assert "mutations arm is left out, because no draft is revised" in caplog.text


def test_a_set_is_never_tuned_on_itself(envs, model_folder):
    settings = {"backbones": [model_folder("modernbert")], "arms": ["mutations"]}
    assert cells(envs=[envs[1]], **settings) == [("none", 1)]
    repeated = [envs[1] | {"n": 3, "tune_on": envs[0]}]
    with pytest.raises(InputError, match="tune_on: Test tasks would be learned from"):
        cells(envs=repeated, **settings)
    with pytest.raises(InputError, match="tune_on has no validation tasks"):
        cells(envs=repeated, evaluation={"overlap": "keep"}, **settings)
    with pytest.raises(InputError, match=r"Set evaluation\.split=test"):
        cells(envs=repeated, evaluation={"split": "validation"}, **settings)


def test_a_noise_process_that_reads_no_tries_has_no_rows_for_them(model_folder, monkeypatch):
    monkeypatch.setattr(MaskedDiffusion, "decoding_keys", Diffusion.decoding_keys)
    monkeypatch.setattr(MaskedDiffusion, "check", Diffusion.check)
    settings = {"envs": [{"name": "generated", "train": 2, "test": 2}], "backbones": [model_folder("modernbert")]}
    assert cells(**settings, arms=[], decoding={"tries": 3}, sweeps={"tries": [10]}) == [("none", 1)]


def test_best_of_n_runs_the_examples_of_tasks_with_no_draft(envs, model_folder, tmp_path):
    settings = {"device": "cpu", "backbones": [model_folder("modernbert")], "arms": ["best_of_n"], "probes": None}
    env = envs[0] | {"has_drafts": False}
    _, row = compare(settings | {"envs": [env], "decoding": {"length": 4, "steps": 2}}, tmp_path)["rows"]
    assert (row["tries"], row["forward_passes"], row["chosen"]["samples"]) == (1, 2, 2)
