"""Runs and comparisons on tasks that have no verdict."""

import json
import re
import shutil
from html import unescape
from statistics import fmean

import numpy as np
import pytest
import torch
from scipy import stats
from transformers import AutoModelForMaskedLM, AutoTokenizer
from typer.testing import CliRunner

from anchordlm import InputError, compare, load_comparison, load_env, load_policy, load_recipe, train, train_backbone
from anchordlm.cli import app
from anchordlm.rewards.grader import Grader

REWARDS = """
class Letters:
    def __init__(self, scale): self.scale = scale
    def __call__(self, task, anchors, text): return self.scale * len(set(text)) ** 0.5 + float(task.metadata["bonus"])
def pinned(task, anchors, text): return len(anchors)
"""


def writing_letters(source, folder):
    """A random model mostly writes halves of characters, and no anchor can be drawn from those."""
    model, tokenizer = AutoModelForMaskedLM.from_pretrained(source), AutoTokenizer.from_pretrained(source)
    model.decoder.bias.data[[not tokenizer.decode([token]).isalpha() for token in range(len(tokenizer))]] = -100
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def settings(tmp_path_factory, model_folder):
    folder = tmp_path_factory.mktemp("text")
    (folder / "mine.py").write_text(REWARDS)
    chats = [[{"role": "system", "content": "for x"}, {"role": "user", "content": f"a + {n}"}] for n in range(30)]
    records = [{"prompt": chat if n % 2 else f"def {n}<hole>:", "bonus": n / 30} for n, chat in enumerate(chats)]
    (folder / "prompts.json").write_text(json.dumps(records))
    return {
        "device": "cpu",
        "env": {"name": "text", "data": str(folder / "prompts.json"), "test_share": 0.34},
        "backbone": {"model": writing_letters(model_folder("modernbert"), folder / "letters")},
        "decoding": {"length": 6, "steps": 2},
        "policy": {"model": "scratch", "size": {"layers": 1, "width": 32, "heads": 2}, "max_tokens": 2},
        "warm_start": {
            "steps": 200,
            "no_anchor_share": 0,
            "optimizer": "muon",
            "learning_rate": 0.01,
            "search_spans": 2,
        },
        "grpo": {"steps": 2, "batch_size": 8, "loss_type": "dr_grpo", "num_iterations": 2},
        "rewards": [
            {"name": f"{folder}/mine.py:Letters", "options": {"scale": 2}, "label": "letters"},
            {"name": f"{folder}/mine.py:pinned", "weight": 9},
        ],
        "evaluation": {"arms": ["warm_start", "fixed", "in_prompt", "policy"], "fixed_candidates": 4},
    }


@pytest.fixture(scope="module")
def run(settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train(load_recipe(settings), folder)
    return folder


def visible_text(page):
    return unescape(re.sub(r"(?s)<(script|style).*?</\1>|<[^>]*>", " ", page))


def test_each_reward_has_its_mean_interval_and_paired_test(run, jsonl):
    rows = {row["arm"]: row for row in json.loads((run / "results.json").read_text())["rows"]}
    records = {arm: [record for record in jsonl(run / "rollouts.jsonl") if record["arm"] == arm] for arm in rows}
    assert list(rows) == ["none", "warm_start", "fixed", "in_prompt", "policy"]
    for arm, row in rows.items():
        assert (row["success_rate"], row["pass_rate"], row["syntax_rate"]) == (None, None, None)
        for name, reward in row["rewards"].items():
            ours, theirs = (
                np.array([record["rewards"].get(name, record["reward"]) for record in records[side]])
                for side in (arm, "none")
            )
            exact = stats.permutation_test((ours - theirs,), np.sum, permutation_type="samples").pvalue
            assert reward["mean"] == pytest.approx(ours.mean()) and reward["p_value"] >= exact - 1e-9
            assert reward["interval"][0] <= reward["mean"] <= reward["interval"][1]
        assert list(row["rewards"]) == ["letters", "pinned", "total"]
        assert row["p_value"] == row["rewards"]["total"]["p_value"]
    assert rows["policy"]["p_adjusted"] == rows["policy"]["rewards"]["total"]["p_adjusted"] < 0.05


def test_the_reward_is_the_headline_and_nothing_speaks_of_tests_or_syntax(run):
    rows = json.loads((run / "results.json").read_text())["rows"]
    before, after = (f"{row['rewards']['total']['mean']:.3f}" for row in (rows[0], rows[-1]))
    printed = CliRunner().invoke(app, ["train", str(run / "recipe.yaml"), "--out", str(run)]).stdout
    checked = CliRunner().invoke(app, ["check", str(run / "recipe.yaml")])
    page = visible_text((run / "report.html").read_text())
    assert f"The policy raises the reward from {before} to {after} on 10 tasks" in page
    assert checked.exit_code == 0 and "Mean of 'letters'" in checked.stdout
    tables = "".join(path.read_text() for path in run.glob("tables/*.csv"))
    assert "letters,letters: 95% CI,letters: p (Holm),pinned," in tables
    assert re.search(rf"policy +the trained policy +{after} ", printed) and f"baseline ({before})" in printed
    assert re.search(rf"policy 10 {after} \S+ to \S+ \S+ {rows[-1]['p_adjusted']:.2g} ", " ".join(page.split()))
    assert rows[-1]["p_adjusted"] > 2 * rows[-1]["p_value"]
    for text in (printed, checked.stdout, page, tables):
        assert not re.findall(r"(?i)\btests\b|syntax|succe|solve|pass@|sandbox", text)


def test_settings_reach_trl_and_the_policy_writes_spans(run):
    arguments = torch.load(run / "checkpoints/grpo/checkpoint-2/training_args.bin", weights_only=False)
    assert (arguments.loss_type, arguments.num_iterations) == ("dr_grpo", 2)
    assert load_policy(run / "policy").card.guesses == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("rewards=[{name: success}]", "In place of the reward 'success', name one of your own"),
        ("rewards.0.options={scael: 1}", "Did you mean 'scale'"),
        ("grpo.save_every=3", "resumed run would differ"),
        ("grpo.generation_batch_size=9", "TRL refuses"),
    ],
)
def test_bad_input_stops_before_weights_load(settings, tmp_path, no_weights, change, message):
    with pytest.raises(InputError, match=message):
        train(load_recipe(settings, [change]), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("change", ["rewards.0.options.scale=3", "grpo.loss_type=grpo"])
def test_other_options_make_another_run(settings, run, tmp_path, no_weights, change):
    unfinished = shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("results.json"))
    with pytest.raises(InputError, match="holds another run"):
        train(load_recipe(settings, [change]), unfinished)


def test_a_comparison_mixes_them_with_tested_tasks_and_knows_a_rewards_options(settings, run, model_folder, tmp_path):
    recipe = {
        "envs": [settings["env"], {"name": "generated", "train": 2, "validation": 2, "test": 3}],
        "backbones": [settings["backbone"], {"model": model_folder("llama"), "engine": "transformers"}],
        "policies": [run],
        "arms": ["policy"],
        "sweeps": {"steps": [3]},
        "probes": {"tasks": 2, "spans": 1, "positions": 2},
        **{key: settings[key] for key in ("device", "decoding")},
    }
    source = "def sized(task, anchors, text, scale): return scale * len(text)"
    (tmp_path / "r.py").write_text(source)
    means = []
    for scale in (1, 2):
        reward = {"name": f"{tmp_path}/r.py:sized", "options": {"scale": scale}}
        results = compare(load_comparison(recipe | {"rewards": [reward]}), tmp_path / "out")
        means.append([row["rewards"]["sized"]["mean"] / scale for row in results["rows"]])
    assert means[0] == pytest.approx(means[1]) and any(means[0]) and not results["failures"]
    assert {(row["env"], row["success_rate"] is None) for row in results["rows"]} == {
        ("text", True),
        ("generated", False),
    }
    assert "success %,reward,95% CI" in (tmp_path / "out/tables/results.csv").read_text()


def test_a_reward_may_have_no_value_for_a_whole_arm(settings, run, tmp_path, real_plots):
    (tmp_path / "r.py").write_text(
        "def pinned(task, anchors, text): return len(anchors) or text == 'pass' or None\n"  # 'pass' is the trial answer
        "def silent(task, anchors, text): return None"
    )
    recipe = {"envs": [settings["env"]], "backbones": [settings["backbone"]], "policies": [run], "probes": None}
    recipe |= {"rewards": [f"{tmp_path}/r.py:pinned", {"name": f"{tmp_path}/r.py:silent", "weight": 0}]}
    recipe |= {"arms": ["none_full", "policy"], "decoding": settings["decoding"]}
    rows = compare(recipe, tmp_path / "out")["rows"]
    assert [row["rewards"]["total"]["mean"] for row in rows] == [None, None, 1]
    assert "nan" not in visible_text((tmp_path / "out/report.html").read_text()).split()


def test_the_backbone_can_learn_from_them_too(settings, tmp_path, jsonl):
    train_backbone(load_recipe(settings, ["reinforce={steps: 2, batch_size: 8}", "policy=null"]), tmp_path)
    line = jsonl(tmp_path / "metrics.jsonl")[0]
    assert line["reward"] > 0 and "success_rate" not in line


def test_the_sentiment_prompts_are_balanced_and_hold_out_whole_subjects():
    splits = load_env(**load_recipe("sentiment_cpu").env.model_dump())
    assert len(splits.test) == 300 and not any(task.reference for task in splits.all)
    for tasks in (splits.train, splits.validation, splits.test):
        assert fmean(task.metadata["sentiment"] == "positive" for task in tasks) == 0.5
        assert all(task.metadata["sentiment"] in task.hole.prefix for task in tasks)
    assert not {task.problem for task in splits.test} & {task.problem for task in (*splits.train, *splits.validation)}


@pytest.mark.hub
def test_junk_cannot_win_the_sentiment_reward():
    recipe = load_recipe("sentiment_cpu")
    tasks = load_env(**recipe.env.model_dump()).train
    task = next(task for task in tasks if task.metadata["sentiment"] == "positive" and task.hole.prefix.endswith("was"))
    junk = [
        " great great great great great great",
        " good!!!!!!",
        "",
        " superb zq wonderful xk love vv",
        " a waste of time",
    ]
    texts = [" a pleasure from start to finish", *junk]
    good, *others = (grade.reward for grade in Grader(recipe.rewards).grade([task] * 6, [[]] * 6, texts))
    assert 0.8 < good <= 1 and 0 <= min(others) <= max(others) < 0.1
