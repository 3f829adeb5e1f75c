"""Count a run's work on its policy. `pilot` prices that work by timing it, and `check` from the models' shapes."""

import math

from anchordlm.denoising import diffusion_of
from anchordlm.evaluation.arm import UnitCosts, estimate_seconds, revising_mismatch
from anchordlm.evaluation.arms import find_arms
from anchordlm.evaluation.tasks import EnvSpec
from anchordlm.evaluation.tuned_arms import Untrained
from anchordlm.plan import Plan
from anchordlm.policy.settings import REVISER
from anchordlm.training.policy_trainer import PolicyTimes, Trials, Workload, policy_trainer


def policy_seconds(plan: Plan, trials: Trials, times: PolicyTimes, rollout_flops: float) -> dict[str, float]:
    """Estimate the policy's training and its evaluation. The trainer and the arms each know their own costs."""
    recipe, grpo, splits = plan.recipe, plan.recipe.grpo, plan.splits
    assert recipe.policy is not None
    validations = 1 + math.ceil(grpo.steps / grpo.validate_every) if grpo.steps and grpo.validate_every else 0
    validation_tasks = min(len(splits.validation), grpo.validation_tasks) if validations else 0
    work = Workload(recipe.warm_start, grpo, recipe.decoding, len(splits.train), validation_tasks, validations)
    forecast = policy_trainer(recipe.policy).forecast(work, times, trials)

    unit, rollout = trials.seconds, trials.seconds["rollout"]
    slowest = max(rollout, unit["more_steps"] - max(0, unit["none"] - rollout))  # at one token a step
    costs = UnitCosts(
        rollout=rollout,
        no_anchor=unit["none"],
        full_steps=unit["more_steps"],
        matched=min(rollout * (1 + forecast.proposal_flops / rollout_flops), slowest),
        proposal=times.proposal + forecast.proposal,
        decoding=recipe.decoding,
        other_decodings=len(diffusion_of(plan.backbone.codec).decodings_to_try()),
        menu_choices=forecast.menu_choices,
    )
    env, arms = EnvSpec("", splits, recipe.evaluation), find_arms(recipe.evaluation.arms, recipe.templates)
    arms = [arm for arm in arms if not revising_mismatch(arm, env, recipe.policy.kind == REVISER)]
    evaluation = len(env.tasks) * forecast.preparation + estimate_seconds(arms, env, costs)
    if "rules" in unit and Untrained in arms:
        evaluation += len(env.tuning_tasks) * unit["rules"] + len(env.tasks) * unit["rule"]
    return {
        "warm_start": forecast.warm_start,
        "grpo": forecast.grpo * (recipe.alongside.rounds if recipe.alongside else 1),
        "evaluation": evaluation,
    }
