"""Grade saved outputs for `anchordlm score`. No model is loaded, and neither is torch."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from anchordlm import rewards
from anchordlm.core.chat import as_text
from anchordlm.core.task import TEXT, Splits, Task
from anchordlm.evaluation.metrics import pass_at_k
from anchordlm.rewards import Status
from anchordlm.rewards.execution import require_sandbox
from anchordlm.rewards.verifiers import extract_patch, is_patch_task, with_prediction
from anchordlm.utils.errors import InputError, suggest
from anchordlm.utils.files import Record, plain_name, read_rows
from anchordlm.utils.logging import bar, log

_ID_FIELDS = ("task_id", "question_id", "instance_id", "unique_id", "id")
_TEXT_FIELDS = ("solution", "completion", "model_patch", "text")  # rollouts.jsonl uses `text`
_GROUP_FIELDS = ("backbone", "env", "setting", "arm")
_LIKE_A_REPLY = re.compile(r"(?:model_|generated_)?(?:completion|response|reply|output|generation|prediction|text)s?")
_LIKE_AN_ID = re.compile(r"(?:\w+_|u|q)?id|idx|index|no")
_CHUNK = 256


@dataclass(frozen=True)
class Sample:
    task_id: str | int  # as the file spells it
    task: Task
    text: str
    group: str  # the arm in a run's rollouts, or the model in SWE-bench's predictions


@dataclass(frozen=True)
class Score:
    sample: Sample
    verdict: rewards.Verdict
    constraints_met: bool

    @property
    def passed(self) -> bool:
        return self.verdict.status is Status.PASSED

    @property
    def success(self) -> bool:
        return self.passed and self.constraints_met


def read_samples(path: str, splits: Splits, field: str | None = None) -> list[Sample]:
    """Read a file of outputs and match each to its task. `field` names the one to grade, in place of the usual ones."""
    records = [(where, {plain_name(key): row[key] for key in row}) for where, row in _records(path, field)]
    if not records:
        raise InputError(f"{path} holds no samples.")
    chosen = plain_name(field) if field else None
    if chosen and any(chosen in record for _, record in records):  # a null or an empty cell is an empty reply
        records = [(where, {chosen: ""} | record) for where, record in records]
    index = _TaskIndex(splits.all)
    replies = [_read_reply(where, record, index, chosen) for where, record in records]
    _check_for_references(replies, is_field_chosen=bool(chosen))
    return [_as_sample(reply) for reply in replies]


def _records(path: str, field: str | None) -> Iterator[tuple[str, Record]]:
    """Yield each record with its place. SWE-bench's predictions may also be one object, keyed by instance."""
    for row in read_rows(path, [*_ID_FIELDS, *_TEXT_FIELDS, *filter(None, [field])]):
        where, record = row.where, row.fields
        if record and all(isinstance(value, dict) and "instance_id" in value for value in record.values()):
            for name, prediction in record.items():
                yield f"{where}, {name}", {key: value for key, value in prediction.items() if value is not None}
        else:
            yield where, record


class _TaskIndex:
    """Finds a task by its id, in any case and with or without a prefix: Mbpp/2, mbpp/2, 2 and 2.0 are one task."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self._exact = {task.task_id: task for task in tasks}
        self._loose: dict[str, list[Task]] = defaultdict(list)
        for task in tasks:
            for name in {task.task_id.lower().removesuffix(".0"), task.task_id.lower().partition("/")[2]} - {""}:
                self._loose[name].append(task)
        self._ambiguous = _ambiguous_ids(tasks)

    def find(self, where: str, name: str, is_rollout: bool) -> Task:
        """Return the task. A run's own rollouts use the env's ids, so theirs are never ambiguous."""
        if name in self._ambiguous and not is_rollout:
            column = self._ambiguous[name]
            raise InputError(
                f"{where}: the tasks are numbered by row from 0, but '{name}' is another task's `{column}`. To match "
                f"by that column, add env.fields.task_id={column}. To match by row, give the tasks a task_id."
            )
        matches = [self._exact[name]] if name in self._exact else self._loose.get(name.lower().removesuffix(".0"), [])
        if len(matches) != 1:
            ids = list(self._exact)
            hint = suggest(name, ids) if len(ids) < 20 else f"Its ids look like {ids[-1]}."
            raise InputError(f"{where}: the env has no task '{name}'. {hint}")
        return matches[0]


def _ambiguous_ids(tasks: Sequence[Task]) -> dict[str, str]:
    """Where tasks are numbered by row, return each id that an id-like column gives to another row, with that column."""
    numbered = [task for task in tasks if task.is_named_by_row]
    if not numbered:
        return {}
    ambiguous: dict[str, str] = {}
    for column in numbered[0].metadata:
        rows = {re.sub(r"^0+(?=\d)|\.0$", "", str(task.metadata.get(column)).strip()): task for task in numbered}
        counts_from_one = len(numbered) > 1 and rows.keys() == {str(row + 1) for row in range(len(numbered))}
        if counts_from_one or (_LIKE_AN_ID.fullmatch(plain_name(column)) and len(rows) > 0.9 * len(numbered)):
            ambiguous |= {name: column for name, task in rows.items() if name != task.task_id}
    return ambiguous


class _Reply(NamedTuple):
    where: str
    record: Record
    task_id: str | int
    task: Task
    field: str  # the one that is graded


def _read_reply(where: str, record: Record, index: _TaskIndex, chosen: str | None) -> _Reply:
    task_id = next((record[key] for key in _ID_FIELDS if key in record), None)
    if not isinstance(task_id, str | int):
        raise InputError(f"{where} has no task_id.")
    name = str(task_id).strip()
    task = index.find(where, name, is_rollout="noise_seed" in record)
    if is_patch_task(task) and "model_name_or_path" in record:
        record = {"model_patch": ""} | record  # SWE-bench's harness reads null as an empty patch
    field = chosen or _text_field(where, record)
    if not isinstance(record.get(field), str):
        wanted = f"a `{field}`" if chosen else "a `completion` or a `solution`"
        raise InputError(f"{where} needs {wanted}, as text.")
    if task.language == TEXT and not task.has_verdict:
        raise InputError(f"{where}: task {name} has no tests and no answer, so `score` has no verdict to give.")
    return _Reply(where, record, task_id, task, field)


def _text_field(where: str, record: Record) -> str:
    """Choose the field to grade. A benchmark's own rows have a `solution` or a `text`, so neither wins over a reply."""
    field, *others = [field for field in _TEXT_FIELDS if field in record] or ["completion"]
    if field == "solution" and others and not str(record[field]).strip():
        field = others[0]
    if field in ("solution", "text"):
        for key, value in record.items():
            if _LIKE_A_REPLY.fullmatch(key) and key not in ("text", "predictions") and value != record[field]:
                raise InputError(
                    f"{where} has both a `{field}` and a `{key}`. Say which to grade, as in --field {key}."
                )
    return field


def _check_for_references(replies: Sequence[_Reply], is_field_chosen: bool) -> None:
    """Warn of samples that are their task's reference, and refuse them if the model's reply may be in another field."""
    copies, alternatives = 0, dict[str, str]()
    for where, record, _, task, field in replies:
        references = {str(text).strip() for text in (task.reference, task.metadata.get("solution")) if text}
        if field == "solution" and record[field].strip() in references:
            copies += 1
            alternatives |= dict.fromkeys(_fields_with_new_text(task, record), where)
        elif field == "completion":
            alternatives[field] = where
    if not copies:
        return
    if alternatives and not is_field_chosen and (copies > len(replies) / 2 or "completion" in alternatives):
        field, where = next(iter(alternatives.items()))
        raise InputError(
            f"{where} has a `{field}`, and in {copies} samples the `solution` is the task's own reference. Say which "
            f"to grade, as in --field {field}."
        )
    log.warning("%d of the %d samples are their task's own reference.", copies, len(replies))


def _fields_with_new_text(task: Task, record: Record) -> list[str]:
    """Return the fields whose text is nowhere in the task, and so may be a model's."""
    known = "\n".join(map(str, (as_text(task.prompt), task.answer, task.reference, *task.metadata.values())))
    texts = {key: str(value).strip() for key, value in record.items() if isinstance(value, str | list)}
    return [key for key, text in texts.items() if key not in _ID_FIELDS and text not in known]


def _as_sample(reply: _Reply) -> Sample:
    _, record, task_id, task, field = reply
    text, group = record[field], ""
    if field == "solution" and task.hole:  # a solution is the whole program, not the hole's text
        task = replace(task, hole=None, reference=rewards.program(task, task.reference or ""))
    if "arm" in record:
        group = " ".join(str(record[key]) for key in _GROUP_FIELDS if record.get(key))
    if is_patch_task(task) and field == "model_patch":
        group = str(record.get("model_name_or_path", ""))
        task = with_prediction(task, group, text)
    elif is_patch_task(task) and "predictions" in record:
        task = with_prediction(task, Path(str(record["predictions"])).stem, extract_patch(text))
    return Sample(task_id, task, text, group)


def score(samples: Sequence[Sample]) -> Iterator[Score]:
    """Grade the samples, and yield their scores in order as they become known."""
    require_sandbox([sample.task for sample in samples])
    with bar("score", len(samples)) as progress:
        for start in range(0, len(samples), _CHUNK):
            chunk = samples[start : start + _CHUNK]
            verdicts = rewards.verdicts([sample.task for sample in chunk], [sample.text for sample in chunk])
            progress.update(len(chunk))
            for sample, verdict in zip(chunk, verdicts, strict=True):
                constraints = rewards.constraints(sample.task, [], sample.task.until_stop(sample.text))
                yield Score(sample, verdict, constraints == 1)


class Summary:
    """The figures for one group of samples. Each rate is averaged over a task's samples, and then over the tasks.

    Grader faults are left out. While any patch is unjudged there is no pass@k or success, since the judged ones are
    not a fair sample.
    """

    def __init__(self, scores: Sequence[Score], ks: Sequence[int]) -> None:
        by_status: dict[Status, list[Score]] = defaultdict(list)
        judged: dict[str, list[Score]] = defaultdict(list)
        measures: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for each in scores:
            task_id = each.sample.task.task_id
            by_status[each.verdict.status].append(each)
            if each.verdict.status.is_judged:
                judged[task_id].append(each)
            for name, value in (each.verdict.measures or {}).items():
                measures[name][task_id].append(value)
        self.task_ids = {each.sample.task.task_id for each in scores}
        self.judged_tasks = len(judged)
        self.measures = {name: fmean(map(fmean, by_task.values())) for name, by_task in measures.items()}
        self.statuses = {status: len(by_status[status]) for status in Status if by_status[status]}
        self.unjudged, self.grader_faults = by_status[Status.UNJUDGED], by_status[Status.GRADER_FAULT]
        self.pass_at_k: dict[int, float] = {}  # for each k that every task has enough samples for
        self.success: float | None = None  # unless some task has constraints
        if judged and not self.unjudged:
            counts = [(len(group), sum(each.passed for each in group)) for group in judged.values()]
            self.pass_at_k = {k: fmean(by_task) for k, by_task in pass_at_k(counts, ks).items()}
            if any(each.sample.task.constraints for each in scores):
                self.success = fmean(fmean(each.success for each in group) for group in judged.values())


def summarize_groups(scores: Iterable[Score], ks: Sequence[int]) -> dict[str, Summary]:
    groups = defaultdict(list)
    for each in scores:
        groups[each.sample.group].append(each)
    return {name: Summary(group, ks) for name, group in groups.items()}
