"""Measure how much a rollout's scores vary with the masks, for a coupled pair and for an independent one.

The recipe needs a trained `backbone.model` and a `reinforce` section. Both pairs score the same training rollouts.
"""

import random
from argparse import Namespace
from dataclasses import replace
from statistics import fmean

import torch

from anchordlm import InputError, load_recipe
from anchordlm.plan import load_tasks
from anchordlm.rewards.grader import Grader
from anchordlm.rollouts.engine import load_engine
from anchordlm.training.estimators import ESTIMATORS, NOISE, lay_out, token_scores
from benchmarks.common import add_recipe

ROLLOUTS, DRAWS = 32, 32

add_arguments = add_recipe


@torch.no_grad()
def run(options: Namespace) -> None:
    recipe = load_recipe(options.recipe, options.overrides)
    if recipe.reinforce is None:
        raise InputError("The recipe needs a `reinforce` section, as coupled_grpo_cpu has.")
    decoding = recipe.reinforce.sampling(recipe.decoding)
    engine = load_engine(recipe.backbone, recipe.device, decoding, Grader(recipe.rewards))
    model, codec, rng = engine.backbone.model, engine.backbone.codec, random.Random(recipe.seed)
    tasks = load_tasks(recipe).train[:ROLLOUTS]
    rollouts = replace(engine, stop_early=False).denoise(tasks, [[]] * len(tasks), range(len(tasks)))
    variances: dict[str, list[float]] = {"coupled": [], "independent": []}
    for task, rollout in zip(tasks, rollouts, strict=True):
        canvas, noise = codec.canvas(codec.prompt(task), engine.decoding.length), rng.uniform(*NOISE)
        for estimator, found in variances.items():
            views = lay_out(ESTIMATORS[estimator], [(canvas, rollout)] * DRAWS, codec, noise, rng)
            scores = token_scores(model, **{name: each.to(model.device) for name, each in views.items()})
            found.append(scores.var(0).sum().item() / views["weights"][0].any(0).sum().item())
    for estimator, found in variances.items():
        print(f"{estimator}: a token's score has the variance {fmean(found):.4f}")
    lower = sum(ours < theirs for ours, theirs in zip(*variances.values(), strict=True))
    print(f"coupled is lower on {lower} of {len(tasks)} rollouts")
