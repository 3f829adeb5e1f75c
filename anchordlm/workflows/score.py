"""Grade saved outputs. No model is loaded, and neither is torch."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from anchordlm import rewards
from anchordlm.core.chat import as_text
from anchordlm.core.task import TEXT, Splits, Task
from anchordlm.envs.own import RowNumber
from anchordlm.evaluation.pass_at_k import pass_at_k
from anchordlm.rewards.execution import require
from anchordlm.rewards.patches import is_patch, patch_in, submitted
from anchordlm.utils.errors import InputError, suggest
from anchordlm.utils.files import Record, plain_name, read_rows
from anchordlm.utils.logging import bar, log

_IDS = ("task_id", "question_id", "instance_id", "unique_id", "id")
_TEXT_FIELDS = ("solution", "completion", "model_patch", "text")  # the last is what rollouts.jsonl has
_GROUP_FIELDS = ("backbone", "env", "setting", "arm")
_REPLY_FIELD = re.compile(r"(?:model_|generated_)?(?:completion|response|reply|output|generation|prediction|text)s?")
_ID_FIELD = re.compile(r"(?:\w+_|u|q)?id|idx|index|no")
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


def read_samples(path: str, splits: Splits, named_field: str | None = None) -> list[Sample]:
    """A task may be named in any case, or without its set's prefix: Mbpp/2, mbpp/2, 2 and 2.0 are one task."""
    exact = {task.task_id: task for task in splits.all}
    loose: dict[str, list[Task]] = defaultdict(list)
    for task in splits.all:
        for name in {task.task_id.lower().removesuffix(".0"), task.task_id.lower().partition("/")[2]} - {""}:
            loose[name].append(task)
    samples, own_ids, copies, rivals = [], _own_ids(splits.all), 0, dict[str, str]()
    records = [(where, {plain_name(key): each[key] for key in each}) for where, each in _records(path, named_field)]
    named_somewhere = {key for _, record in records for key in record}
    for where, record in records:
        given = next((record[key] for key in _IDS if key in record), None)
        if not isinstance(given, str | int):
            raise InputError(f"{where} has no task_id.")
        name = str(given).strip()
        matches = [exact[name]] if name in exact else loose.get(name.lower().removesuffix(".0"), [])
        if name in own_ids and "noise_seed" not in record:
            raise InputError(
                f"{where}: the tasks are numbered by row from 0, but '{name}' is another task's `{own_ids[name]}`. "
                f"To go by that column, add env.fields.task_id={own_ids[name]}. For rows, give the tasks a task_id."
            )
        if len(matches) != 1:
            hint = suggest(name, exact) if len(exact) < 20 else f"Its ids look like {splits.all[-1].task_id}."
            raise InputError(f"{where}: the env has no task '{name}'. {hint}")
        if is_patch(matches[0]) and "model_name_or_path" in record:
            record = {"model_patch": ""} | record  # the harness takes null for an empty patch
        field = plain_name(named_field) if named_field else _text_field(where, record)
        if named_field and field not in record and field in named_somewhere:
            record[field] = ""  # a null or an empty cell
        if not isinstance(record.get(field), str):
            raise InputError(
                f"{where} needs {f'a `{field}`' if named_field else 'a `completion` or a `solution`'}, as text."
            )
        task = matches[0]
        if task.language == TEXT and not task.is_graded:
            raise InputError(f"{where}: task {name} has no tests and no answer, so `score` has no verdict to give.")
        if field == "solution" and record[field].strip() in _own_solutions(task):
            copies += 1
            rivals |= dict.fromkeys(_new_texts(task, record), where)
        elif field == "completion":
            rivals[field] = where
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
    if rivals and not named_field and (copies > len(samples) / 2 or (copies and "completion" in rivals)):
        rival, where = next(iter(rivals.items()))
        raise InputError(
            f"{where} has a `{rival}`, and {copies} samples' `solution` is their task's own. Say which to grade, as in "
            f"--field {rival}."
        )
    if copies:
        log.warning("%d of the %d samples are their task's own reference.", copies, len(samples))
    return samples


def _text_field(where: str, record: Record) -> str:
    """A benchmark's own rows have a `solution` or a `text` too, so those two never win over a reply beside them."""
    present = [field for field in _TEXT_FIELDS if field in record] or ["completion"]
    field = (
        present[1] if present[1:] and present[0] == "solution" and not str(record["solution"]).strip() else present[0]
    )
    rivals = (key for key in record if _REPLY_FIELD.fullmatch(key) and key not in ("text", "predictions"))
    if field in ("solution", "text") and (rival := next((key for key in rivals if record[key] != record[field]), None)):
        raise InputError(f"{where} has both a `{field}` and a `{rival}`. Say which to grade, as in --field {rival}.")
    return field


def _own_solutions(task: Task) -> set[str]:
    return {str(text).strip() for text in (task.reference, task.metadata.get("solution")) if text}


def _new_texts(task: Task, record: Record) -> list[str]:
    """The fields whose text the task doesn't hold, and which may so be a model's."""
    known = "\n".join(map(str, (as_text(task.prompt), task.answer, task.reference, *task.metadata.values())))
    texts = {key: str(value).strip() for key, value in record.items() if isinstance(value, str | list)}
    return [key for key, text in texts.items() if key not in _IDS and text not in known]


def _own_ids(tasks: Sequence[Task]) -> dict[str, str]:
    """Where tasks go by their rows' numbers: each other id that a column gives one, with that column's name."""
    numbered = [task for task in tasks if isinstance(task.task_id, RowNumber)]
    others: dict[str, str] = {}
    for column in numbered[0].metadata if numbered else ():
        cells = (re.sub(r"^0+(?=\d)|\.0$", "", str(task.metadata.get(column)).strip()) for task in numbered)
        rows = dict(zip(cells, (task.task_id for task in numbered), strict=True))
        counts_rows = len(numbered) > 1 and rows.keys() == {str(row + 1) for row in range(len(numbered))}
        if counts_rows or (_ID_FIELD.fullmatch(plain_name(column)) and len(rows) > 0.9 * len(numbered)):
            others |= {name: column for name, row in rows.items() if name != row}
    return others


def _records(path: str, named_field: str | None) -> Iterator[tuple[str, Record]]:
    """SWE-bench's predictions may also be one object, with a prediction for each instance."""
    for where, record, _ in read_rows(path, [*_IDS, *_TEXT_FIELDS, *filter(None, [named_field])]):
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
                yield Score(
                    sample, verdict, rewards.constraints(sample.task, [], sample.task.until_stop(sample.text)) == 1
                )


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


def mean_success(scores: Sequence[Score]) -> float | None:
    """Return the share of samples that pass and meet their constraints, averaged as pass@1 is."""
    by_task = defaultdict(list)
    for score in scores:
        if score.verdict.status.is_judged:
            by_task[score.sample.task.task_id].append(score.passed and score.constraints_met)
    return fmean(map(fmean, by_task.values())) if by_task else None
