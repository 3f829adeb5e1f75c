"""A cell's saved records. A rollout is made once, and graded again whenever its grade may no longer hold."""

from collections.abc import Callable, Sequence
from functools import partial

from anchordlm.core.task import Task
from anchordlm.evaluation.records import TOO_LONG, regraded, too_long_record
from anchordlm.evaluation.specs import Cell, EnvSpec
from anchordlm.rewards import Status
from anchordlm.rewards.grader import Grader
from anchordlm.rollouts import cache
from anchordlm.rollouts.cache import Record
from anchordlm.rollouts.ranking import if_judged, ranking
from anchordlm.utils import distributed
from anchordlm.utils.digests import digest, is_ours, of_data
from anchordlm.utils.logging import log
from anchordlm.utils.storage import write_lines

_LASTING = ("finish_reason: length", "finish_reason: content_filter", TOO_LONG)  # asking again gives no more text
_OF_A_TRIAL = ("task_id", "anchors", "text", "token_ids")  # all that grading a rollout again needs
GRADED_BY = "graded_by"  # in a saved record: the digest of all that its grade depends on


def fill(cell: Cell, seed: int, grader: Grader, prepare: Callable[[], cache.Work], *chunk: int) -> list[Record]:
    """As `cache.fill`, for the cell's tasks."""
    key = graded_by(cell.env, grader)

    def stamped(work: cache.Work, tasks: Sequence[Task]) -> list[Record]:
        held = [task for task in tasks if task.task_id not in cell.too_long]
        made = {record["task_id"]: record for record in (work(held) if held else ())}
        return [(made.get(task.task_id) or too_long_record(task, grader, seed)) | {GRADED_BY: key} for task in tasks]

    return cache.fill(cell.file(seed), cell.env.tasks, cell.arm.name, lambda: partial(stamped, prepare()), *chunk)


def grade_again(cell: Cell, seed: int, grader: Grader) -> bool:
    """The rollouts that met a grader fault, or that other tasks, rewards or graders judged. It needs no backbone.

    What can't be mended so is dropped, to be made again: a reply that an endpoint failed to give, and all of a tuned
    arm that would now choose otherwise. Returns whether the cell is whole.
    """
    saved, key = cache.saved(cell.file(seed)), graded_by(cell.env, grader)
    records = {name: record for name, record in saved.items() if record.get("no_reply") in (None, *_LASTING)}

    def is_stale(record: Record) -> bool:
        return record.get(GRADED_BY) != key or record["status"] == Status.GRADER_FAULT

    def grade(tasks: Sequence[Task]) -> list[Record]:
        old = [records[task.task_id] for task in tasks]
        return [record | {GRADED_BY: key} for record in regraded(grader, tasks, old)]

    if stale := [task for task in cell.env.tasks if task.task_id in records and is_stale(records[task.task_id])]:
        log.info("%s: grading %d saved rollouts again.", ", ".join(filter(None, cell.names)), len(stale))
        records |= {record["task_id"]: record for record in distributed.share_out(grade, stale)}
    search = searched = distributed.saved_lines(cell.search_file(seed)) if cell.arm.is_tuned else []
    if all("rollouts" in trial for trial in search):
        search = [_rescored(cell, grader, trial) for trial in search]
    elif any(_outcome(saved[name]) not in (None, _outcome(record)) for name, record in records.items()):
        search = []  # an earlier release saved only its scores
    if best_trial(search) != best_trial(searched):
        records = {}
    if stale or len(records) < len(saved):
        distributed.on_main(lambda: write_lines(cell.file(seed), records.values()))
    if search != searched:  # last, so that a kill can't leave a new choice beside the old one's rollouts
        distributed.on_main(lambda: write_lines(cell.search_file(seed), search))
    return all(task.task_id in records for task in cell.env.tasks)


def trial_score(cell: Cell, grader: Grader, records: Sequence[Record]) -> Record:
    """For a line of a tuned arm's search: how one candidate did on validation tasks."""
    successes = [if_judged(record["status"], record["success"]) for record in records]
    by_task = {"successes": successes, "reward": [record["reward"] for record in records]}
    totals = {name: sum(filter(None, values)) for name, values in by_task.items()}
    rollouts = [{key: record[key] for key in _OF_A_TRIAL if key in record} for record in records]
    return totals | {"by_task": by_task, "rollouts": rollouts, GRADED_BY: _searched_by(cell, grader)}


def best_trial(search: Sequence[Record]) -> int | None:
    """The candidate with the most successes. The reward breaks ties, and after that the earlier one wins.

    Two candidates are compared on the tasks that both have a value for.
    """
    rank = ranking("successes", "reward")
    return max(range(len(search)), key=lambda at: rank(search[at]), default=None)


def _rescored(cell: Cell, grader: Grader, trial: Record) -> Record:
    if trial[GRADED_BY] == _searched_by(cell, grader):
        return trial
    tasks = {task.task_id: task for task in cell.env.splits.validation}

    def grade(rollouts: Sequence[Record]) -> list[Record]:
        return regraded(grader, [tasks[rollout["task_id"]] for rollout in rollouts], rollouts)

    return trial | trial_score(cell, grader, distributed.share_out(grade, trial["rollouts"]))


def _outcome(record: Record) -> tuple[bool | None, float | None] | None:
    return None if record["status"] == Status.GRADER_FAULT else (record["success"], record["reward"])


def graded_by(env: EnvSpec, grader: Grader) -> str:
    """The digest of all that the grades of an env's held-out tasks depend on."""
    return digest([env.fingerprint, grader.identity, _users_data(env.whole_split, grader)])


def _searched_by(cell: Cell, grader: Grader) -> str:
    return digest([cell.env.validation_fingerprint, grader.identity, _users_data(cell.env.splits.validation, grader)])


def _users_data(tasks: Sequence[Task], grader: Grader) -> list[str]:
    """The digests of the data files that the user's verifiers name, and of the columns that their rewards may read."""
    own = (task.verifier for task in tasks if task.verifier and not is_ours(task.verifier))
    distinct = {getattr(getattr(each, "func", each), "__code__", type(each)): each for each in own}
    data = [of_data(verifier, {}, grader.built_at) for verifier in distinct.values()]
    if not all(is_ours(reward.source) for reward in grader.rewards):
        data.append(digest(dict(task.columns) for task in tasks))
    return data
