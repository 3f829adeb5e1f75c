"""Read rollouts.jsonl for the report: an index of every rollout, and the sample of them that the viewer holds.

The file can be hundreds of megabytes, so it is read in one pass, and only the sampled lines are read again.
"""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from jinja2.utils import htmlsafe_json_dumps
from markupsafe import Markup

from anchordlm.core.chat import Messages, transcript
from anchordlm.evaluation.arm import BASELINE
from anchordlm.evaluation.results import Row, RowKey, row_key
from anchordlm.evaluation.results_builder import is_judged
from anchordlm.report.formatting import clip, clip_start, counted, joined, reward_text
from anchordlm.report.view import KEPT, ResultsView, starts_from_draft
from anchordlm.utils.errors import InputError
from anchordlm.utils.logging import visible

SAMPLE_BYTES = 8_000_000  # of the viewer's JSON, without its index
_LONGEST_TEXT, _LONGEST_NOTE, _LONGEST_TASK_ID = 8000, 1000, 120  # characters
_MOST_ANCHORS = 16  # that are listed for a rollout
_MOST_ROUNDS, _MOST_GAPS = 20, 50  # that are shown of a revised draft, and of one round
_CONTEXT_LINES = 10  # that are shown on each side of a gap


class IndexedRollout(NamedTuple):
    line: int  # counted from 1
    offset: int  # in bytes
    score: float  # its success or, where it has no verdict, its reward; NaN if it has no value


@dataclass
class RowIndex:
    """Where each rollout of one row lies in the file, and counts of their anchors."""

    rollouts: dict[tuple[str, Any], IndexedRollout] = field(default_factory=dict)  # by task and seed
    landings: Counter[tuple[int, bool]] = field(default_factory=Counter)  # by position and success
    anchors: Counter[tuple[str, int]] = field(default_factory=Counter)  # by text and position
    length: int = 0  # of the longest canvas
    first_prompt: Any = ""
    first_draft: str = ""  # of a baseline that is the tasks' drafts

    def add(self, record: dict[str, Any], line: int, offset: int, has_value: bool) -> None:
        success = bool(record.get("success"))
        value = success if _has_verdict(record) else record["reward"]
        score = float(value) if has_value and value is not None else math.nan
        self.rollouts[visible(str(record["task_id"])), record.get("seed")] = IndexedRollout(line, offset, score)
        if not self.first_prompt and _is_given_draft(record):
            self.first_draft = str(record.get("text") or "")
        self.first_prompt = self.first_prompt or record.get("prompt") or ""
        self.length = max(self.length, record.get("length") or 0)
        for anchor in _placed_anchors(record):
            self.landings[_first_position(anchor, record), success] += 1
            self.anchors[anchor["text"], anchor["position"]] += 1


def _placed_anchors(record: dict[str, Any]) -> list[dict[str, Any]]:
    """Return a rollout's anchors, unless they are only the spans of a draft that stayed."""
    return [] if starts_from_draft(record) else record.get("anchors") or []


def _is_given_draft(record: dict[str, Any]) -> bool:
    return record.get("arm") == BASELINE and starts_from_draft(record)


def _first_position(anchor: dict[str, Any], record: dict[str, Any]) -> int:
    """Return where an anchor begins. A negative position names its last token, counted from the canvas's end."""
    position, tokens, set_at = int(anchor["position"]), record.get("tokens") or [], record.get("set_at") or []
    if position >= 0:
        return position
    last = first = max((record.get("length") or len(tokens)) + position, 0)
    while 0 < first < len(set_at) and set_at[first - 1] == 0:
        if anchor["text"].strip() in "".join(filter(None, tokens[first : last + 1])):
            break
        first -= 1
    return first


def _has_verdict(record: dict[str, Any]) -> bool:
    return record.get("status") is not None or record.get("success") is not None or "reward" not in record


RolloutIndex = dict[RowKey, RowIndex]


def index_rollouts(path: Path, view: ResultsView) -> RolloutIndex:
    """Index the rollouts of every row. Those that belong to no row are passed over."""
    index = {row.key: RowIndex() for row in view.rows}
    if not path.exists():
        return index
    offset = 0
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            if line.endswith(b"\n"):
                try:
                    record = json.loads(line)
                    if row_index := index.get(tuple(map(visible, row_key(record)))):
                        row_index.add(record, number, offset, not view.has_current_statistics or is_judged(record))
                except (ValueError, KeyError, TypeError, AttributeError) as error:
                    raise InputError(f"{path}, line {number}, is damaged ({error!r}). Delete that line.") from None
            offset += len(line)
    missing = sum(max(0, row.tasks * row.seeds - len(index[row.key].rollouts)) for row in view.rows)
    if missing:
        raise InputError(
            f"{path} lacks {missing:,} of the rollouts that results.json counts, so it was cut short or is another "
            "run's. Restore it from a copy, or delete it for a report without rollouts."
        )
    return index


class Case(NamedTuple):
    """One task and seed of a row, as the viewer shows it."""

    key: tuple[str, Any]
    outcome: str
    rollouts: tuple[IndexedRollout, ...]  # the baseline's, if there is one, and then the row's


class Sample(NamedTuple):
    json: Markup  # safe inside a script element
    held: int  # how many of the rollouts are in the page
    total: int


def sample_rollouts(path: Path, view: ResultsView, index: RolloutIndex) -> Sample | None:
    """Choose the viewer's rollouts. Rows take turns, as do a row's outcomes, until `SAMPLE_BYTES` are spent."""
    rows = sorted((row for row in view.rows if index[row.key].rollouts), key=_viewer_order)
    if not rows:
        return None
    cases = [_cases(row, index) for row in rows]
    panes, prompts = _read_panes(path, _round_robin(map(_outcomes_in_turn, cases)))
    data = _viewer_index(view, rows, cases) | {"rollouts": panes, "prompts": prompts}
    return Sample(_dumps(data), len(panes), sum(len(each.rollouts) for each in index.values()))


def _read_panes(path: Path, cases: Iterable[Case]) -> tuple[dict[int, Any], list[tuple[str, ...]]]:
    """Read cases while there is room. Return their rollouts by line, and the distinct prompts that those refer to."""
    panes: dict[int, Any] = {}
    prompts: dict[tuple[str, ...], int] = {}
    size = 0
    with path.open("rb") as file:
        for case in cases:
            if size >= SAMPLE_BYTES:
                break
            for line, offset, _ in case.rollouts:
                if line in panes:
                    continue
                file.seek(offset)
                record = json.loads(file.readline())
                prompt = _prompt(record.get("prompt") or "")
                if prompt not in prompts:
                    prompts[prompt] = len(prompts)
                    size += len(_dumps(prompt))
                panes[line] = {"prompt": prompts[prompt], **_rollout(record)}
                size += len(_dumps({line: panes[line]}))
    return panes, list(prompts)


def _viewer_order(row: Row) -> tuple[bool, ...]:
    return not row.arm_class.is_policy, bool(row.setting), row.baseline is None, row.arm_class.only_changes_decoding


def _outcomes(row: Row) -> list[str]:
    """Return the outcomes that a case of this row can have."""
    if row.has_verdict:
        judged = ["gained", "lost", "both succeed", "both fail"] if row.baseline else ["succeeds", "fails"]
    else:
        judged = ["better", "worse", "same"] if row.baseline else ["scored"]
    return [*judged, "no value"]


def _outcome(row: Row, score: float, baseline: float) -> str:
    if math.isnan(score + baseline):
        return "no value"
    if score != baseline:
        higher, lower, *_ = _outcomes(row)
        return higher if score > baseline else lower
    if not row.has_verdict:
        return "same" if row.baseline else "scored"
    if row.baseline:
        return "both succeed" if score else "both fail"
    return "succeeds" if score else "fails"


def _cases(row: Row, index: RolloutIndex) -> list[Case]:
    """Return a row's cases in the order of the file."""
    theirs = index[row.baseline.key].rollouts if row.baseline else {}
    cases = []
    for key, ours in index[row.key].rollouts.items():
        rollouts = (theirs[key], ours) if key in theirs else (ours,)
        cases.append(Case(key, _outcome(row, ours.score, rollouts[0].score), rollouts))
    return cases


def _outcomes_in_turn(cases: list[Case]) -> list[Case]:
    """Interleave the outcomes. Each one's cases are ordered by a hash, so that builds and rows pick the same tasks."""
    by_outcome = defaultdict(list)
    for case in sorted(cases, key=lambda case: sha256(repr(case.key).encode()).digest()):
        by_outcome[case.outcome].append(case)
    return list(_round_robin(by_outcome.values()))


def _round_robin(queues: Iterable[list[Case]]) -> Iterator[Case]:
    return (case for turn in zip_longest(*queues) for case in turn if case is not None)


def _viewer_index(view: ResultsView, rows: list[Row], cases: list[list[Case]]) -> dict[str, Any]:
    """List the task, seed, outcome and line of every case, by row. Rows with the same tasks share one list of them."""
    task_lists: dict[tuple[tuple[str, str], ...], int] = {}
    places = {row.key: place for place, row in enumerate(rows)}
    entries = []
    for row, row_cases in zip(rows, cases, strict=True):
        keys = (case.key for case in row_cases)
        tasks = tuple((_task_name(task), _clipped(f"{seed}", 40) if row.seeds > 1 else "") for task, seed in keys)
        meaning, outcomes = row.description[:1].upper() + row.description[1:], _outcomes(row)
        entries.append(
            {
                "label": view.label(row),
                "title": joined([meaning or row.arm, row.setting]),
                "baseline": places.get(row.baseline.key) if row.baseline else None,
                "tasks": task_lists.setdefault(tasks, len(task_lists)),
                "outcomes": outcomes,
                "counting": _counting_note(row),
                "outcomeIndexes": "".join(str(outcomes.index(case.outcome)) for case in row_cases),
                "lineRanges": _ranges(case.rollouts[-1].line for case in row_cases),
            }
        )
    return {"rows": entries, "taskLists": list(task_lists)}


def _counting_note(row: Row) -> str:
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
    """Clip a long id. A hash keeps clipped ids distinct, so that a link names only one."""
    if len(task) <= _LONGEST_TASK_ID:
        return task
    return clip(task, _LONGEST_TASK_ID) + sha256(task.encode()).hexdigest()[:8]


def _ranges(numbers: Iterable[int]) -> list[list[int]]:
    """Return the first and the last of each run of consecutive numbers."""
    ranges: list[list[int]] = []
    for number in numbers:
        if ranges and ranges[-1][1] == number - 1:
            ranges[-1][1] = number
        else:
            ranges.append([number, number])
    return ranges


def _prompt(prompt: str | Messages | dict[str, Any]) -> tuple[str, ...]:
    """Return a prompt's text, or what comes before and after its hole."""
    if not isinstance(prompt, dict):
        return (_clipped(transcript(prompt), _LONGEST_TEXT),)
    return visible(clip_start(prompt.get("prefix") or "", _LONGEST_TEXT)), _clipped(prompt.get("suffix"), _LONGEST_TEXT)


def _rollout(record: dict[str, Any]) -> dict[str, Any]:
    """Return what one pane of the viewer shows."""
    pins = [_anchor_text(anchor) for anchor in _placed_anchors(record)[:_MOST_ANCHORS]]
    pins += [f"cut off: {_anchor_text(anchor)}" for anchor in (record.get("cut_off") or [])[:_MOST_ANCHORS]]
    if record.get("invalid"):
        pins.append(f"refused: {_clipped(record['invalid'], _LONGEST_NOTE)}")
    status, detail = status_and_detail(record)
    success = bool(record.get("success")) if _has_verdict(record) else None
    pane: dict[str, Any] = {"success": success, "status": status, "pins": pins}
    pane["detail"] = _clipped(detail, _LONGEST_NOTE)
    if note := revision_note(record):
        pane["note"] = note
    if revisions := record.get("revisions"):
        pane["rounds"] = list(map(_round, revisions[:_MOST_ROUNDS]))
    tokens, set_at = record.get("tokens") or [], record.get("set_at") or []
    was_denoised = not starts_from_draft(record) or (any(set_at) and not revisions)
    if (
        was_denoised
        and tokens
        and len(tokens) == len(set_at)
        and sum(len(token or " ") for token in tokens) <= _LONGEST_TEXT
    ):
        return pane | {"tokens": [token and visible(token) for token in tokens], "setAt": set_at}
    return pane | {"text": _clipped(record.get("text"), _LONGEST_TEXT)}


def revision_note(record: dict[str, Any]) -> str:
    """Say what became of a rollout's draft, and how many tries it took."""
    notes = []
    if rounds := len(record.get("revisions") or ()):
        notes.append(f"revised in {counted(rounds, 'round')}")
    elif record.get("proposal") == KEPT and not _is_given_draft(record):
        notes.append("the draft is kept")
    if tries := record.get("tries"):
        notes.append("1 try" if tries == 1 else f"{tries} tries")
    return ", ".join(notes)


def _round(revision: dict[str, Any]) -> list[str]:
    """Cut a revision into texts, in turn: a span that stays, a span that is unpinned, and its filling."""
    draft, at = revision["draft"], 0
    pieces: list[str] = []
    for gap in revision["gaps"][:_MOST_GAPS]:
        stays = _near_gaps(draft[at : gap["start"]], follows_gap=bool(pieces), precedes_gap=True)
        changed = draft[gap["start"] : gap["end"]], gap["filling"]
        pieces += [stays, *(_clipped(text, _LONGEST_TEXT // 2) for text in changed)]
        at = gap["end"]
    return [*pieces, _near_gaps(draft[at:], follows_gap=True, precedes_gap=False)]


def _near_gaps(span: str, follows_gap: bool, precedes_gap: bool) -> str:
    """Shorten a span that stays to its lines that are near a gap."""
    lines = span.split("\n")
    head, tail = ((1 + _CONTEXT_LINES) * is_near for is_near in (follows_gap, precedes_gap))
    if (left_out := len(lines) - head - tail) > 2:
        lines[head : head + left_out] = [f"[{left_out - (not tail and not lines[-1]):,} more lines stay]"]
    text, half = "\n".join(lines), _LONGEST_TEXT // 4
    return visible(text if len(text) <= 2 * half else f"{text[:half]}…{text[-half:]}")


def status_and_detail(record: dict[str, Any]) -> tuple[str, str | None]:
    """Return a rollout's verdict or reward in words, and what lies behind it."""
    if not _has_verdict(record):
        rewards = (record.get("rewards") or {}).items()
        detail = ", ".join(f"{name} {reward_text(value) or 'has no value'}" for name, value in rewards)
        return f"reward {reward_text(record['reward']) or 'has no value'}", detail
    if record.get("passed") and not record.get("success"):
        constraints = "; ".join(record.get("constraints") or ())
        return "constraint broken", f"Required: {constraints}" if constraints else record.get("detail")
    return _clipped(record.get("status"), 40).replace("_", " "), record.get("detail")


def _anchor_text(anchor: dict[str, Any]) -> str:
    position, text = int(anchor["position"]), json.dumps(_clipped(anchor["text"], 200), ensure_ascii=False)
    return f"{text} at {position}" if position >= 0 else f"{text} ending {-position} from the end"


def _clipped(text: Any, most: int) -> str:
    return visible(clip(str(text or ""), most))


def _dumps(value: Any) -> Markup:
    return htmlsafe_json_dumps(value, separators=(",", ":"))
