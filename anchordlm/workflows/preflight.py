from anchordlm.plan import load_tasks as load_tasks  # noqa  # MOVED
from anchordlm.plan.checks import check_same_tasks as check_same_tasks  # noqa  # MOVED
from typing import Any

from anchordlm.plan import BasePlan, plan_measures, plan_run, read_inputs
from anchordlm.rewards.grader import Grader


def read(recipe: Any) -> Any:  # TEMPORARY: use plan_training
    inputs = read_inputs(recipe)
    return inputs.recipe, inputs.splits, inputs.grader


def prepare(recipe: Any, splits: Any, job: str, anywhere: bool = False) -> Any:  # TEMPORARY: use plan_training
    if job == "measures":
        return plan_measures(recipe)
    inputs = BasePlan(recipe=recipe, splits=splits, grader=Grader(recipe.rewards))
    return plan_run(inputs, with_policy=job == "policy", anywhere=anywhere)
