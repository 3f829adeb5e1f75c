"""Grade saved outputs. No model is loaded, and neither is torch."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from anchordlm import rewards
from anchordlm.core.task import TEXT, Splits, Task
from anchordlm.evaluation.pass_at_k import pass_at_k
from anchordlm.rewards.execution import require
from anchordlm.rewards.patches import is_patch, patch_in, submitted
from anchordlm.utils.errors import InputError, suggest
from anchordlm.utils.files import Record, read_records
from anchordlm.utils.logging import bar

_TEXT_FIELDS = ("solution", "completion", "model_patch", "text")  # the last is what rollouts.jsonl has
_GROUP_FIELDS = ("backbone", "env", "setting", "arm")
_CHUNK = 256


@dataclass(frozen=True)
class Sample:
    task_id: str | int  # as the file has it
    task: Task
    text: str
    group: str  # the row, in a run's rollouts; the model, in SWE-bench's predictions


@dataclass(frozen=True)
class Score:
    sample: Sample
    verdict: rewards.Verdict
    constraints_met: bool

    @property
    def passed(self) -> bool:
        return self.verdict.status is rewards.Status.PASSED


def read_samples(path: str, splits: Splits) -> list[Sample]:
    """A task may be named in any case, or without its set's prefix: Mbpp/2, mbpp/2 and 2 are one task."""
    exact = {task.task_id: task for task in splits.all}
    loose: dict[str, list[Task]] = defaultdict(list)
    for task in splits.all:
        for name in {task.task_id.lower(), task.task_id.lower().partition("/")[2]} - {""}:
            loose[name].append(task)
    samples = []
    for where, record in _records(path):
        given = record.get("task_id", record.get("question_id", record.get("instance_id")))
        if not isinstance(given, str | int):
            raise InputError(f"{where} has no task_id.")
        name = str(given).strip()
        matches = [exact[name]] if name in exact else loose.get(name.lower(), [])
        if len(matches) != 1:
            hint = suggest(name, exact) if len(exact) < 20 else f"Its ids look like {splits.all[-1].task_id}."
            raise InputError(f"{where}: the env has no task '{name}'. {hint}")
        if is_patch(matches[0]) and "model_name_or_path" in record:
            record = {"model_patch": ""} | record  # the harness takes null for an empty patch
        field = next((field for field in _TEXT_FIELDS if field in record), None)
        if field is None or not isinstance(record[field], str):
            raise InputError(f"{where} needs a `completion` or a `solution`, as text.")
        task = matches[0]
        if task.language == TEXT and not task.is_graded:
            raise InputError(f"{where}: task {name} has no tests and no answer, so `score` has no verdict to give.")
        if field == "solution" and task.hole:
            task = replace(task, hole=None, reference=rewards.program(task, task.reference or ""))
        group = " ".join(str(record[key]) for key in _GROUP_FIELDS if record.get(key) and "arm" in record)
        if is_patch(task) and field == "model_patch":
            group = str(record.get("model_name_or_path", ""))
            task = submitted(task, group, record[field])
        elif is_patch(task) and "predictions" in record:
            task = submitted(task, Path(str(record["predictions"])).stem, patch_in(record[field]))
        samples.append(Sample(given, task, record[field], group))
    if not samples:
        raise InputError(f"{path} holds no samples.")
    return samples


def _records(path: str) -> Iterator[tuple[str, Record]]:
    """SWE-bench's predictions may also be one object, with a prediction for each instance."""
    for where, record in read_records(path, ["task_id", "instance_id", *_TEXT_FIELDS]):
        if record and all(isinstance(value, dict) and "instance_id" in value for value in record.values()):
            for name, each in record.items():
                yield f"{where}, {name}", {key: value for key, value in each.items() if value is not None}
        else:
            yield where, record


def score(samples: Sequence[Sample]) -> Iterator[Score]:
    """In the samples' order, as they are graded."""
    require([sample.task for sample in samples])
    with bar("score", len(samples)) as progress:
        for start in range(0, len(samples), _CHUNK):
            chunk = samples[start : start + _CHUNK]
            verdicts = rewards.verdicts([sample.task for sample in chunk], [sample.text for sample in chunk])
            progress.update(len(chunk))
            for sample, verdict in zip(chunk, verdicts, strict=True):
                yield Score(sample, verdict, rewards.constraints(sample.task, [], sample.text) == 1)


def mean_measures(scores: Sequence[Score]) -> dict[str, float]:
    """Each of the verifier's measures, averaged over a task's samples and then over the tasks."""
    by_measure: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for score in scores:
        for name, value in (score.verdict.measures or {}).items():
            by_measure[name][score.sample.task.task_id].append(value)
    return {name: fmean(map(fmean, by_task.values())) for name, by_task in by_measure.items()}


def mean_pass_at_k(scores: Sequence[Score], ks: Sequence[int]) -> dict[int, float]:
    """For each k that every task has enough samples for.

    A grader fault is no sample. There is no rate while a patch is unjudged, since those judged are no fair draw.
    """
    if any(score.verdict.status is rewards.Status.UNJUDGED for score in scores):
        return {}
    outcomes = defaultdict(list)
    for score in scores:
        if score.verdict.status is not rewards.Status.GRADER_FAULT:
            outcomes[score.sample.task.task_id].append(score.passed)
    counts = [(len(samples), sum(samples)) for samples in outcomes.values()]
    return {k: fmean(rates) for k, rates in pass_at_k(counts, ks).items()}
