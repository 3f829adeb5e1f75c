"""The viewer's data: an index of every rollout, and a sample of the rollouts themselves that fits a number of bytes."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from hashlib import sha256
from itertools import zip_longest
from pathlib import Path
from typing import Any, BinaryIO

from jinja2.utils import htmlsafe_json_dumps
from markupsafe import Markup

from anchordlm.core.chat import Messages, transcript
from anchordlm.report.records import Row, joined
from anchordlm.report.results import Results
from anchordlm.report.rollouts import Seen, Tallies, has_verdict
from anchordlm.report.wording import clip, counted, reward_text
from anchordlm.utils.text import visible

BUDGET = 8_000_000  # bytes of JSON, without the index
_TEXT, _NOTE, _ANCHORS = 8000, 1000, 16  # characters of a prompt or an output; of a failing test; anchors listed
_TASK = 120  # characters of a task's id


@dataclass(frozen=True)
class Case:
    """A task and a seed of one row."""

    key: tuple[str, Any]
    outcome: str
    rollouts: tuple[Seen, ...]  # the baseline's, if there is one, and then the row's


@dataclass(frozen=True)
class Sample:
    json: Markup  # safe inside a script element
    held: int
    total: int


class _Store:
    """The rollouts and prompts that go into the page, each of them once."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.size = file, 0
        self.rollouts: dict[int, dict[str, Any]] = {}  # by line
        self.prompts: dict[tuple[str, ...], int] = {}

    def add(self, seen: Seen) -> None:
        if seen.line in self.rollouts:
            return
        self.file.seek(seen.offset)
        record = json.loads(self.file.readline())
        prompt = _prompt(record.get("prompt") or "")
        if prompt not in self.prompts:
            self.prompts[prompt] = len(self.prompts)
            self.size += len(_dumps(prompt))
        self.rollouts[seen.line] = {"prompt": self.prompts[prompt], **_rollout(record)}
        self.size += len(_dumps({seen.line: self.rollouts[seen.line]}))


def sample(path: Path, results: Results, tallies: Tallies) -> Sample | None:
    """Rows take turns, and so do the outcomes within a row, until the budget is spent."""
    rows = sorted((row for row in results.rows if tallies[row.key].seen), key=_interest)
    if not rows:
        return None
    cases = [_cases(row, tallies) for row in rows]
    with path.open("rb") as file:
        store = _Store(file)
        for case in _in_turns(map(_by_turns_of_outcome, cases)):
            if store.size >= BUDGET:
                break
            for seen in case.rollouts:
                store.add(seen)
    data = _index(results, rows, cases) | {"rollouts": store.rollouts, "prompts": list(store.prompts)}
    return Sample(_dumps(data), len(store.rollouts), sum(len(tally.seen) for tally in tallies.values()))


def _interest(row: Row) -> tuple[bool, ...]:
    return row.arm != "policy", bool(row.setting), row.baseline is None, row.is_unanchored


def _outcomes(row: Row) -> list[str]:
    """What a case of this row can come to. Against a baseline, the first two are a higher and a lower score."""
    if row.has_verdict:
        judged = ["gained", "lost", "both succeed", "both fail"] if row.baseline else ["succeeds", "fails"]
    else:
        judged = ["better", "worse", "same"] if row.baseline else ["scored"]
    return [*judged, "no value"]


def _outcome(row: Row, score: float, baseline: float) -> str:
    if math.isnan(score + baseline):
        return "no value"
    if score != baseline:
        return _outcomes(row)[score < baseline]
    if not row.has_verdict:
        return "same" if row.baseline else "scored"
    if row.baseline:
        return "both succeed" if score else "both fail"
    return "succeeds" if score else "fails"


def _cases(row: Row, tallies: Tallies) -> list[Case]:
    """In the order of the file."""
    theirs = tallies[row.baseline.key].seen if row.baseline else {}
    cases = []
    for key, seen in tallies[row.key].seen.items():
        rollouts = (theirs[key], seen) if key in theirs else (seen,)
        cases.append(Case(key, _outcome(row, seen.score, rollouts[0].score), rollouts))
    return cases


def _by_turns_of_outcome(cases: list[Case]) -> list[Case]:
    """Each outcome's cases are in the order of a hash: the same on every build, and alike from row to row."""
    by_outcome = defaultdict(list)
    for case in sorted(cases, key=lambda case: sha256(repr(case.key).encode()).digest()):
        by_outcome[case.outcome].append(case)
    return list(_in_turns(by_outcome.values()))


def _in_turns(queues: Iterable[list[Case]]) -> Iterator[Case]:
    return (case for turn in zip_longest(*queues) for case in turn if case is not None)


def _index(results: Results, rows: list[Row], cases: list[list[Case]]) -> dict[str, Any]:
    """For each row, the task, seed, outcome and line of every case. Rows with the same tasks share their list."""
    task_lists: dict[tuple[tuple[str, str], ...], int] = {}
    places = {row.key: place for place, row in enumerate(rows)}
    views = []
    for row, row_cases in zip(rows, cases, strict=True):
        keys = (case.key for case in row_cases)
        tasks = tuple((_task_name(task), _shown(f"{seed}", 40) if row.seeds > 1 else "") for task, seed in keys)
        meaning, outcomes = row.description[:1].upper() + row.description[1:], _outcomes(row)
        views.append(
            {
                "label": results.label(row),
                "title": joined([meaning or row.arm, row.setting]),
                "baseline": places.get(row.baseline.key) if row.baseline else None,
                "tasks": task_lists.setdefault(tasks, len(task_lists)),
                "outcomes": outcomes,
                "counting": _counting(row),
                "outcomeIndexes": "".join(str(outcomes.index(case.outcome)) for case in row_cases),
                "lineRanges": _ranges(case.rollouts[-1].line for case in row_cases),
            }
        )
    return {"rows": views, "taskLists": list(task_lists)}


def _counting(row: Row) -> str:
    """With several seeds, say how the viewer's counts of rollouts relate to the tables' counts of tasks."""
    if row.seeds == 1:
        return ""
    sentence = f"These count rollouts: {row.seeds} for each of {counted(row.tasks, 'task')}, one for each seed."
    if not row.baseline or row.gained is None:
        return sentence
    return (
        f"{sentence} The p-values count tasks: over its seeds, this row does better on "
        f"{counted(len(row.gained), 'task')} and worse on {len(row.lost or ()):,}."
    )


def _task_name(task: str) -> str:
    """Ids that are cut stay apart, so that a link names one."""
    return task if len(task) <= _TASK else clip(task, _TASK) + sha256(task.encode()).hexdigest()[:8]


def _ranges(numbers: Iterable[int]) -> list[list[int]]:
    """The first and the last of each run of consecutive numbers."""
    ranges: list[list[int]] = []
    for number in numbers:
        if ranges and ranges[-1][1] == number - 1:
            ranges[-1][1] = number
        else:
            ranges.append([number, number])
    return ranges


def _prompt(prompt: str | Messages | dict[str, Any]) -> tuple[str, ...]:
    """The text, or what comes before and after a hole."""
    if not isinstance(prompt, dict):
        return (_shown(transcript(prompt), _TEXT),)
    return visible(clip((prompt.get("prefix") or "")[::-1], _TEXT)[::-1]), _shown(prompt.get("suffix"), _TEXT)


def _rollout(record: dict[str, Any]) -> dict[str, Any]:
    broken = record.get("passed") and not record.get("success")
    unmet = "Required: " + "; ".join(record["constraints"]) if broken and record.get("constraints") else None
    pins = [_pin(anchor) for anchor in (record.get("anchors") or [])[:_ANCHORS]]
    pins += [f"cut off: {_pin(anchor)}" for anchor in (record.get("cut_off") or [])[:_ANCHORS]]
    pins += [f"refused: {_shown(record['invalid'], _NOTE)}"] if record.get("invalid") else []
    shown = {
        "success": bool(record.get("success")),
        "status": "constraint broken" if broken else _shown(record.get("status"), 40).replace("_", " "),
        "detail": _shown(unmet or record.get("detail"), _NOTE),
        "pins": pins,
    }
    if not has_verdict(record):
        values = (record.get("rewards") or {}).items()
        rewards = ", ".join(f"{name} {reward_text(value) or 'has no value'}" for name, value in values)
        status = f"reward {reward_text(record['reward']) or 'has no value'}"
        shown |= {"success": None, "status": status, "detail": _shown(rewards, _NOTE)}
    tokens, set_at = record.get("tokens") or [], record.get("set_at") or []
    if tokens and len(tokens) == len(set_at) and sum(len(token or " ") for token in tokens) <= _TEXT:
        return shown | {"tokens": [token and visible(token) for token in tokens], "setAt": set_at}
    return shown | {"text": _shown(record.get("text"), _TEXT)}


def _pin(anchor: dict[str, Any]) -> str:
    position, text = int(anchor["position"]), json.dumps(_shown(anchor["text"], 200), ensure_ascii=False)
    return f"{text} at {position}" if position >= 0 else f"{text} ending {-position} from the end"


def _shown(text: Any, most: int) -> str:
    return visible(clip(str(text or ""), most))


def _dumps(value: Any) -> Markup:
    return htmlsafe_json_dumps(value, separators=(",", ":"))
