"""Read what earlier releases stored, as today's code expects it. No other module knows an older format.

Each function takes stored data of any version, and returns it in today's form. docs/architecture.md lists the formats.
"""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from anchordlm.core.fingerprint import fingerprint, rollout_fingerprint
from anchordlm.core.migrations_policy import policy_section
from anchordlm.core.task import Splits
from anchordlm.utils.own_modules import read_source
from anchordlm.utils.storage import read_versioned

Fields = dict[str, Any]


def read(path: Path, kind: str) -> Fields:
    """Read a versioned JSON file of this kind, from any release up to this one."""
    fields = read_versioned(path, kind)
    return _UPGRADES[kind](fields) if kind in _UPGRADES else fields


# Runs and comparisons

_LATER_ARMS = ["none_tuned", "best_of_n"]  # became defaults in the release that first stopped finished rows early
# What a run did that began before these recipe keys existed.
_ORIGINAL_DEFAULTS = {("warm_start", "search_tasks"): 0, ("grpo", "validate_every"): 0}
# Keys that every stored recipe states, whether or not the user did.
_RESOLVED = {"seed", "device", "finetune", "decoding", "warm_start", "grpo", "rewards", "evaluation", "logging"}
_RESOLVED_POLICY = {"model", "size", "lora", "max_anchors", "max_tokens"}
_EDITED = "edited"  # stands for the digest of a plug-in that a run knew only by a file, which has changed since


def recipe(settings: Fields) -> Fields:
    """Upgrade a run's recipe.yaml, or a copy of one. A recipe that a user wrote is returned as it is."""
    policy = settings.get("policy")
    is_resolved = isinstance(policy, dict) and policy.keys() >= _RESOLVED_POLICY and settings.keys() >= _RESOLVED
    return settings | {"policy": policy_section(settings["policy"])} if is_resolved else settings


def _run_card(card: Fields) -> Fields:
    if card["format_version"] >= 5:
        return card
    settings, defaults = dict(recipe(card["recipe"])), dict[str, Any]()
    if (
        card["recipe"].get("policy") and "guesses" not in card["recipe"]["policy"]
    ):  # it began before there were guessers
        defaults["policy.kind"] = "writer"
    for (section, key), value in _ORIGINAL_DEFAULTS.items():
        if settings.get(section) and key not in settings[section]:
            settings[section] = settings[section] | {key: value}
            defaults[f"{section}.{key}"] = value
    is_recent = "cpu_dtype" in card
    began_with = {"cpu_dtype": "float32", "arms_left_out": [] if is_recent else _LATER_ARMS, "stop_early": is_recent}
    return {"data": None, "revisions": {}} | began_with | card | {"recipe": settings, "original_defaults": defaults}


def _comparison_card(card: Fields) -> Fields:
    left_out = card.get("arms_left_out", _LATER_ARMS)
    return {"cpu_dtype": "float32", "arms_left_out": left_out, "stop_early": not left_out} | card


def run_identity(card: Fields, current: Fields, splits: Splits) -> Fields:
    """Replace an older run's digests with today's, wherever they are of the same tasks and code as `current`.

    An old digest can't be converted, so it is computed again the old way from `splits` and the plug-ins' files.
    """
    card = dict(card)
    if card["format_version"] < 5:
        card["tasks"] = current["tasks"] if card["tasks"] == _task_digests(splits, card["format_version"]) else []
        with_built_in = fingerprint((task for task in splits.all if task.verifier), with_imports=False)
        if card.get("verifiers") in (None, with_built_in):  # formats 1 to 3 have none, and 4 also counts ours
            card["verifiers"] = current["verifiers"]
    if "reward_files" in card:
        for field in ("training_code", "evaluation_code"):
            card[field] = _code_from_files(card, field, current)
    return card


def _task_digests(splits: Splits, format_version: int) -> str | list[str]:
    each_split = {"train": splits.train, "validation": splits.validation, "test": splits.test}
    if format_version == 4:
        return [fingerprint(tasks, with_verifiers=False, with_imports=False) for tasks in each_split.values()]
    if format_version == 3:
        return [rollout_fingerprint(tasks, with_verifiers=False) for tasks in each_split.values()]
    hashed = hashlib.sha256()
    for split, tasks in each_split.items():
        for task in tasks:
            hole = task.hole and (task.hole.prefix, task.hole.suffix, task.hole.length)
            content = (split, task.task_id, task.statement, task.setup, task.tests, task.solutions, hole)
            cases = task.cases and (task.cases.count, task.cases.function, task.cases.rule, task.cases.tolerance)
            more = (task.starter, task.harness, task.answer, cases)
            hashed.update(ascii(content + more if any(more) else content).encode())
    return hashed.hexdigest()


def _code_from_files(card: Fields, field: str, current: Fields) -> dict[str, str]:
    """Up to format 4, a run knew each plug-in only by the SHA-256 of its file, in `reward_files`."""
    files = {
        path.name: hashlib.sha256(read_source("", path).text).hexdigest() for path in _plugin_files(current["recipe"])
    }
    code = {key: value for key, value in card.get(field, {}).items() if value != _EDITED}
    for key, value in current[field].items():
        file = key.partition(" ")[2].rpartition(":")[0]
        if key not in code and file in card["reward_files"]:
            code[key] = value if card["reward_files"][file] == files.get(file) else _EDITED
    return code


def _plugin_files(settings: Any) -> Iterator[Path]:
    """Yield the file of each `file.py:name` that a recipe holds."""
    if isinstance(settings, dict | list):
        for value in settings.values() if isinstance(settings, dict) else settings:
            yield from _plugin_files(value)
    elif isinstance(settings, str) and (path := Path(settings.rpartition(":")[0])).suffix == ".py" and path.is_file():
        yield path


_UPGRADES = {"run": _run_card, "comparison": _comparison_card}
