"""Read what earlier releases stored, as today's code expects it. No other module knows an older format.

Each function takes stored data of any version, and returns it in today's form. `utils.storage.FORMAT_VERSIONS` has the
current versions, and a newer one is refused. An optional field is added without a new version. No stored key depends on
the package's version. The labels given to `derive_seed`, and the order of the policies' `FEATURES`, `INPUTS` and the
scorer's `RULES`, are part of the formats.

- A backbone is a transformers or PEFT folder with a card, anchordlm.json. Version 2 added adapters and the denoiser.
  Version 3 added the coupling `logits` and the weight head. Older ones load as they are.
- A policy is a card with a transformers or PEFT folder, or with its network's safetensors file. The version also covers
  the text that it reads and writes. Version 1 is a writer, and version 2 is a guesser if it has guesses. Only version 4
  can be an export, which names its own files as `./NAME`.
- Runs of versions 1 to 3 identify their tasks by digests that leave out some fields. Up to version 4, `guesses: 0` may
  name a writer. Resuming an older run rewrites its card as version 5.

tests/stored keeps a small run of each version, which every later release must open.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

from safetensors import SafetensorError, safe_open

from anchordlm.core.fingerprint import fingerprint, rollout_fingerprint
from anchordlm.core.task import Splits
from anchordlm.utils.digests import digest, file_digest, is_ours
from anchordlm.utils.errors import InputError
from anchordlm.utils.own_modules import read_source
from anchordlm.utils.storage import read_versioned

Fields = dict[str, Any]


def read(path: Path, kind: str) -> Fields:
    """Read a versioned JSON file of this kind, from any release up to this one."""
    fields = read_versioned(path, kind)
    return _UPGRADES[kind](fields) if kind in _UPGRADES else fields


# The recipes and cards of runs and comparisons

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
    if is_resolved and settings["policy"].get("guesses") == 0:
        return settings | {"policy": _policy_section(settings["policy"])}
    return settings


def _run_card(card: Fields) -> Fields:
    if card["format_version"] >= 5:
        return card
    settings, defaults = dict(card["recipe"]), dict[str, Any]()
    if policy := settings.get("policy"):
        settings["policy"] = _policy_section(policy)
        if "guesses" not in policy:  # it began before there were guessers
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


# Policies and training checkpoints


def _kind_by_guesses(fields: Fields) -> str:
    return "guesser" if fields.get("guesses") else "writer"


def policy_card(fields: Fields) -> Fields:
    """Name the kind in a policy's card. Formats 1 and 2 never name it, and 3 and 4 may leave it to `guesses`."""
    return {**fields, "policy_kind": fields.get("policy_kind") or _kind_by_guesses(fields)}


def _policy_section(section: Fields) -> Fields:
    """Name the kind in the `policy` section of a stored run's recipe, and drop `guesses: 0`, which meant no guesses."""
    migrated = {**section, "kind": section.get("kind") or _kind_by_guesses(section)}
    if migrated.get("guesses") == 0:
        del migrated["guesses"]
    return migrated


def training_tasks(lines: Sequence[Fields]) -> list[Fields]:
    """Add `has_constraints` to the lines of training_tasks.jsonl. A special mark said so, or they had none."""
    special = digest(["marks with constraints"])
    has_constraints = any(special in line["marks"] for line in lines)
    return [
        {"has_constraints": has_constraints, **line, "marks": [mark for mark in line["marks"] if mark != special]}
        for line in lines
    ]


def checkpoint_sizes(checkpoint: Path, listing: str) -> dict[str, int | None]:
    """Parse a checkpoint's list of file sizes. Where that is empty, list each file that doesn't open, with no size."""
    if listing:
        return json.loads(listing)
    return {path.name: None for path in checkpoint.iterdir() if not _opens(path)}


def _opens(path: Path) -> bool:
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            safe_open(path, "pt")
    except (ValueError, SafetensorError):
        return False
    return path.suffix not in (".pt", ".pth") or is_zipfile(path)


def with_task_values(candidates: Iterable[Fields]) -> list[Fields]:
    """Give an empty `by_task` to early validation points and search trials, which kept only their summary scores."""
    return [candidate | {"by_task": candidate.get("by_task", {})} for candidate in candidates]


def validation_points(points: Iterable[Fields], rewards: str, without_imports: str) -> list[Fields]:
    """Give validation points today's digest of the rewards, where they have none or one that omits imported modules."""
    return [
        point | {"rewards_digest": rewards} if point.get("rewards_digest") in (None, without_imports) else point
        for point in with_task_values(points)
    ]


def muon_layers(model: Any, saved_matrices: int, present_matrices: int) -> list[Any]:
    """Return the layers that Muon trained in a checkpoint. With fewer matrices, it trained only `Linear` layers."""
    import torch

    if saved_matrices == present_matrices:
        return list(model.modules())
    return [module for module in model.modules() if isinstance(module, torch.nn.Linear)]


# The saved rollouts and probes of an evaluation


def records_with_costs(records: Sequence[Fields]) -> list[Fields]:
    """Drop the first release's saved rollouts. They hold no costs, so they have to be made again."""
    return [record for record in records if "flops" in record]


def regraded_search(
    search: list[Fields],
    regrade_trial: Callable[[Fields], Fields],
    before: Mapping[str, Fields],
    after: Mapping[str, Fields],
) -> list[Fields]:
    """Return a tuned arm's search with each trial graded again.

    Early searches hold only scores. Such a search is kept unless a grade differs between `before` and `after`, which
    are the arm's held-out records by task.
    """
    if all("rollouts" in trial for trial in search):
        return [regrade_trial(trial) for trial in search]
    has_changed = any(_outcome(before[task_id]) not in (None, _outcome(record)) for task_id, record in after.items())
    return [] if has_changed else search


def _outcome(record: Fields) -> tuple[bool | None, float | None] | None:
    return None if record["status"] == "grader_fault" else (record["success"], record["reward"])


def first_rewards(
    card: Fields | None = None, last_rewards: Callable[[], Sequence[Any]] = tuple, rewards: Sequence[Any] = ()
) -> Fields:
    """Return the rewards that are part of a comparison's cell names. A new comparison, with no `card`, has none.

    Up to 0.1.0 a cell was named after the rewards that its folder began with. The oldest cards don't record those, so
    `last_rewards` builds them from the folder's recipe.yaml. If that fails, today's `rewards` stand in.
    """
    if card is None:
        return {"parts": [], "are_ours": True}
    if "first_rewards" in card:
        return card["first_rewards"]
    try:
        return _reward_names(last_rewards())
    except InputError:
        return _reward_names(rewards)


def _reward_names(rewards: Sequence[Any]) -> Fields:
    parts = []
    for reward in rewards:
        settings = reward.settings
        part = [reward.name, reward.weight, ":" in settings.name and file_digest(reward.source)]
        if settings.options or settings.label:
            part += [settings.name.rpartition(":")[2], json.dumps(settings.options, sort_keys=True)]
        parts.append(part)
    return {"parts": parts, "are_ours": all(is_ours(reward.source) for reward in rewards)}


def has_graded_map(probes: Fields) -> bool:
    """Return whether saved probes hold an early reward map, which has its rewards in place of its rollouts."""
    return "rewards" in probes.get("reward_map", {})


def has_outdated_map(probes: Fields, first: Fields, rewards: Sequence[Any]) -> bool:
    """Return whether saved probes hold an early reward map that other rewards than `rewards` may have graded."""
    return has_graded_map(probes) and not (first["are_ours"] and first == _reward_names(rewards))


# results.json and rollouts.jsonl

_BASELINE = "none"
_SHARED_BY_ROWS = {"revision": "backbone_revision", "device": "device", "dtype": "dtype", "decoding": "decoding"}


def upgrade_results(
    stored: Fields, describe_arm: Callable[[str], str], holm: Callable[[Sequence[float]], list[float]]
) -> Fields:
    """Return the results with the fields that earlier releases left out. Stored figures are kept as they are.

    `describe_arm` gives an arm's description from its name, and `holm` corrects a family of p-values.
    """
    results: Fields = {"statistics_version": 1} | stored
    if not results.get("seeds") and results.get("seed") is not None:
        results["seeds"] = [results["seed"]]
    results["rows"] = [_upgrade_row(row, results, describe_arm) for row in results.get("rows") or ()]
    results["pairs"] = [_upgrade_pair(pair) for pair in results.get("pairs") or ()]

    baselines = {_name(row) for row in results["rows"]}
    tests = list(results["pairs"])
    for row in results["rows"]:
        if _baseline_name(row) != _name(row) and _baseline_name(row) in baselines:
            tests.append(row)
        else:
            row.pop("p_adjusted", None)
    tests = [test for test in tests if test.get("p_value") is not None]
    if all(test.get("p_adjusted") is None for test in tests):
        for test, adjusted in zip(tests, holm([test["p_value"] for test in tests]), strict=True):
            test["p_adjusted"] = adjusted
    return results


def _upgrade_row(stored: Fields, results: Fields, describe_arm: Callable[[str], str]) -> Fields:
    row: Fields = {"env": "", "setting": "", "policy": None, "kind": "diffusion"} | stored
    defaults = {
        "model": row.get("backbone"),
        "description": describe_arm(row.get("arm", "")),
        "scored_tasks": row.get("tasks"),
    }
    if row["kind"] == "diffusion":
        defaults |= {field: results.get(top_level) for field, top_level in _SHARED_BY_ROWS.items()}
    return defaults | row


def _upgrade_pair(pair: Fields) -> Fields:
    setting = pair.get("setting", "")
    return {"arm": _BASELINE, "first_setting": setting, "second_setting": setting} | pair


def add_gained_and_lost(results: Fields, read_rollouts: Callable[[], Iterable[Any]]) -> None:
    """Give the first release's rows the tasks that they gained and lost. Rollouts are read only if a row lacks them."""
    rows = [row for row in results["rows"] if "gained" not in row and row.get("seeds", 1) == 1]
    rows = [row for row in rows if row.get("p_value") is not None and _baseline_name(row) != _name(row)]
    if not rows:
        return
    solved: dict[tuple[str, ...], dict[str, bool]] = defaultdict(dict)
    for record in read_rollouts():
        if isinstance(record, dict) and "task_id" in record:  # the report names a damaged line
            solved[_name(record)][record["task_id"]] = bool(record.get("success"))
    for row in rows:
        ours, theirs = solved[_name(row)], solved[_baseline_name(row)]
        if shared := [task for task in ours if task in theirs]:
            row["gained"] = [task for task in shared if ours[task] > theirs[task]]
            row["lost"] = [task for task in shared if ours[task] < theirs[task]]


def has_unknown_graders(figures: Fields) -> bool:
    """Return whether results or measures predate the record of what graded them, and were never regraded."""
    return "graded_by" not in figures and not figures.get("trained_with_rewards")


def upgrade_rollout(record: Fields, seed: int | None) -> Fields:
    """Return a line of a run's rollouts.jsonl with the fields that the first release left out."""
    return {"seed": seed, "peak_memory": None} | record


def _name(row: Fields) -> tuple[str, ...]:
    return tuple(row.get(field) or "" for field in ("backbone", "env", "setting", "arm", "policy"))


def _baseline_name(row: Fields) -> tuple[str, ...]:
    backbone, env, setting, arm, _ = _name(row)
    return backbone, env, "" if arm == _BASELINE else setting, _BASELINE, ""


_UPGRADES = {"run": _run_card, "comparison": _comparison_card, "policy": policy_card}
