from anchordlm.core.task import Splits
from anchordlm.policy import loading
from anchordlm.recipes.schema import Recipe
from anchordlm.utils.validation import validate


def with_start(recipe: Recipe) -> Recipe:  # TEMPORARY: use policy.loading.with_start
    if not recipe.policy or (policy := loading.with_start(recipe.policy, recipe.backbone.model)) is recipe.policy:
        return recipe
    return validate(Recipe, recipe.model_dump(exclude_unset=True) | {"policy": policy.model_dump(exclude_unset=True)})


def without_learned(recipe: Recipe, splits: Splits) -> Splits:  # TEMPORARY: use policy.loading.without_learned
    if not recipe.policy:
        return splits
    return loading.without_learned(recipe.policy, splits, recipe.evaluation.split, recipe.evaluation.overlap)
