"""Edits to the user's own code since a run began: what they outdate, and how far training had come."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from anchordlm.core.fingerprint import fingerprint
from anchordlm.core.task import Splits
from anchordlm.policy.settings import SourceSettings
from anchordlm.policy.sources import source_identity
from anchordlm.recipes.schema import Recipe
from anchordlm.training.checkpoints import newest_step
from anchordlm.utils.digests import digest, is_ours
from anchordlm.utils.errors import InputError
from anchordlm.utils.logging import log
from anchordlm.utils.plugins import code_of, find
from anchordlm.utils.storage import VALIDATION, read_lines, write_lines

Card = dict[str, Any]  # a run's anchordlm.json
Code = dict[str, str]  # digests of plug-ins by their role and name, such as "reward mine.py:letters"
GRADING = ("reward", "verifier")
_OF_THE_BACKBONE = ("labeller", "estimator", "family")


def training_code(recipe: Recipe, splits: Splits | None = None) -> Code:
    """The user's code that training runs."""
    names = [("reward", reward.name) for reward in recipe.rewards if not is_ours(find("reward", reward.name))]
    optional = [
        ("family", recipe.backbone.family),
        ("labeller", recipe.finetune.labels_in_use if recipe.finetune else None),
        ("estimator", recipe.reinforce.estimator if recipe.reinforce else None),
    ]
    if policy := recipe.policy:
        optional += [("kind", policy.kind), *(("source", source.name) for source in policy.scorer.menu)]
    names += [(role, name) for role, name in optional if name and ":" in name]
    code = _by_key((role, name, code_of(name)) for role, name in names)
    if splits and (verified := [task for task in splits.all if task.verifier and not is_ours(task.verifier)]):
        code["verifier verifier"] = fingerprint(verified)  # its role, which is also its name
    return code


def policy_code(kind: str | None, menu: Iterable[SourceSettings]) -> Code:
    """The user's code that a policy runs, with any files that its sources are given."""
    parts = [("source", source.name, source_identity(source)) for source in menu if ":" in source.name]
    return _by_key([*parts, ("kind", kind, code_of(kind))] if kind and ":" in kind else parts)


def evaluation_code(recipe: Recipe) -> Code:
    """The user's code that the evaluation's rollouts depend on."""
    if not recipe.policy:
        return {}
    arms = _by_key(("arm", arm, code_of(arm)) for arm in recipe.evaluation.arms if ":" in arm)
    return arms | policy_code(recipe.policy.kind, recipe.policy.scorer.menu)


def _by_key(plugins: Iterable[tuple[str, str, str]]) -> Code:
    """A key holds no path, so that a project can move."""
    code: Code = {}
    for role, name, its_digest in plugins:
        key = f"{role} {Path(name).name}"
        code[key] = digest([code.get(key), its_digest])
    return code


def edited(stored: Card, current: Card, field: str, roles: Collection[str] | None = None) -> list[str]:
    """The keys of `training_code` or `evaluation_code` that differ. An earlier release recorded only the files."""

    def differs(key: str) -> bool:
        if key in stored.get(field, {}):
            return stored[field][key] != current[field][key]
        file = key.partition(" ")[2].rpartition(":")[0]
        return file in stored["reward_files"] and stored["reward_files"][file] != current["reward_files"].get(file)

    return [key for key in current[field] if (roles is None or key.partition(" ")[0] in roles) and differs(key)]


def names_of(keys: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(key.partition(" ")[2].rpartition(":")[2] for key in keys))


def is_trained(folder: Path, recipe: Recipe) -> bool:
    return (folder / ("policy" if recipe.policy else "backbone")).exists()


def check_edits(folder: Path, stored: Card, current: Card, recipe: Recipe) -> None:
    """Refuse an edit that only training a backbone again could follow.

    Where a reward has changed too, the edit is taken for one to that reward, since the two may share a file.
    """
    keys, rewards = edited(stored, current, "training_code"), edited(stored, current, "training_code", GRADING)
    of_backbone = edited(stored, current, "training_code", _OF_THE_BACKBONE)
    is_of_finished_rl = rewards and recipe.reinforce and not recipe.policy and is_trained(folder, recipe)
    if is_of_finished_rl or (of_backbone and not rewards and (folder / "metrics.jsonl").exists()):
        raise InputError(
            f"{folder} holds another run: the code of {', '.join(names_of(keys))}, or a module that it imports, has "
            "changed since it was trained with. Restore that, or choose another --out."
        )


def with_edits(folder: Path, stored: Card, current: Card, recipe: Recipe) -> Card:
    """The run's card, with the code that training goes on with and the step at which that took over."""
    keys = edited(stored, current, "training_code")
    if is_trained(folder, recipe) or not keys:
        unedited = {key: value for key, value in current["training_code"].items() if key not in keys}
        stored = stored | {"training_code": unedited | stored.get("training_code", {})}
        if of_backbone := edited(stored, current, "training_code", _OF_THE_BACKBONE):
            log.warning(
                "The backbone stays as it was trained, before the edit to %s.", ", ".join(names_of(of_backbone))
            )
        return stored
    names, changes = names_of(keys), stored.get("reward_changes", [])
    place, stage_folder = _progress(folder, recipe)
    if place["step"] or place.get("round", 1) > 1 or (recipe.reinforce and place["stage"] == "grpo"):
        same = [change for change in changes if change | {"names": None} == place | {"names": None}]
        names = list(dict.fromkeys([*(name for change in same for name in change["names"]), *names]))
        changes = [*(change for change in changes if change not in same), place | {"names": names}]
        log.warning(
            "The code of %s has changed. What %s has learned up to step %d stays, and it goes on with the new code. "
            "The run records that step. To train with the new code alone, choose another --out.",
            ", ".join(names),
            place["stage"] + (f" in round {place['round']}" if "round" in place else ""),
            place["step"],
        )
    if (points := stage_folder / VALIDATION).exists():  # so that validation measures the start again
        write_lines(points, [point | {"rewards_digest": "outdated"} for point in read_lines(points)])
    now = {key: current[key] for key in ("training_code", "reward_files")}
    return stored | now | ({"reward_changes": changes} if changes else {})


def _progress(folder: Path, recipe: Recipe) -> tuple[dict[str, Any], Path]:
    """The stage and the step from which training on rewards goes on, and that stage's folder."""
    place: dict[str, Any] = {"stage": "grpo"}
    if recipe.reinforce and not (folder / "backbone").exists():
        place["stage"] = "reinforce"
    elif recipe.alongside:
        rounds = range(1, recipe.alongside.rounds + 1)
        place["round"] = next((n for n in rounds if not (folder / f"rounds/{n}/policy").exists()), rounds[-1])
        folder = folder / "rounds" / str(place["round"])
    is_over = (folder / "policy").exists()
    place["step"] = recipe.grpo.steps if is_over else newest_step(folder / "checkpoints" / place["stage"])
    return place, folder
