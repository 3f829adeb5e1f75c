"""A cell's saved records. A rollout is made once, and graded again whenever its grade may no longer hold."""

from collections.abc import Callable, Sequence
from functools import partial

from anchordlm.core.canvas import Anchor
from anchordlm.core.task import Task
from anchordlm.evaluation.records import grade_fields
from anchordlm.evaluation.specs import Cell
from anchordlm.rewards import Status
from anchordlm.rewards.grader import Grader
from anchordlm.rollouts import cache
from anchordlm.rollouts.cache import Record
from anchordlm.utils import distributed
from anchordlm.utils.digests import digest
from anchordlm.utils.logging import log
from anchordlm.utils.storage import write_lines

_LASTING = ("finish_reason: length", "finish_reason: content_filter")  # asking again would give no more text
GRADED_BY = "graded_by"  # in a saved record: the digest of all that its grade depends on


def fill(cell: Cell, seed: int, grader: Grader, prepare: Callable[[], cache.Work], *chunk: int) -> list[Record]:
    """As `cache.fill`, for the cell's tasks."""
    key = _graded_by(cell, grader)

    def stamped(work: cache.Work, tasks: Sequence[Task]) -> list[Record]:
        return [record | {GRADED_BY: key} for record in work(tasks)]

    return cache.fill(cell.file(seed), cell.env.tasks, cell.arm.name, lambda: partial(stamped, prepare()), *chunk)


def grade_again(cell: Cell, seed: int, grader: Grader) -> bool:
    """The rollouts that met a grader fault, or that other tasks, rewards or graders judged. It needs no backbone.

    What can't be mended so is dropped, to be made again: a reply that an endpoint failed to give, and all of a tuned
    arm whose grades have changed, since its choice rested on them. Returns whether the cell is whole.
    """
    saved, key = cache.saved(cell.file(seed)), _graded_by(cell, grader)
    records = {name: record for name, record in saved.items() if record.get("no_reply") in (None, *_LASTING)}

    def is_stale(record: Record) -> bool:
        return record.get(GRADED_BY) != key or record["status"] == Status.GRADER_FAULT

    def grade(tasks: Sequence[Task]) -> list[Record]:
        old = [records[task.task_id] for task in tasks]
        anchors = [[Anchor(**anchor) for anchor in record["anchors"]] for record in old]
        grades = zip(old, grader.grade(tasks, anchors, [record["text"] for record in old]), strict=True)
        return [record | grade_fields(each, record.get("no_reply")) | {GRADED_BY: key} for record, each in grades]

    if stale := [task for task in cell.env.tasks if task.task_id in records and is_stale(records[task.task_id])]:
        log.info("%s: grading %d saved rollouts again.", ", ".join(filter(None, cell.names)), len(stale))
        records |= {record["task_id"]: record for record in distributed.share_out(grade, stale)}
    judged = [(saved[name], records[name]) for name in records if saved[name]["status"] != Status.GRADER_FAULT]
    if cell.arm.is_tuned and any(old["success"] != new["success"] for old, new in judged):
        records = {}
        distributed.on_main(partial(cell.search_file(seed).unlink, missing_ok=True))
    if stale or len(records) < len(saved):
        distributed.on_main(lambda: write_lines(cell.file(seed), records.values()))
    return all(task.task_id in records for task in cell.env.tasks)


def _graded_by(cell: Cell, grader: Grader) -> str:
    return digest([cell.env.fingerprint, grader.identity])
