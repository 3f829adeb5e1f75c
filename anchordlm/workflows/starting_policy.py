"""Start GRPO from a saved policy, in place of a warm start."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from anchordlm.backbones.settings import SCRATCH
from anchordlm.core.limits import AnchorLimits
from anchordlm.core.task import Splits
from anchordlm.policy.card import read_policy_card
from anchordlm.policy.locating import find_policy
from anchordlm.policy.settings import PolicySettings
from anchordlm.policy.training_tasks import TrainingTasks
from anchordlm.recipes.schema import Recipe
from anchordlm.utils.errors import InputError
from anchordlm.utils.hub import ModelFiles
from anchordlm.utils.storage import CARD
from anchordlm.utils.validation import validate


def with_start(recipe: Recipe) -> Recipe:
    """The saved policy decides the kind, the model and the menu, and any limit that the recipe leaves out."""
    if not (policy := recipe.policy) or not (name := policy.start or _unless_a_model(policy.model)):
        return recipe
    card = read_policy_card(folder := find_policy(name))
    card.check_base_model()
    if card.is_for(recipe.backbone.model):
        card.check_backbone(f"--backbone in `anchordlm export {name}`, and start from that export")
    kind = card.kind
    if policy.kind and Path(policy.kind).name != Path(kind).name:
        raise InputError(f"policy.kind is {policy.kind}, but the policy in {name} is a {kind}. Leave policy.kind out.")
    section: dict[str, Any] = {
        **card.limits.model_dump(),
        **policy.model_dump(include=set(AnchorLimits.model_fields), exclude_unset=True),
        "start": str(folder) if Path(name).exists() else name,
        "kind": kind,
        "model": card.base_model if card.lora or card.scorer else str(folder),
        "guesses": card.guesses,
    }
    if card.scorer:
        section["scorer"] = card.scorer.model_dump()
    if card.lora:
        adapter = json.loads((folder / "adapter_config.json").read_bytes())
        section["lora"] = {"rank": adapter["r"], "alpha": adapter["lora_alpha"]}
    started = validate(Recipe, recipe.model_dump(exclude_unset=True) | {"policy": section})
    assert started.policy is not None
    if key := _contradicted(policy, started.policy):
        raise InputError(f"policy.{key} differs from that of the policy in {name}, which decides it. Leave it out.")
    return started


def _contradicted(stated: PolicySettings, saved: PolicySettings) -> str | None:
    """The key, if any, that the recipe states otherwise than the saved policy has it."""

    def menu(policy: PolicySettings) -> list[str]:  # a recipe's templates join it by themselves
        return [Path(source.name).name for source in policy.scorer.menu if source.name != "templates"]

    of_scorer = stated.scorer.model_fields_set if saved.is_scorer else set()
    differences = {
        "lora": stated.lora and stated.lora.model_dump() != (saved.lora and saved.lora.model_dump()),
        "guesses": "guesses" in stated.model_fields_set and saved.guesses and stated.guesses not in (0, saved.guesses),
        "scorer.menu": "menu" in of_scorer and menu(stated) != menu(saved),
        "scorer.states": "states" in of_scorer and stated.scorer.states != saved.scorer.states,
        "scorer.hidden": "hidden" in of_scorer and stated.scorer.hidden != saved.scorer.hidden,
    }
    return next((key for key, differs in differences.items() if differs), None)


def _unless_a_model(name: str) -> str | None:
    """A policy with all its weights is a causal LM like any other. One with an adapter or a scorer, or a run, isn't."""
    with suppress(InputError):  # the checks of a model will say what is wrong with it
        if name != SCRATCH and not (files := ModelFiles.open(name)).find("config.json") and files.find(CARD):
            return name
    return None


def without_learned(recipe: Recipe, splits: Splits) -> Splits:
    """Apply `evaluation.overlap` to the tasks that a saved policy has learned from, as the start or as the model."""
    if not (policy := recipe.policy):
        return splits
    name = policy.start or policy.model
    learned = TrainingTasks.load(find_policy(name) if policy.start else Path(name))
    split, overlap = recipe.evaluation.split, recipe.evaluation.overlap
    left_out = learned.left_out(splits, split, overlap, name, "this recipe")
    return splits.without(split, left_out)
