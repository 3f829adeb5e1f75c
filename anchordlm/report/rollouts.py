"""One pass over rollouts.jsonl, which keeps a few numbers for each rollout and where in the file it lies."""

import json
import math
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from anchordlm.evaluation.scores import is_judged
from anchordlm.report.records import RowKey, row_key
from anchordlm.report.results import Results
from anchordlm.utils.errors import InputError
from anchordlm.utils.text import visible


class Seen(NamedTuple):
    line: int  # counted from 1
    offset: int
    score: float  # its success or, where it has no verdict, its reward; NaN if it has no value


@dataclass
class Tally:
    """The rollouts of one row."""

    seen: dict[tuple[str, Any], Seen] = field(default_factory=dict)  # by task and seed
    landings: Counter[tuple[int, bool]] = field(default_factory=Counter)  # by position and success
    anchors: Counter[tuple[str, int]] = field(default_factory=Counter)  # by text and position
    length: int = 0  # of the longest canvas
    first_prompt: Any = ""

    def add(self, record: dict[str, Any], line: int, offset: int, has_value: bool) -> None:
        success = bool(record.get("success"))
        value = success if has_verdict(record) else record["reward"]
        score = float(value) if has_value and value is not None else math.nan
        self.seen[visible(str(record["task_id"])), record.get("seed")] = Seen(line, offset, score)
        self.first_prompt = self.first_prompt or record.get("prompt") or ""
        self.length = max(self.length, record.get("length") or 0)
        for anchor in record.get("anchors") or ():
            self.landings[_first_position(anchor, record), success] += 1
            self.anchors[anchor["text"], anchor["position"]] += 1


def _first_position(anchor: dict[str, Any], record: dict[str, Any]) -> int:
    """Where an anchor begins. A negative position names its last token, counted from the canvas's end."""
    position, tokens, set_at = int(anchor["position"]), record.get("tokens") or [], record.get("set_at") or []
    if position >= 0:
        return position
    last = first = max((record.get("length") or len(tokens)) + position, 0)
    while 0 < first < len(set_at) and set_at[first - 1] == 0:
        if anchor["text"].strip() in "".join(filter(None, tokens[first : last + 1])):
            break
        first -= 1
    return first


def has_verdict(record: dict[str, Any]) -> bool:
    return record.get("status") is not None or record.get("success") is not None or "reward" not in record


Tallies = dict[RowKey, Tally]


def tally(path: Path, results: Results) -> Tallies:
    """A tally for every row. Rollouts that have no row are passed over."""
    tallies = {row.key: Tally() for row in results.rows}
    if not path.exists():
        return tallies
    offset = 0
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            if line.endswith(b"\n"):
                try:
                    record = json.loads(line)
                    if row_tally := tallies.get(row_key(record)):
                        row_tally.add(record, number, offset, not results.leaves_out_faults or is_judged(record))
                except (ValueError, KeyError, TypeError, AttributeError) as error:
                    raise InputError(f"{path}, line {number}, is damaged ({error!r}). Delete that line.") from None
            offset += len(line)
    missing = sum(max(0, row.tasks * row.seeds - len(tallies[row.key].seen)) for row in results.rows)
    if missing:
        raise InputError(
            f"{path} lacks {missing:,} of the rollouts that results.json counts, so it was cut short or is another "
            "run's. Restore it from a copy, or delete it for a report without rollouts."
        )
    return tallies


def fill_overlap(results: Results, tallies: Tallies) -> None:
    """Work out `gained` and `lost` for the rows that lack them. With several seeds, only the evaluation can."""
    for row in results.rows:
        if row.baseline and row.gained is None and row.lost is None and row.seeds == 1:
            ours, theirs = tallies[row.key].seen, tallies[row.baseline.key].seen
            if shared := [key for key in ours if key in theirs]:
                row.gained = [key[0] for key in shared if ours[key].score > theirs[key].score]
                row.lost = [key[0] for key in shared if ours[key].score < theirs[key].score]
