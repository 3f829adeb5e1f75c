"""Reopen a finished run, for more steps or another evaluation. What it had produced stays, under another name."""

import os
import shutil
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

from anchordlm.evaluation.arms import ARMS, find_arms
from anchordlm.recipes.schema import Recipe
from anchordlm.training.checkpoints import newest_step
from anchordlm.utils.logging import log
from anchordlm.utils.storage import EVALUATION, MEASURES, VALIDATION, atomic
from anchordlm.workflows.edits import names_of

RESULTS = ("results.json", "rollouts.jsonl")


def longer_stage(folder: Path, card: dict[str, Any], recipe: Recipe) -> str | None:
    """The recipe's last stage, if it has more steps than the stored run's, or takes back a part of an extension."""
    name = "grpo" if recipe.policy else next(reversed(recipe.tunings), None)
    if not name or recipe.alongside or not card["recipe"].get(name):
        return None
    steps, before = getattr(recipe, name).steps, card["recipe"][name]["steps"]
    if steps >= before:
        return name if steps > before else None
    kept, checkpoints = _numbers(folder, _trained(name)), _numbers(folder / "checkpoints" / name, "checkpoint")
    is_under_way = bool(kept) and not (folder / _trained(name)).exists()
    return name if is_under_way and steps >= max(kept + checkpoints) else None


def _trained(stage: str) -> str:
    return "policy" if stage == "grpo" else "backbone"


def _numbers(folder: Path, name: str) -> list[int]:
    """Each N of a NAME-N in the folder."""
    endings = (path.name.removeprefix(f"{name}-") for path in folder.glob(f"{name}-*"))
    return [int(ending) for ending in endings if ending.isdecimal()]


def unused_names(paths: Sequence[Path], tag: str) -> dict[Path, Path]:
    """For each path that exists, NAME-TAG beside it. If any of those is taken, NAME-TAG-2, and so on."""
    tags = (tag if number == 1 else f"{tag}-{number}" for number in count(1))
    choices = ({path: path.with_stem(f"{path.stem}-{each}") for path in paths if path.exists()} for each in tags)
    return next(names for names in choices if not any(map(os.path.lexists, names.values())))


def keep_earlier(*paths: Path) -> None:
    """Copy results that are about to be replaced to NAME-earlier."""
    kept = unused_names(paths, "earlier")
    for path, copy in kept.items():
        with atomic(copy) as unfinished:
            shutil.copyfile(path, unfinished)
    if kept:
        log.info("The earlier figures stay in %s.", next(iter(kept.values())))


def forget_evaluation(folder: Path, recipe: Recipe, edited: Sequence[str]) -> None:
    """Have the rollouts made again that depend on these keys of `evaluation_code`."""
    if (folder / "policy").exists():
        log.warning(
            "The code of %s has changed, so its rollouts are made again. The policy stays as it was trained.",
            ", ".join(names_of(edited)),
        )
    keep_earlier(*(folder / name for name in RESULTS))
    for name in RESULTS:
        (folder / name).unlink(missing_ok=True)
    _drop_rollouts(folder, recipe, of_policy=any(not key.startswith("arm ") for key in edited))


def _drop_rollouts(folder: Path, recipe: Recipe, of_policy: bool) -> None:
    """Remove the saved rollouts of the user's own arms and, with `of_policy`, of all that depend on the policy."""
    for arm in find_arms(recipe.evaluation.arms):
        if arm.name not in ARMS or (of_policy and (arm.needs_policy or arm.is_tuned)):
            for suffix in ("", "_search"):
                (folder / EVALUATION / f"{arm.name}{suffix}.jsonl").unlink(missing_ok=True)


def reopened(folder: Path, card: dict[str, Any], stage: str, recipe: Recipe) -> dict[str, Any]:
    """Returns the run's new card. Until that is saved, calling this again does no harm."""
    before, steps = card["recipe"][stage]["steps"], getattr(recipe, stage).steps
    trained = _trained(stage)
    names = (*RESULTS, trained) if stage == "grpo" else (MEASURES, trained)
    kept = unused_names([folder / name for name in names], str(before))
    if (folder / trained).exists():
        where = kept[folder / trained].name
        log.info("Extending %s to %d steps. The %s of %d steps stays as %s.", stage, steps, trained, before, where)
    for path, new_path in kept.items():
        path.rename(new_path)
    _drop_rollouts(folder, recipe, of_policy=True)
    if not newest_step(folder / "checkpoints" / stage):
        (folder / VALIDATION).unlink(missing_ok=True)
        if before:
            log.warning("%s has no checkpoint, so it is run again from its first step.", stage)
    return card | {"recipe": card["recipe"] | {stage: card["recipe"][stage] | {"steps": steps}}}
