"""The viewer's data: a sample of rollouts, each beside its baseline, that fits a fixed number of bytes."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import sha256
from itertools import zip_longest
from pathlib import Path
from typing import Any, BinaryIO

from jinja2.utils import htmlsafe_json_dumps
from markupsafe import Markup

from anchordlm.core.chat import Messages, transcript
from anchordlm.report.records import Results, Row, joined
from anchordlm.report.rollouts import Tallies, has_verdict
from anchordlm.report.wording import clip, reward_text
from anchordlm.utils.text import visible

BUDGET = 8_000_000  # bytes of JSON
PER_ROW = 500
_TEXT, _NOTE, _ANCHORS = 8000, 1000, 16  # characters of a prompt or an output; of a failing test; anchors listed

_OUTCOMES = ("fixed", "broken", "both", "neither")


@dataclass(frozen=True)
class Case:
    task: str
    outcome: str
    offsets: tuple[int, ...]  # the baseline's rollout, if there is one, and then the row's


@dataclass(frozen=True)
class Sample:
    json: Markup  # safe inside a script element
    held: int
    total: int


class _Store:
    """The rollouts and prompts that go into the page, each of them once."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.size = file, 0
        self.rollouts: dict[int, dict[str, Any]] = {}
        self.prompts: dict[tuple[str, ...], int] = {}

    def add(self, offset: int) -> None:
        if offset in self.rollouts:
            return
        self.file.seek(offset)
        record = json.loads(self.file.readline())
        prompt = _prompt(record.get("prompt") or "")
        if prompt not in self.prompts:
            self.prompts[prompt] = len(self.prompts)
            self.charge(prompt)
        self.rollouts[offset] = {"prompt": self.prompts[prompt], **_rollout(record)}
        self.charge({offset: self.rollouts[offset]})

    def charge(self, value: Any) -> None:
        self.size += len(_dumps(value))


def sample(path: Path, results: Results, tallies: Tallies) -> Sample | None:
    """Rows take turns, and so do the outcomes within a row, until the budget is spent."""
    rows = sorted((row for row in results.rows if tallies[row.key].seen), key=_interest)
    if not rows:
        return None
    groups = [_cases(row, tallies) for row in rows]
    views = [_view(results, row, cases) for row, cases in zip(rows, groups, strict=True)]
    queues = [
        [(view, case) for case in _in_turns(list(cases.values()))][:PER_ROW]
        for view, cases in zip(views, groups, strict=True)
    ]
    with path.open("rb") as file:
        store = _Store(file)
        store.charge(views)
        for view, case in _in_turns(queues):
            if store.size >= BUDGET:
                break
            for offset in case.offsets:
                store.add(offset)
            view["cases"].append({"task": case.task, "outcome": case.outcome, "rollouts": case.offsets})
            store.charge(view["cases"][-1])
    data = {"rows": views, "rollouts": store.rollouts, "prompts": list(store.prompts)}
    return Sample(_dumps(data), len(store.rollouts), sum(len(tally.seen) for tally in tallies.values()))


def _interest(row: Row) -> tuple[bool, ...]:
    return row.arm != "policy", bool(row.setting), row.baseline is None, row.arm.startswith("none")


def _cases(row: Row, tallies: Tallies) -> dict[str, list[Case]]:
    """By outcome, in the order of a hash of the task: the same on every build, and alike from row to row."""
    ours = tallies[row.key].seen
    theirs = tallies[row.baseline.key].seen if row.baseline else {}
    cases = defaultdict(list)
    for task, seed in sorted(ours, key=lambda each: sha256(repr(each).encode()).digest()):
        this, other = ours[task, seed], theirs.get((task, seed))
        name = clip(task, 100) + (f", seed {seed}" if row.seeds > 1 else "")
        before = (other or this).score
        outcome = (
            "fixed" if this.score > before else "broken" if this.score < before else "both" if before else "neither"
        )
        cases[outcome].append(Case(name, outcome, (other.offset, this.offset) if other else (this.offset,)))
    return {outcome: cases[outcome] for outcome in _OUTCOMES}


def _view(results: Results, row: Row, cases: dict[str, list[Case]]) -> dict[str, Any]:
    def title(side: Row) -> str:
        meaning = side.description or side.arm
        return joined([meaning[:1].upper() + meaning[1:], side.setting])

    return {
        "label": results.label(row),
        "titles": [title(side) for side in (row.baseline, row) if side],
        "totals": {outcome: len(each) for outcome, each in cases.items()},
        "words": {} if row.has_verdict else {"fixed": "better", "broken": "worse"},
        "cases": [],
    }


def _in_turns(queues: list[list[Any]]) -> Iterator[Any]:
    return (item for turn in zip_longest(*queues) for item in turn if item is not None)


def _prompt(prompt: str | Messages | dict[str, Any]) -> tuple[str, ...]:
    """The text, or what comes before and after a hole."""
    if not isinstance(prompt, dict):
        return (_shown(transcript(prompt), _TEXT),)
    return visible(clip((prompt.get("prefix") or "")[::-1], _TEXT)[::-1]), _shown(prompt.get("suffix"), _TEXT)


def _rollout(record: dict[str, Any]) -> dict[str, Any]:
    broken = record.get("passed") and not record.get("success")
    unmet = "Required: " + "; ".join(record["constraints"]) if broken and record.get("constraints") else None
    shown = {
        "success": bool(record.get("success")),
        "status": "constraint broken" if broken else _shown(record.get("status"), 40).replace("_", " "),
        "detail": _shown(unmet or record.get("detail"), _NOTE),
        "invalid": _shown(record.get("invalid"), _NOTE),
        "anchors": [
            [anchor["position"], _shown(anchor["text"], 200)] for anchor in (record.get("anchors") or [])[:_ANCHORS]
        ],
    }
    if not has_verdict(record):
        rewards = ", ".join(f"{name} {reward_text(value)}" for name, value in (record.get("rewards") or {}).items())
        status = f"reward {reward_text(record['reward']) or 'has no value'}"
        shown |= {"success": None, "status": status, "detail": _shown(rewards, _NOTE)}
    tokens, set_at = record.get("tokens") or [], record.get("set_at") or []
    if tokens and len(tokens) == len(set_at) and sum(len(token or " ") for token in tokens) <= _TEXT:
        return shown | {"tokens": [token and visible(token) for token in tokens], "setAt": set_at}
    return shown | {"text": _shown(record.get("text"), _TEXT)}


def _shown(text: Any, most: int) -> str:
    return visible(clip(str(text or ""), most))


def _dumps(value: Any) -> Markup:
    return htmlsafe_json_dumps(value, separators=(",", ":"))
