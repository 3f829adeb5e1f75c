import pytest

from anchordlm import load_recipe


@pytest.fixture
def brief(debug_recipe, model_folder):
    """brief(*overrides) is a recipe of a few steps, in which neither model has to be made from scratch."""
    models = [
        f"backbone={{model: {model_folder('bert')}}}",
        f"policy={{model: {model_folder('llama')}, max_tokens: 2}}",
    ]
    steps = ["finetune=null", "warm_start.steps=2", "warm_start.search_tasks=0", "grpo.steps=2"]
    return lambda *changes: load_recipe(debug_recipe, [*models, *steps, "evaluation.arms=[policy]", *changes])
