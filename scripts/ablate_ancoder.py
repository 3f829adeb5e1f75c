"""What AnCoder's loss, coupling and order each add, over several seeds.

    python scripts/ablate_ancoder.py ancoder_cpu --out runs/ablation [KEY=VALUE ...]
        [--seeds 0 1] [--rows plain ancoder] [--orders confidence anchor_weights] [--temperatures 0.5 1]

The recipe is a two-stage AnCoder backbone from scratch, and each row changes it as ROWS says. Every backbone answers
the test tasks in each of --orders, with the threshold and temperature that are best on validation tasks. Its "best" is
the order that is best there too, by one sample of each task. All rows have the weight head, so each may use every
order. The same command resumes, and commands with other seeds, rows, orders, temperatures or measures can share the
folder. To measure a backbone again, delete the files ablation-*.json beside it.
"""

import argparse
import json
from collections.abc import Sequence
from itertools import combinations, product
from math import inf
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, get_args

from scipy.stats import t

from anchordlm import Recipe, load_recipe, train_backbone
from anchordlm.core.decoding import Order
from anchordlm.evaluation.measures import Measurer
from anchordlm.evaluation.perplexity import perplexity_bound
from anchordlm.evaluation.settings import Measures
from anchordlm.utils.digests import digest
from anchordlm.utils.storage import write_text
from anchordlm.workflows.preflight import prepare, read
from anchordlm.workflows.stages import open_engine

ROWS = {
    "plain": ["finetune.objective=masked_diffusion", "finetune.denoiser_layers=0"],
    "two_stages": ["finetune.objective=masked_diffusion"],
    "ancoder": [],
    "ancoder_logits": ["finetune.coupling=logits"],
}
ORDERS = ("confidence", "left_to_right", "anchors", "uncertain_anchors", "anchor_weights")
THRESHOLDS = (0.99, 0.95, 0.9, 0.8)  # of the adaptive schedule
Result = dict[str, Any]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--rows", choices=ROWS, nargs="+", default=ROWS)
    parser.add_argument("--orders", choices=get_args(Order), nargs="+", default=ORDERS)
    parser.add_argument("--temperatures", type=float, nargs="+", help="to choose among; by default the recipe's alone")
    options = parser.parse_intermixed_args()
    base = load_recipe(options.recipe, options.overrides)
    if not (base.finetune and base.finetune.denoiser_layers and base.finetune.predict_weights):
        parser.error("The recipe needs finetune.denoiser_layers and finetune.predict_weights, as ancoder_cpu has.")
    temperatures = options.temperatures or [base.decoding.temperature]
    if not all(0 <= temperature < inf for temperature in temperatures):
        parser.error("--temperatures takes numbers of 0 or more.")
    layers = base.backbone.size.layers + base.finetune.denoiser_layers
    results: dict[str, list[Result]] = {row: [] for row in options.rows}
    for seed in options.seeds:
        for row in results:
            changes = [f"seed={seed}", "measures=null", *ROWS[row]]
            if row == "plain" and base.backbone.model == "scratch":  # it gets the denoiser's layers too
                changes.append(f"backbone.size.layers={layers}")
            folder = options.out / row / f"seed-{seed}"
            backbone = train_backbone(load_recipe(base, changes), folder)
            saved = folder / f"ablation-{digest([base.model_dump(), THRESHOLDS, temperatures])}.json"
            result = json.loads(saved.read_text()) if saved.exists() else {}
            if missing := [order for order in options.orders if order not in result]:
                result = measure(base.with_backbone(backbone), seed, missing, temperatures, result)
                write_text(saved, json.dumps(result, indent=2))
            results[row].append(result)
    print(tables(results, options.orders))


def measure(recipe: Recipe, seed: int, orders: Sequence[str], temperatures: Sequence[float], known: Result) -> Result:
    """Adds to what is `known`. The rows of a seed share their draws. Only the adaptive schedule has a threshold."""
    recipe, splits, grader = read(recipe)
    prepared = prepare(recipe, splits, "measures")
    engine = open_engine(prepared.recipe, grader)
    measures = recipe.measures or Measures()
    validation, test = (
        Measurer(
            measures.model_copy(update={"samples": samples}),
            recipe.evaluation.model_copy(update={"split": split}),
            prepared.rows,
            splits,
            engine.decoding,
            seed,
        )
        for split, samples in (("validation", 1), (recipe.evaluation.split, measures.samples))
    )
    thresholds = THRESHOLDS if engine.decoding.schedule == "adaptive" else [engine.decoding.threshold]
    result = known | {"parameters": engine.backbone.model.num_parameters()}
    if "perplexity" not in result:
        result["perplexity"] = perplexity_bound(engine.backbone, test.rows, measures.draws)["perplexity"]
    for order in orders:
        settings = [{"threshold": each, "temperature": heat} for each, heat in product(thresholds, temperatures)]
        tried = [rate(validation.answers(engine.with_decoding(order=order, **each))) for each in settings]
        chosen = settings[tried.index(max(tried))]
        answers = test.answers(engine.with_decoding(order=order, **chosen))
        entropies = {key: value for key, value in answers.items() if key.endswith("answer_entropy")}
        result[order] = chosen | entropies | {"validation": tried, "rate": rate(answers)}
    return result


def rate(measures: Result) -> float:
    """The pass rate or, for tasks with no tests, the share of valid syntax. In percent."""
    return 100 * (measures["pass_at_k"]["1"] if "pass_at_k" in measures else measures["syntax_rate"])


def best(run: Result, orders: Sequence[str]) -> float:
    return max((run[order] for order in orders), key=lambda each: max(each["validation"]))["rate"]


def tables(results: dict[str, list[Result]], orders: Sequence[str]) -> str:
    """Means over seeds, and differences between runs of one seed with their 95% intervals."""
    bounds = {row: [run["perplexity"] for run in runs] for row, runs in results.items()}
    bests = {row: [best(run, orders) for run in runs] for row, runs in results.items()}
    means = [["Row", "Parameters", "Perplexity bound", *orders, "best", "best, by seed"]]
    by_order = [["Row", *(f"{orders[-1]} less {order}" for order in orders[:-1])]]
    for row, runs in results.items():
        rates = [[run[order]["rate"] for run in runs] for order in orders]
        cells = [f"{fmean(values):.1f}" for values in (*rates, bests[row])]
        by_seed = ", ".join(f"{value:.1f}" for value in bests[row])
        means.append([row, f"{runs[0]['parameters']:,}", f"{fmean(bounds[row]):.4g}", *cells, by_seed])
        by_order.append([row, *(gain(rates[-1], other) for other in rates[:-1])])
    pairs = [["Difference", "Perplexity bound", "best"]] + [
        [f"{row} less {earlier}", gain(bounds[row], bounds[earlier], 3), gain(bests[row], bests[earlier])]
        for earlier, row in combinations(results, 2)
    ]
    made = means, pairs, by_order, repetition(results, orders)
    shown = [table for table in made if len(table) > 1 and len(table[0]) > 1]
    return "\n\n".join("\n".join(f"| {' | '.join(cells)} |" for cells in table) for table in shown)


def repetition(results: dict[str, list[Result]], orders: Sequence[str]) -> list[list[str]]:
    """For tasks with no tests, where a backbone can raise its share of valid syntax by repeating itself."""
    table = [["Row", "Order", "Temperature, by seed", "Entropy of the answers", "Entropy of the references"]]
    for row, order in product(results, orders):
        runs = [run[order] for run in results[row]]
        if runs[0].get("real_answer_entropy") is not None:
            means = (f"{fmean(run[key] for run in runs):.2f}" for key in ("answer_entropy", "real_answer_entropy"))
            table.append([row, order, ", ".join(f"{run['temperature']:g}" for run in runs), *means])
    return table


def gain(ours: list[float], theirs: list[float], digits: int = 1) -> str:
    gaps = [a - b for a, b in zip(ours, theirs, strict=True)]
    if len(gaps) < 2:
        return f"{gaps[0]:+.{digits}f}"
    return f"{fmean(gaps):+.{digits}f} ± {t.ppf(0.975, len(gaps) - 1) * stdev(gaps) / len(gaps) ** 0.5:.{digits}f}"


if __name__ == "__main__":
    main()
