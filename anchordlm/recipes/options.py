"""Check the options that a recipe gives its envs and rewards. Nothing here imports torch, so a typo costs no wait."""

from anchordlm.envs.loading import check_options
from anchordlm.recipes.comparison import Comparison
from anchordlm.recipes.schema import Recipe
from anchordlm.rewards.grader import Grader
from anchordlm.utils.errors import InputError


def check_plugin_options(recipe: Recipe | Comparison) -> None:
    if isinstance(recipe, Recipe):
        named = {"": recipe.env, "evaluation.env: ": recipe.evaluation.env}
    else:
        named = {f"The env {env.title}: ": env for env in recipe.all_envs}
    for opening, env in named.items():
        try:
            if env:
                check_options(env.name, dict(env.model_extra or {}))
        except InputError as error:
            cause = str(error) if isinstance(recipe, Recipe) else str(error).replace("env.data", "envs.N.data")
            raise InputError(opening + cause) from None
    Grader(recipe.rewards)
