"""The runs that a folder's results come from: its own, or one for each training seed."""

from pathlib import Path
from typing import NamedTuple

from anchordlm.report.results import Results, normalise
from anchordlm.utils.storage import read_versioned


class TrainingRun(NamedTuple):
    seed: str  # empty for the folder's own run
    folder: Path
    results: Results


def training_runs(folder: Path, results: Results) -> list[TrainingRun]:
    runs = []
    for seed in results.training_seeds:
        path = folder / f"seed-{seed}" / "results.json"
        fields = read_versioned(path, "results") if path.is_file() else {}
        runs.append(TrainingRun(str(seed), path.parent, normalise(fields)))
    return runs or [TrainingRun("", folder, results)]
