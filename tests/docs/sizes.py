"""Overrides that make any recipe tiny, and that put local files in the place of the hub's data sets."""

import json
from math import ceil
from pathlib import Path

DATA_FILES = {
    "commongen": "commongen",
    "gsm8k": "gsm8k",
    "humaneval": "HumanEval.jsonl",
    "humanevalfix": "humanevalfix.jsonl.gz",
    "humaneval_plus": "HumanEvalPlus.jsonl",
    "mbpp": "mbpp.jsonl",
    "mbpp_plus": "MbppPlus.jsonl",
    "swebench": "swebench.jsonl",
}
_SHARES = {"test_share": 0.25, "validation_share": 0.25}
_MODULES_LEFT_OUT = ("money", "names", "numbers", "sets", "stats", "tables", "text", "units")  # of the tutorial's ten
_ENV_OPTIONS = {
    "code": {"cpu_seconds": 0.2},  # a random line may loop for ever
    "generated": {"train": 2, "validation": 2, "test": 2},
    "reasoning_gym": {"size": 20, "test_share": 0.25, "validation_share": 0.25},
    "word_problems": {"train": 2, "validation": 2, "test": 2},
    "prontoqa": {"data": "logic", "train": 2},
    "prosqa": {"data": "logic", "train": 2},
    "python_functions": {"data": ["algorithms"], "min_body_chars": 10, **_SHARES},
    "python_project": {"exclude": [f"*{name}.py" for name in _MODULES_LEFT_OUT]},
}
_STAGES = ("finetune", "reinforce", "acot", "alongside", "warm_start", "grpo")
_SCRATCH_SIZE = {"layers": 2, "width": 16, "heads": 2, "vocabulary": 400}
# The most that a key may be, in a recipe that has its section.
_LIMITS = {
    **{f"{stage}.batch_size": 2 for stage in _STAGES},
    **{f"{stage}.accumulation": 1 for stage in _STAGES},
    "grpo.group_size": 2,
    "reinforce.group_size": 2,
    "reinforce.rollout_steps": 2,
    "alongside.rounds": 1,
    "warm_start.search_tasks": 2,
    "warm_start.search_spans": 2,
    "warm_start.draft_steps": 2,
    "grpo.validation_tasks": 2,
    **{f"{env}.{key}": 2 for env in ("env", "envs.0.tune_on") for key in ("faults_per_problem", "validation", "test")},
    "policy.guesses": 2,
    "policy.max_tokens": 3,
    "decoding.length": 64,
    "decoding.steps": 2,
    "evaluation.tasks": 2,
    "evaluation.fixed_tasks": 1,
    "evaluation.fixed_candidates": 1,
    "measures.rows": 20,
    "measures.draws": 2,
    "measures.texts": 20,
    "probes.tasks": 1,
    "probes.positions": 2,
}


def shrinking(recipe, names_arms=False):
    """Return the overrides for a loaded recipe or comparison. A run keeps its arms only if the page names them."""
    keys = flatten(recipe.model_dump())
    changes = {key: most for key, most in _LIMITS.items() if (keys.get(key) or 0) > most}
    changes |= {"device": "cpu", "evaluation.tasks": 2}
    kind = keys.get("policy.kind") or ""
    if kind == "reviser" or (keys.get("policy.model") == "scratch" and (":" in kind or kind == "composer")):
        del changes["policy.guesses"]  # these make none
        keys["policy.kind"] = "scorer"  # which has no size either
    if keys.get("policy.model") and not names_arms:
        changes["evaluation.arms"] = ["policy"]
    for stage in _STAGES:
        if steps := keys.get(f"{stage}.steps"):
            changes[f"{stage}.steps"] = min(2, ceil(steps / 100))  # so that 140 steps still extend a run of 70
    for model in ("backbone", "policy"):
        if keys.get(f"{model}.model") == "scratch" and keys.get(f"{model}.kind") != "scorer":
            changes |= {f"{model}.size.{key}": value for key, value in _SCRATCH_SIZE.items()}
    if keys.get("envs.0.name") == "generated":  # a comparison may list it by its name alone
        changes["envs"] = [{"name": "generated"}]
    if keys.get("policy.scorer.menu.0.name") == "guesses":  # random weights make no valid guess to choose from
        changes["policy.scorer.menu"] = ["guesses", "tokens"]
    for env in ("env", "evaluation.env", "envs.0", "envs.0.tune_on"):
        name = keys.get(f"{env}.source") or keys.get(f"{env}.name")
        changes |= {f"{env}.{key}": value for key, value in _ENV_OPTIONS.get(name, {}).items()}
        if name in DATA_FILES and not keys.get(f"{env}.data"):
            changes[f"{env}.data"] = DATA_FILES[name]
    for env in ("env", "envs.0.tune_on"):
        if keys.get(f"{env}.faults_per_problem"):  # the stand-in's programs are too short for the held-out kinds
            changes[f"{env}.validation_kinds"] = []
    if Path(keys.get("policies.0.folder", "")).name == "infill_policy":  # it reads hidden states of width 768
        changes |= {"backbones": ["models/wide"], "policies": [{"folder": "examples/infill_policy"}]}
    return [f"{key}={json.dumps(value)}" for key, value in changes.items()]


def flatten(value, path=""):
    """Return nested mappings and lists as one mapping, by the dotted keys that overrides use."""
    if not isinstance(value, dict | list):
        return {path.removeprefix("."): value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: leaf for name, item in items for key, leaf in flatten(item, f"{path}.{name}").items()}
