"""What each approximate mode costs in success, and saves in time, on a recipe's test tasks with no anchor.

    python scripts/benchmark_accuracy.py RECIPE [KEY=VALUE ...]

The recipe's backbone must be trained already. Its decoding is the baseline.
"""

import sys
from operator import sub
from statistics import fmean
from time import perf_counter

from anchordlm import Decoding, denoise, load_backbone, load_recipe
from anchordlm.evaluation.specs import sample
from anchordlm.evaluation.statistics import paired_test
from anchordlm.rewards.grader import Grader
from anchordlm.workflows.preflight import load_tasks

MODES = {
    "exact": {},
    "threshold=0.9": {"threshold": 0.9},
    "cache=prefix": {"cache": "prefix"},
    "cache=dual": {"cache": "dual"},
    "trim=true": {"trim": True},
    "dual, threshold and trim": {"cache": "dual", "threshold": 0.9, "trim": True},
}


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    recipe = load_recipe(sys.argv[1], sys.argv[2:])
    tasks, grader = sample(load_tasks(recipe).test, recipe.evaluation.tasks), Grader(recipe.rewards)
    backbone = load_backbone(recipe.backbone.model, recipe.device, recipe.backbone.dtype, **recipe.backbone.options)
    print(
        f"{len(tasks)} tasks\n\n| Mode | Success | p against exact | Same text | Passes | Seconds |\n"
        + "|---" * 6
        + "|"
    )
    exact = None
    for name, mode in MODES.items():
        start = perf_counter()
        rollouts = denoise(
            backbone, tasks, Decoding(**recipe.decoding.model_dump(exclude_unset=True) | mode), seed=recipe.seed
        )
        seconds, texts = perf_counter() - start, [each.text for each in rollouts]
        successes = [grade.success for grade in grader.grade(tasks, [[]] * len(tasks), texts)]
        exact = exact or (successes, texts)
        same, passes = fmean(map(str.__eq__, texts, exact[1])), fmean(each.forward_passes for each in rollouts)
        p_value = paired_test(list(map(sub, successes, exact[0])), [task.problem or task.task_id for task in tasks])
        print(f"| {name} | {fmean(successes):.1%} | {p_value:.2g} | {same:.0%} | {passes:.1f} | {seconds:.1f} |")


if __name__ == "__main__":
    main()
