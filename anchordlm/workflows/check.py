"""The `check` command: plan a run or a comparison, and audit its grading, without loading weights."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from anchordlm.causal_lm.endpoint import api_key
from anchordlm.core.task import Splits, Task
from anchordlm.evaluation.evaluator import ModelSpec
from anchordlm.evaluation.tasks import sample
from anchordlm.plan import BasePlan, Plan, plan_run, read_inputs
from anchordlm.plan.comparison import ComparisonPlan, plan_comparison
from anchordlm.plan.hardware import Hardware, find_hardware
from anchordlm.plan.hours import Hours, estimate_hours
from anchordlm.plan.reward_checks import Audit, audit
from anchordlm.recipes.comparison import Comparison
from anchordlm.recipes.schema import Recipe
from anchordlm.rewards.execution import require_sandbox
from anchordlm.rewards.grader import Grader
from anchordlm.utils import own_modules
from anchordlm.utils.digests import is_ours
from anchordlm.utils.errors import InputError
from anchordlm.utils.problems import Problems, gathering

_GENERATED_TASKS_GRADED = 100


class Checked(NamedTuple):
    """What `check` has found of a recipe, besides its problems. The estimates need a recipe that has none."""

    splits: Splits
    audit: Audit | None  # None if the tasks can't be graded
    left_ungraded: int
    memory: dict[str, int]
    hours: Hours | None


@own_modules.frozen()
def check(recipe: Recipe, problems: Problems, gpu: str | None = None, grades_all: bool = False) -> Checked:
    """Check a recipe as `train` would, and audit its rewards. Faults are added to `problems`, and not raised."""
    hardware = problems.attempt(partial(find_hardware, recipe.device, gpu))
    inputs = read_inputs(recipe, problems)
    splits, plan = inputs.splits, problems.attempt(partial(_plan, inputs, problems))
    problems.attempt(partial(require_sandbox, splits.all), gives="sandbox")
    rewarded = splits.all if recipe.policy or recipe.reinforce else [task for task in splits.all if task.has_verdict]
    graded = rewarded if grades_all else _worth_grading(rewarded, inputs)
    encode = plan.backbone.codec.encode if plan else None
    found = problems.attempt(partial(audit, graded, inputs.grader, encode), "env", "rewards", "sandbox")
    return Checked(splits, found, len(rewarded) - len(graded), *_estimates(plan, hardware))


def _plan(inputs: BasePlan, problems: Problems) -> Plan | None:
    recipe, splits = inputs.recipe, inputs.splits
    if recipe.acot:
        from anchordlm.workflows.acot import plan_reasoners  # imported late, since it imports the report's libraries

        problems.attempt(partial(plan_reasoners, inputs), "env", "backbone", "acot", "decoding")
    elif splits.train or recipe.data or not splits.test:  # a set with only a test split can still be checked
        return plan_run(inputs, problems, with_policy=recipe.policy is not None, ignore_devices=True)
    return None


def _estimates(plan: Plan | None, hardware: Hardware | None) -> tuple[dict[str, int], Hours | None]:
    if plan is None:
        return {}, None
    return plan.memory(), estimate_hours(plan, hardware) if hardware else None


def _worth_grading(tasks: Sequence[Task], inputs: BasePlan) -> Sequence[Task]:
    """Return all the tasks, or a sample where neither they nor their rewards hold anything of the user's."""
    envs = (env for env in (inputs.recipe.env, inputs.recipe.evaluation.env) if env)
    if all(env.name == "generated" for env in envs) and all(is_ours(each.source) for each in inputs.grader.rewards):
        return sample(tasks, _GENERATED_TASKS_GRADED)
    return tasks


@own_modules.frozen()
def check_comparison(recipe: Comparison, problems: Problems) -> tuple[ComparisonPlan, list[Audit]]:
    """Plan a comparison and audit each env's grading, or raise all its `problems`. Nothing is sent to an endpoint."""
    if recipe.device == "cuda":  # the recipe may be meant for another machine
        recipe = recipe.model_copy(update={"device": "auto"})
    with gathering(problems):
        # A reward that suits any task stands in for one that can't be loaded, so that the envs are still checked.
        grader = problems.attempt(partial(Grader, recipe.rewards)) or Grader(["constraints"])
        plan = plan_comparison(recipe, grader, problems=problems)
        require_sandbox([task for env in plan.envs for task in env.tasks])
    plan = replace(plan, models=tuple(map(_with_api_key_checked, plan.models)))
    return plan, [audit(env.tasks, grader) for env in plan.envs]


def _with_api_key_checked(spec: ModelSpec) -> ModelSpec:
    try:
        if spec.config.endpoint:
            api_key(spec.config.endpoint)
    except InputError as error:
        return replace(spec, errors=(*spec.errors, error))
    return spec
