"""Saved rollouts -> predictions for SWE-bench's harness, and their verdicts as a `Verifier` gives them today."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from anchordlm.core.task import Task
from anchordlm.evaluation.records import regraded
from anchordlm.evaluation.results import ResultRow
from anchordlm.rewards import Status, verdicts
from anchordlm.rewards.grader import Grader
from anchordlm.rewards.patches import is_patch, patch_in, submitted
from anchordlm.rewards.verifier import Verifier
from anchordlm.rollouts.cache import Record
from anchordlm.utils.seeds import derive_seed
from anchordlm.utils.storage import write_lines

_JUDGED = ("status", "detail", "measures")


def write_predictions(folder: Path, words: str, tasks: Mapping[str, Task], records: Sequence[Record]) -> None:
    """A file for each seed that has patches of its own. Each record is told its file.

    The model's name ends in a digest of the patches, so no verdict on other patches can be taken for one on these.
    """
    by_seed = defaultdict(list)
    for record in records:
        if is_patch(tasks[record["task_id"]]):
            by_seed[record["seed"]].append(record)
    for seed_records in by_seed.values():
        patches = {record["task_id"]: patch_in(record["text"]) for record in seed_records}
        model = f"{words}-{derive_seed(patches) % 16**12:012x}"
        lines = ({"instance_id": name, "model_name_or_path": model, "model_patch": patches[name]} for name in patches)
        write_lines(folder / "predictions" / f"{model}.jsonl", lines)
        for record in seed_records:
            record["predictions"] = f"predictions/{model}.jsonl"


def judge_again(grader: Grader, tasks: Mapping[str, Task], records: Sequence[Record]) -> None:
    """A threshold may have moved, or the harness may have run. Rewards are asked only where a verdict changes."""
    for record in records:
        task, text = tasks[record["task_id"]], record["text"]
        if not isinstance(task.verifier, Verifier):
            continue
        if "predictions" in record:
            task = submitted(task, Path(record["predictions"]).stem, patch_in(text))
        (verdict,) = verdicts([task], [text], remember=False)
        if (verdict.status, verdict.detail, verdict.measures) != tuple(map(record.get, _JUDGED)):
            record |= regraded(grader, [task], [record])[0]
        if verdict.status is Status.UNJUDGED:
            record |= {"passed": None, "success": None}


def waiting(records: Sequence[Record]) -> ResultRow | None:
    """What is known of a row with an unjudged rollout. It gets no rate, since that would count them as failures."""
    counts = Counter(record["passed"] for record in records if record["status"])
    if not counts[None]:
        return None
    return {
        "resolved": counts[True],
        "unresolved": counts[False],
        "unjudged": counts[None],
        "reason": next(record["detail"] for record in records if record["passed"] is None),
        "predictions": predictions(records),
    }


def predictions(records: Sequence[Record]) -> list[str]:
    return list(dict.fromkeys(record["predictions"] for record in records if "predictions" in record))
