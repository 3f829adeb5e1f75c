"""Train once for each of several seeds, and pool the results."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from anchordlm.recipes.schema import Recipe
from anchordlm.report.page import write_report
from anchordlm.utils import distributed
from anchordlm.utils.errors import InputError
from anchordlm.utils.logging import log
from anchordlm.utils.storage import CARD, read_versioned, write_text, write_versioned
from anchordlm.workflows.restating import pool
from anchordlm.workflows.run_identity import has_other_rewards, versions


def train_seeds(recipe: Recipe, folder: Path, train: Callable[[Recipe, Path], Any]) -> dict[str, Any]:
    """Each seed is a whole run in a folder of its own. Those that have begun go first, and refuse another recipe."""
    runs = {seed: folder / f"seed-{seed}" for seed in recipe.seeds or ()}
    _check_folder(folder)
    _check_runs(folder, list(runs.values()), recipe)
    for seed, run in sorted(runs.items(), key=lambda item: not (item[1] / CARD).exists()):
        log.info("Seed %d, in %s.", seed, run)
        train(recipe.model_copy(update={"seed": seed, "seeds": None}), run)

    def finish() -> None:
        write_versioned(folder / CARD, "seed group", {"seeds": list(runs), "versions": versions()})
        resolved = yaml.safe_load((next(iter(runs.values())) / "recipe.yaml").read_bytes())
        write_text(folder / "recipe.yaml", yaml.safe_dump(resolved | {"seeds": list(runs)}, sort_keys=False))
        pool(folder, runs)
        write_report(folder)

    distributed.on_main(finish)
    return read_versioned(folder / "results.json", "results")


def _check_folder(folder: Path) -> None:
    if (folder / "metrics.jsonl").exists():
        raise InputError(f"{folder} holds the run of one seed. Choose another --out; the run can move there as seed-N.")
    if (folder / CARD).exists():
        read_versioned(folder / CARD, "seed group")
    elif folder.is_file() or any(not path.match("seed-*") and path.suffix != ".partial" for path in folder.glob("*")):
        raise InputError(f"{folder} already exists and isn't a run folder. Choose a new or empty folder for --out.")


def _check_runs(folder: Path, runs: list[Path], recipe: Recipe) -> None:
    """One table holds every seed in the folder, and all of them have learned from the same rewards."""
    if left_out := sorted({card.parent for card in folder.glob(f"seed-*/{CARD}")} - set(runs)):
        raise InputError(f"{folder} also holds {left_out[0].name}. Add it to `seeds`, or choose another --out.")
    finished = [run for run in runs if (run / "results.json").exists()]
    cards = (read_versioned(run / CARD, "run") for run in finished)
    if len(finished) < len(runs) and any(has_other_rewards(card, recipe) for card in cards):
        raise InputError(
            f"The finished seeds in {folder} were trained with other rewards, so no seed can join them with these. "
            "Choose another --out."
        )
