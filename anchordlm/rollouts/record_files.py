"""Files with a record for each task. Records are saved as they finish, so a stopped job makes none twice."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean
from time import monotonic
from typing import Any

from anchordlm.core.task import Task
from anchordlm.migrations import records_with_costs
from anchordlm.utils import distributed
from anchordlm.utils.logging import bar
from anchordlm.utils.storage import each_line, write_lines, writing

Record = dict[str, Any]  # it has at least a `task_id` and `flops`
Work = Callable[[Sequence[Task]], list[Record]]  # makes a record for each task

CHUNK = 64  # the most tasks that one process does between two saves
_RECORDS_IN_TRANSIT = 32  # a menu's record may take megabytes
_SECONDS_BETWEEN_SAVES = 180  # a chunk is sized to take this long, going by the one before it
_FIRST_CHUNK_CHARACTERS = 128_000  # the first chunk is sized by its prompts' length


def saved_records(path: Path) -> dict[str, Record]:
    """Return a file's records by task id. Every process must call it."""
    return {record["task_id"]: record for record in _shared(_read(path))}


def fill_records(
    path: Path,
    tasks: Sequence[Task],
    name: str,
    prepare: Callable[[], Work],
    chunk: int = CHUNK,
    decode: Callable[[Record], Any] = dict,
) -> list[Any]:
    """Return a record for each task, making and saving those that the file lacks. Every process must call it.

    `prepare` may load a model, since it is called only if there is work to do. `name` labels the progress bar. What
    `decode` makes of a record is returned in its place, and only a chunk of the records themselves is held at a time.
    """
    wanted = {task.task_id for task in tasks}
    saved = _shared(record for record in _read(path) if record["task_id"] in wanted)
    records = {record["task_id"]: decode(record) for record in saved}
    missing = [task for task in tasks if task.task_id not in records]
    if missing:
        work = distributed.on_each(prepare)
        affordable = _FIRST_CHUNK_CHARACTERS / max(1, fmean(len(str(task.shown)) for task in missing))
        distributed.on_main(lambda: write_lines(path, _read(path)))  # drops any line that a kill cut short
        with bar(name, len(tasks), len(tasks) - len(missing)) as progress:
            while missing:
                per_process, start = max(1, int(min(affordable, chunk))), monotonic()
                new = distributed.share_out(work, missing[: per_process * distributed.size()])
                slowest = max(1e-9, *distributed.gather(monotonic() - start))
                affordable, missing = per_process * _SECONDS_BETWEEN_SAVES / slowest, missing[len(new) :]
                distributed.on_main(partial(_append, path, new))
                records |= {record["task_id"]: decode(record) for record in new}
                progress.update(len(new))
    return [records[task.task_id] for task in tasks]


def _read(path: Path) -> Iterator[Record]:
    """Yield a file's records one at a time. A missing file has none, and an unfinished last line is left out."""
    if path.exists():
        for record in each_line(path):
            yield from records_with_costs([record])


def _shared(records: Iterator[Record]) -> Iterator[Record]:
    """Yield the main process's records on every process. The others never start their own iterators."""
    while part := distributed.on_main(lambda: list(islice(records, _RECORDS_IN_TRANSIT)), share=True):
        yield from part


def _append(path: Path, records: Sequence[Record]) -> None:
    with writing(path), path.open("a", encoding="utf-8") as lines:
        lines.writelines(json.dumps(record) + "\n" for record in records)
