"""Records that are saved as they finish, so that each is made only once."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from time import monotonic
from typing import Any

from anchordlm.core.task import Task
from anchordlm.utils import distributed
from anchordlm.utils.logging import bar
from anchordlm.utils.storage import write_lines, writing

Record = dict[str, Any]  # a line of rollouts.jsonl


Work = Callable[[Sequence[Task]], list[Record]]


CHUNK = 64  # the most tasks of one process between two saves
_SECONDS = 180  # between two saves, as far as the last chunk's time foretells
_FIRST_CHARACTERS = 128_000  # of prompts in the first chunk, of which no time is known


def saved(path: Path) -> dict[str, Record]:
    """By task. An earlier release's records have no costs, and so are made again."""
    return {record["task_id"]: record for record in distributed.saved_lines(path) if "flops" in record}


def fill(path: Path, tasks: Sequence[Task], name: str, prepare: Callable[[], Work], chunk: int = CHUNK) -> list[Record]:
    """A record for each task. `prepare` is called only if some are missing."""
    records = saved(path)
    if missing := [task for task in tasks if task.task_id not in records]:
        work, typical = distributed.on_each(prepare), fmean(len(str(task.shown)) for task in missing)
        size = _FIRST_CHARACTERS / max(1, typical)
        distributed.on_main(lambda: write_lines(path, records.values()))  # less any line that a kill cut short
        with bar(name, len(tasks), len(tasks) - len(missing)) as progress:
            while missing:
                each, start = max(1, int(min(size, chunk))), monotonic()
                new = distributed.share_out(work, missing[: each * distributed.size()])
                slowest = max(1e-9, *distributed.gather(monotonic() - start))
                size, missing = each * _SECONDS / slowest, missing[len(new) :]
                distributed.on_main(partial(_append, path, new))
                records |= {record["task_id"]: record for record in new}
                progress.update(len(new))
    return [records[task.task_id] for task in tasks]


def _append(path: Path, records: Sequence[Record]) -> None:
    with writing(path), path.open("a", encoding="utf-8") as lines:
        lines.writelines(json.dumps(record) + "\n" for record in records)
