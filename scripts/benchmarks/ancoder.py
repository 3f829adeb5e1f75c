"""Measure what AnCoder's loss, coupling and order each add, by training each variant with several seeds.

    scripts/benchmark ancoder ancoder_cpu --out runs/ablation --seeds 0 1 --rows plain ancoder

The recipe is a two-stage AnCoder backbone from scratch, and each row changes it as ROWS says. Every backbone answers
the test tasks in each of --orders, with the threshold and temperature that are best on validation tasks. Its "best" is
the order that is best there too, by one sample of each task. All rows have the weight head, so each may use every
order. The same command resumes, and commands with other seeds, rows, orders, temperatures or measures can share the
folder. To measure a backbone again, delete the files ablation-*.json beside it.
"""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from itertools import combinations, product
from math import inf
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, get_args

from scipy.stats import t

from anchordlm import InputError, Recipe, load_recipe, train_backbone
from anchordlm.core.decoding import Order
from anchordlm.evaluation.measures import Measurer, perplexity_bound
from anchordlm.evaluation.settings import Measures
from anchordlm.plan import plan_measures
from anchordlm.recipes.schema import with_changes
from anchordlm.utils.digests import digest
from anchordlm.utils.storage import write_text
from benchmarks.common import add_recipe, print_table

ROWS = {
    "plain": ["finetune.objective=masked_diffusion", "finetune.denoiser_layers=0"],
    "two_stages": ["finetune.objective=masked_diffusion"],
    "ancoder": [],
    "ancoder_logits": ["finetune.coupling=logits"],
}
ORDERS = ("confidence", "left_to_right", "anchors", "uncertain_anchors", "anchor_weights")
THRESHOLDS = (0.99, 0.95, 0.9, 0.8)  # of the adaptive schedule
Result = dict[str, Any]


def add_arguments(parser: ArgumentParser) -> None:
    add_recipe(parser)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--rows", choices=ROWS, nargs="+", default=ROWS)
    parser.add_argument("--orders", choices=get_args(Order), nargs="+", default=ORDERS)
    parser.add_argument("--temperatures", type=float, nargs="+", help="to choose among; by default the recipe's alone")


def run(options: Namespace) -> None:
    base = load_recipe(options.recipe, options.overrides)
    if not (base.finetune and base.finetune.denoiser_layers and base.finetune.predict_weights):
        raise InputError("The recipe needs finetune.denoiser_layers and finetune.predict_weights, as ancoder_cpu has.")
    temperatures = options.temperatures or [base.decoding.temperature]
    if not all(0 <= temperature < inf for temperature in temperatures):
        raise InputError("--temperatures takes numbers of 0 or more.")
    results: dict[str, list[Result]] = {row: [] for row in options.rows}
    for seed, row in product(options.seeds, results):
        folder = options.out / row / f"seed-{seed}"
        backbone = train_backbone(recipe_for(base, row, seed), folder)
        saved = folder / f"ablation-{digest([base.model_dump(), THRESHOLDS, temperatures])}.json"
        result = json.loads(saved.read_text()) if saved.exists() else {}
        if missing := [order for order in options.orders if order not in result]:
            result = measure(with_backbone(base, backbone), seed, missing, temperatures, result)
            write_text(saved, json.dumps(result, indent=2))
        results[row].append(result)
    print_rates(results, options.orders)
    print_entropies(results, options.orders)


def recipe_for(base: Recipe, row: str, seed: int) -> Recipe:
    assert base.finetune is not None
    changes = [f"seed={seed}", "measures=null", *ROWS[row]]
    if row == "plain" and base.backbone.model == "scratch":  # it gets the denoiser's layers too
        changes.append(f"backbone.size.layers={base.backbone.size.layers + base.finetune.denoiser_layers}")
    return load_recipe(base, changes)


def with_backbone(recipe: Recipe, folder: Path) -> Recipe:
    recorded_in_folder = dict.fromkeys(["backbone.family", "backbone.adapter", "backbone.chat"])
    return with_changes(recipe, {"backbone.model": str(folder), **recorded_in_folder})


def measure(recipe: Recipe, seed: int, orders: Sequence[str], temperatures: Sequence[float], known: Result) -> Result:
    """Return what is `known` of a backbone, with these orders added. The rows of one seed share their draws."""
    plan, measures = plan_measures(recipe), recipe.measures or Measures()
    engine = plan.load_engine()

    def measurer(split: str, samples: int) -> Measurer:
        settings = measures.model_copy(update={"samples": samples})
        held_out = recipe.evaluation.model_copy(update={"split": split})
        return Measurer(settings, held_out, plan.rows, plan.splits, engine.decoding, seed)

    validation, test = measurer("validation", 1), measurer(recipe.evaluation.split, measures.samples)
    thresholds = THRESHOLDS if engine.decoding.schedule == "adaptive" else [engine.decoding.threshold]
    settings = [{"threshold": each, "temperature": heat} for each, heat in product(thresholds, temperatures)]
    result = known | {"parameters": engine.backbone.model.num_parameters()}
    if "perplexity" not in result:
        result["perplexity"] = perplexity_bound(engine.backbone, test.rows, measures.draws)["perplexity"]
    for order in orders:
        tried = [rate(validation.answers(engine.with_decoding(order=order, **each))) for each in settings]
        chosen = settings[tried.index(max(tried))]
        answers = test.answers(engine.with_decoding(order=order, **chosen))
        entropies = {key: value for key, value in answers.items() if key.endswith("answer_entropy")}
        result[order] = chosen | entropies | {"validation": tried, "rate": rate(answers)}
    return result


def rate(measures: Result) -> float:
    """Return the percentage of answers that pass or, for tasks with no tests, that have valid syntax."""
    return 100 * (measures["pass_at_k"]["1"] if "pass_at_k" in measures else measures["syntax_rate"])


def best(run: Result, orders: Sequence[str]) -> float:
    """Return the test rate of the order that is best on validation tasks."""
    return max((run[order] for order in orders), key=lambda each: max(each["validation"]))["rate"]


def print_rates(results: dict[str, list[Result]], orders: Sequence[str]) -> None:
    """Print the means over seeds, the differences between rows, and the last order's gain over each other order."""
    bounds = {row: [run["perplexity"] for run in runs] for row, runs in results.items()}
    bests = {row: [best(run, orders) for run in runs] for row, runs in results.items()}
    means, by_order = [], []
    for row, runs in results.items():
        rates = [[run[order]["rate"] for run in runs] for order in orders]
        cells = [f"{fmean(values):.1f}" for values in (*rates, bests[row])]
        by_seed = ", ".join(f"{value:.1f}" for value in bests[row])
        means.append([row, f"{runs[0]['parameters']:,}", f"{fmean(bounds[row]):.4g}", *cells, by_seed])
        by_order.append([row, *(gain(rates[-1], other) for other in rates[:-1])])
    print_table(["Row", "Parameters", "Perplexity bound", *orders, "best", "best, by seed"], means)
    pairs = [
        [f"{row} minus {earlier}", gain(bounds[row], bounds[earlier], 3), gain(bests[row], bests[earlier])]
        for earlier, row in combinations(results, 2)
    ]
    if pairs:
        print_table(["Difference", "Perplexity bound", "best"], pairs)
    if len(orders) > 1:
        print_table(["Row", *(f"{orders[-1]} minus {order}" for order in orders[:-1])], by_order)


def print_entropies(results: dict[str, list[Result]], orders: Sequence[str]) -> None:
    """Show repetition on tasks with no tests, where it can raise a backbone's share of valid syntax."""
    rows = []
    for row, order in product(results, orders):
        runs = [run[order] for run in results[row]]
        if runs[0].get("real_answer_entropy") is not None:
            means = (f"{fmean(run[key] for run in runs):.2f}" for key in ("answer_entropy", "real_answer_entropy"))
            rows.append([row, order, ", ".join(f"{run['temperature']:g}" for run in runs), *means])
    if rows:
        header = ["Row", "Order", "Temperature, by seed", "Entropy of the answers", "Entropy of the references"]
        print_table(header, rows)


def gain(ours: list[float], theirs: list[float], digits: int = 1) -> str:
    """Format the mean difference between runs of the same seed, with its 95% interval."""
    gaps = [a - b for a, b in zip(ours, theirs, strict=True)]
    if len(gaps) < 2:
        return f"{gaps[0]:+.{digits}f}"
    return f"{fmean(gaps):+.{digits}f} ± {t.ppf(0.975, len(gaps) - 1) * stdev(gaps) / len(gaps) ** 0.5:.{digits}f}"
