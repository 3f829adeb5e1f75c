"""Each project that `init` writes passes `check` as it is, and trains at a tiny size."""

import json
import re
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from anchordlm import load_recipe, load_results
from anchordlm.cli import app
from anchordlm.workflows.init import KINDS

from .sizes import shrinking

OWN_REWARD = """
def reward(completions, limit, **kwargs):
    texts = [each if isinstance(each, str) else each[0]["content"] for each in completions]
    return [-abs(len(text) - most) for text, most in zip(texts, limit)]
"""


@pytest.fixture(autouse=True)
def offline_in_empty_folder(stand_in_hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*arguments):
    result = CliRunner().invoke(app, list(arguments), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def init(kind):
    """Write a project, and return the arguments of the command that it prints."""
    return shlex.split(run("init", "project", "--for", kind).splitlines()[-1])[1:]


def train(command):
    """Run the command with the recipe's own arms, and return the records of its rollouts."""
    recipe = load_recipe("project/recipe.yaml")
    run(*command, *shrinking(recipe, names_arms=True))
    assert set(load_results("project/run").to_pandas()["arm"]) == set(recipe.evaluation.arms)
    return list(map(json.loads, Path("project/run/rollouts.jsonl").read_text().splitlines()))


@pytest.mark.parametrize("kind", KINDS)
def test_a_template_passes_check_and_its_advice_for_a_gpu_is_a_valid_recipe(kind):
    init(kind)
    run("check", "project/recipe.yaml")
    recipe = Path("project/recipe.yaml")
    advice = "\n".join(re.findall(r"(?m)^#   (.*)", recipe.read_text()))
    is_whole_recipe = advice.startswith("extends:")
    if is_whole_recipe:
        recipe.write_text(advice)
    assert load_recipe(recipe, [] if is_whole_recipe else advice.split()).backbone.model == "GSAI-ML/LLaDA-1.5"


@pytest.mark.parametrize("kind", KINDS)
def test_the_printed_command_trains_a_template(kind):
    command = init(kind)
    if kind in ("code", "repair"):
        tasks = Path("project/tasks.jsonl")
        tasks.write_text("\n".join(tasks.read_text().splitlines()[:8]))
    records = train(command)
    assert records and all(record["reward"] is not None for record in records)


@pytest.mark.parametrize("is_chat", [False, True])
def test_the_text_recipe_takes_other_prompts_and_a_reward_for_trl(is_chat):
    command = init("text")
    prompts = [f"Name a use for {number} bricks." for number in range(20)]
    rows = [{"prompt": [{"role": "user", "content": text}] if is_chat else text, "limit": 500} for text in prompts]
    Path("project/tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("project/rewards.py").write_text(OWN_REWARD)
    records = train(command)
    assert records and all(record["reward"] == len(record["text"]) - 500 for record in records)
