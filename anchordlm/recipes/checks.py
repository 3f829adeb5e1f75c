"""Find mistakes in a recipe that its schema can't: bad options for an env or a reward, and keys with no effect.

Nothing here imports torch, so a typo costs no wait.
"""

from collections.abc import Iterator
from functools import reduce
from typing import Any, NamedTuple

from anchordlm.backbones.settings import SCRATCH, Size
from anchordlm.core.decoding import LEFT_TO_RIGHT_KEYS, Decoding
from anchordlm.envs.loading import check_options
from anchordlm.recipes.comparison import Comparison
from anchordlm.recipes.schema import Recipe
from anchordlm.rewards.grader import Grader
from anchordlm.training.settings import Finetune
from anchordlm.utils.errors import InputError
from anchordlm.utils.problems import gathering

_LOOP = ["loop_start", "loop_end", "loop_visible"]


def check_plugin_options(recipe: Recipe | Comparison) -> None:
    if isinstance(recipe, Recipe):
        named = {"": recipe.env, "evaluation.env: ": recipe.evaluation.env}
    else:
        named = {f"The env {env.title}: ": env for env in recipe.all_envs}
    with gathering() as problems:
        for opening, env in named.items():
            try:
                if env:
                    check_options(env.name, dict(env.model_extra or {}))
            except InputError as error:
                cause = str(error) if isinstance(recipe, Recipe) else str(error).replace("env.data", "envs.N.data")
                problems.add(InputError(opening + cause))
        Grader(recipe.rewards)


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
    """Return whether another recipe gives the key that same value."""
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
    policy_rules = list(policy.unused_keys()) if policy else []
    yield from policy_rules
    if recipe.warm_start.source != "rollouts" and all(section != "warm_start" for section, _, _ in policy_rules):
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
            yield path, [*Decoding.model_fields.keys() - LEFT_TO_RIGHT_KEYS - {"tries"}], "the engine diffusion"
        elif "remask" not in comparison.sweeps and not comparison.decoding.remask:
            yield from _decoding_rules(entry.decoding, path)
