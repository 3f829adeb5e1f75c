"""Find the keys of a recipe that ask for something which its other keys switch off."""

from collections.abc import Iterator
from functools import reduce
from typing import Any, NamedTuple

from anchordlm.backbones.settings import SCRATCH, Size
from anchordlm.core.decoding import LEFT_TO_RIGHT_KEYS, Decoding
from anchordlm.recipes.comparison import Comparison
from anchordlm.recipes.schema import Recipe
from anchordlm.training.settings import Finetune

_LOOP = ["loop_start", "loop_end", "loop_visible"]


class UnusedKey(NamedTuple):
    key: str
    value: Any
    needs: str  # what it would be read with


Rule = tuple[str, list[str], str]  # a section, those of its keys that aren't read, and what they need


def unused_keys(recipe: Recipe | Comparison) -> list[UnusedKey]:
    """Return the keys that differ from their defaults, and yet would have no effect."""
    found = []
    for path, keys, needs in _recipe_rules(recipe) if isinstance(recipe, Recipe) else _comparison_rules(recipe):
        section = reduce(_inner, path.split(".") if path else (), recipe)
        changed = section.model_dump(include=set(keys), exclude_defaults=True)
        found += [UnusedKey(f"{path}.{key}".removeprefix("."), value, needs) for key, value in changed.items()]
    return found


def has_value(recipe: Recipe | Comparison, unused: UnusedKey) -> bool:
    """Whether another recipe gives the key that same value."""
    try:
        return reduce(_inner, unused.key.split("."), recipe) == unused.value
    except (AttributeError, IndexError):  # it has no such section
        return False


def _decoding_rules(decoding: Decoding, path: str = "decoding") -> Iterator[Rule]:
    if not decoding.remask:
        yield path, ["remask_rate"], f"{path}.remask"
    if decoding.remask != "loop":
        yield path, _LOOP, f"{path}.remask=loop"


def _inner(section: Any, name: str) -> Any:
    return section[int(name)] if name.isdecimal() else getattr(section, name)


def _recipe_rules(recipe: Recipe) -> Iterator[Rule]:
    backbone, policy = recipe.backbone, recipe.policy
    if recipe.seeds and recipe.seed not in recipe.seeds:
        yield "", ["seed"], "seeds=null"
    if backbone.model == SCRATCH and (backbone.family or backbone.size.layers < 2):
        yield "backbone.size", ["window"], "two or more layers, and no backbone.family"
    if backbone.model == SCRATCH:
        yield "backbone", ["adapter"], "a pretrained backbone.model"
    else:
        yield "backbone.size", list(Size.model_fields), "backbone.model=scratch"
    if policy and (policy.model != SCRATCH or policy.is_scorer):
        yield "policy.size", list(Size.model_fields), "a writer or a guesser with policy.model=scratch"
    if recipe.finetune:
        yield from _finetune_rules(recipe, recipe.finetune)
    if recipe.reinforce and not recipe.reinforce.anchors:
        yield "reinforce", ["anchored_share"], "reinforce.anchors"
    if recipe.acot:
        yield (
            "decoding",
            [*Decoding.model_fields.keys() - LEFT_TO_RIGHT_KEYS],
            "a diffusion backbone, and acot trains none",
        )
    yield from _decoding_rules(recipe.decoding)
    if policy and policy.is_scorer and not policy.lora:
        needs = "a causal LM to train, which a scorer has only with policy.lora"
        yield "warm_start", ["source", "spans"], needs
    elif recipe.warm_start.source != "rollouts":
        yield "warm_start", ["draft_tasks", "draft_samples", "draft_temperature"], "warm_start.source=rollouts"


def _finetune_rules(recipe: Recipe, finetune: Finetune) -> Iterator[Rule]:
    if finetune.objective != "anchored" and finetune.anchor_weight:
        yield "finetune", ["anchor_weight", "ramp_share"], "finetune.objective=anchored"
    if finetune.objective != "anchored" and finetune.labels != finetune.labels_in_use:
        yield "finetune", ["labels"], "finetune.objective=anchored or finetune.predict_weights"
    if finetune.labels != "rare":
        yield "finetune", ["rare_count"], "finetune.labels=rare"
    if recipe.backbone.family != "causal":
        yield "finetune", ["anneal_share"], "backbone.family=causal"
    if finetune.data and "text" in finetune.data.fields and len(finetune.data.fields) > 1:
        yield "finetune.data", ["fields"], "either text, or prompt and response"
    if finetune.lora and recipe.reinforce and recipe.reinforce.lora not in (None, finetune.lora):
        yield "reinforce.lora", ["rank", "alpha"], "finetune.lora=null, since it trains that adapter further"


def _comparison_rules(comparison: Comparison) -> Iterator[Rule]:
    may_remask = "remask" in comparison.sweeps or any(entry.decoding.remask for entry in comparison.backbones)
    if not may_remask:
        yield from _decoding_rules(comparison.decoding)
    for index, entry in enumerate(comparison.backbones):
        path = f"backbones.{index}.decoding"
        if entry.engine != "diffusion":
            yield path, [*Decoding.model_fields.keys() - LEFT_TO_RIGHT_KEYS], "the engine diffusion"
        elif "remask" not in comparison.sweeps and not comparison.decoding.remask:
            yield from _decoding_rules(entry.decoding, path)
