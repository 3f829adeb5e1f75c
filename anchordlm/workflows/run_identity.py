"""What a run was made with, and whether a recipe is still that run's."""

import hashlib
import platform
from collections.abc import Collection
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from anchordlm.backbones.settings import SCRATCH
from anchordlm.core.fingerprint import fingerprint, format_2_fingerprint, rollout_fingerprint
from anchordlm.core.task import Splits
from anchordlm.recipes.schema import Recipe
from anchordlm.training.settings import ORACLE
from anchordlm.utils.devices import dtype_name, pick_device, pick_dtype
from anchordlm.utils.digests import digest
from anchordlm.utils.errors import InputError
from anchordlm.utils.hub import hub_revision, in_hub_cache, weights_digest
from anchordlm.utils.own_modules import read_source
from anchordlm.utils.plugins import code_of
from anchordlm.utils.storage import FORMAT_VERSIONS
from anchordlm.utils.validation import validate
from anchordlm.workflows.edits import GRADING, edited, evaluation_code, training_code

_PACKAGES = (
    "anchordlm",
    "torch",
    "transformers",
    "trl",
    "peft",
    "accelerate",
    "datasets",
    "tokenizers",
    "tree-sitter",
    "math-verify",
)
# Keys that may change between a run and its resumption. The tasks themselves are compared, so their source may move.
_FREE_KEYS = (
    "device",
    "cache",
    "backbone.batch_size",
    "backbone.compile",
    "backbone.cuda_graphs",
    "evaluation.overlap",
)
_FREE_ENDINGS = (
    "env.data",
    ".data.train",
    ".data.validation",
    ".data.test",
    ".activation_checkpointing",
    "env.name",
    "env.source",
    ".every",
    ".report_to",
    ".save_every",
    ".accumulation",
    "vllm.url",
    ".memory_share",
)
_MODEL_KEYS = ("backbone.model", "backbone.adapter", "reinforce.anchors", "policy.model", "policy.start")
_PLUGIN_KEYS = ("backbone.family", "finetune.labels", "policy.kind", "reinforce.estimator")
# What an older run did, by the keys that it didn't have.
BEFORE_KEYS = {"policy": {"guesses": 0}, "warm_start": {"search_tasks": 0}, "grpo": {"validate_every": 0}}


def cpu_dtype() -> str:
    """What `auto` stands for on a CPU."""
    return dtype_name(pick_dtype(pick_device("cpu")))


def versions() -> dict[str, str]:
    return {"python": platform.python_version(), **{name: version(name) for name in _PACKAGES}}


def family_code(family: str | None) -> list[str]:
    """The digest of a user's own family of backbones. Empty for a built-in one."""
    return [code_of(family)] if family and ":" in family else []


def _own_files(recipe: Recipe) -> dict[str, str]:
    keys = _flatten(recipe.model_dump())
    names = [reward.name for reward in recipe.rewards] + recipe.evaluation.arms
    names += [keys.get(key) or "" for key in _PLUGIN_KEYS if key != "backbone.family"]
    names += [source.name for source in recipe.policy.scorer.menu] if recipe.policy else []
    files = [Path(name.rpartition(":")[0]) for name in names]
    return {path.name: hashlib.sha256(read_source("", path).text).hexdigest() for path in files if path.is_file()}


def _models(recipe: Recipe) -> dict[str, str]:
    """Every model that it names, by key."""
    keys = _flatten(recipe.model_dump())
    return {key: keys[key] for key in _MODEL_KEYS if keys.get(key) not in (None, SCRATCH, ORACLE)}


def describe_run(recipe: Recipe, splits: Splits, data: str | None) -> dict[str, Any]:
    models = _models(recipe)
    revisions = {key: (in_hub_cache(name) or (name, hub_revision(name)))[1] for key, name in models.items()}
    return {
        "recipe": recipe.model_dump(),
        "tasks": _fingerprints(splits, FORMAT_VERSIONS["run"]),
        "verifiers": fingerprint((task for task in splits.all if task.verifier), with_imports=False),
        "data": data,
        "model_folders": {key: weights_digest(Path(name)) for key, name in models.items() if Path(name).is_dir()},
        "revisions": {key: revision for key, revision in revisions.items() if revision},
        "reward_files": _own_files(recipe),
        "training_code": training_code(recipe, splits),
        "evaluation_code": evaluation_code(recipe),
        "cpu_dtype": cpu_dtype(),
        "versions": versions(),
    }


def _fingerprints(splits: Splits, format_version: int) -> str | list[str]:
    """Of the tasks, as a run of that format stored them."""
    if format_version < 3:
        return format_2_fingerprint(splits)
    of_tasks = rollout_fingerprint if format_version == 3 else partial(fingerprint, with_imports=False)
    return [of_tasks(tasks, with_verifiers=False) for tasks in (splits.train, splits.validation, splits.test)]


def check_same_run(
    folder: Path, stored: dict[str, Any], current: dict[str, Any], splits: Splits, free: Collection[str]
) -> None:
    """`free` names what may differ this time: keys of the recipe, `verifiers` and `revisions`."""
    there, here = _identity(stored), _identity(current)
    if there["grpo.validate_every"] and here["grpo.validate_every"]:  # it changes no step of training
        free = [*free, "grpo.validate_every"]
    differences = [
        f"{key} is {there.get(key)!r} there and {here.get(key)!r} here"
        for key in {**there, **here}
        if there.get(key) != here.get(key) and key not in (*_FREE_KEYS, *free) and not key.endswith(_FREE_ENDINGS)
    ]
    if stored.get("data") != current["data"]:
        differences.append("the content of finetune.data differs")
    is_present = stored["format_version"] == FORMAT_VERSIONS["run"]
    tasks = current["tasks"] if is_present else _fingerprints(splits, stored["format_version"])
    if not differences and stored["tasks"] != tasks:
        raise InputError(
            f"{folder} holds another run: its tasks differ from those that this recipe gives, because the data or the "
            f"env has changed, or another release made them. The folder is untouched, and `anchordlm report {folder}` "
            "still opens a finished run. Choose another --out, or go on with the data and release that it began with."
        )
    if stored.get("verifiers", current["verifiers"]) != current["verifiers"] and "verifiers" not in free:
        differences.append("its tasks' verifier, or the file that holds it, differs")
    if differences:
        cause = "; ".join(differences[:3])
        raise InputError(
            f"{folder} holds another run: {cause}. Choose another --out, or go on with that run by giving "
            f"{folder / 'recipe.yaml'} as the recipe."
        )
    for key, revision in stored.get("revisions", {}).items() if "revisions" not in free else ():
        if (now := current["revisions"].get(key)) != revision:
            raise InputError(
                f"{there[key]} was at revision {revision} when this run began, and is at {now} now. Choose another "
                f"--out, or go on with the old one: add {key}=$(hf download -q {there[key]} --revision {revision})."
            )


def has_other_rewards(stored: dict[str, Any], recipe: Recipe, splits: Splits | None = None) -> bool:
    """Whether a run was trained with other rewards, or other code of theirs. With `splits`, verifiers count too."""
    current = {"training_code": training_code(recipe, splits), "reward_files": _own_files(recipe)}
    is_edited = bool(edited(stored, current, "training_code", GRADING))
    return is_edited or _rewards(stored_recipe(stored)) != _rewards(recipe)


def rewards_digest(recipe: Recipe, files: dict[str, str] | None = None) -> str:
    """Of its rewards and their files. `files` holds those files' digests, where they are a stored run's."""
    files = _own_files(recipe) if files is None else files
    return digest(
        [_rewards(recipe), [files.get(Path(reward.name.rpartition(":")[0]).name) for reward in recipe.rewards]]
    )


def stored_recipe(card: dict[str, Any]) -> Recipe:
    older = {name: keys | card["recipe"][name] for name, keys in BEFORE_KEYS.items() if card["recipe"][name]}
    return validate(Recipe, card["recipe"] | older)


def _rewards(recipe: Recipe) -> list[tuple[Any, ...]]:
    return [
        (Path(reward.name).name, reward.weight, *filter(None, [reward.label, _movable(reward.options)]))
        for reward in recipe.rewards
    ]


def _identity(card: dict[str, Any]) -> dict[str, Any]:
    """The recipe by dotted key. No path is left in it, so that a project can move."""
    recipe = stored_recipe(card)
    models = {key: f"a folder with weights {weights}" for key, weights in card["model_folders"].items()}
    models |= {key: cached[0] for key, name in _models(recipe).items() if (cached := in_hub_cache(name))}
    keys = _flatten(recipe.model_dump())
    plugins = {key: Path(keys[key]).name for key in _PLUGIN_KEYS if keys.get(key)}
    arms = [Path(arm).name for arm in recipe.evaluation.arms]
    menu = [(Path(source.name).name, source.options) for source in recipe.policy.scorer.menu] if recipe.policy else None
    return keys | {"policy.scorer.menu": menu, "rewards": _rewards(recipe), "evaluation.arms": arms} | plugins | models


def _movable(options: dict[str, Any]) -> dict[str, Any]:
    """A path counts by its name. A stored recipe may still hold it as it was typed, such as ./log.txt."""
    return {
        key: Path(value).name if isinstance(value, str) and value.startswith(("/", "./", "../")) else value
        for key, value in options.items()
    }


def _flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in settings.items():
        flat.update(_flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value})
    return flat
