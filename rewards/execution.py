"""Run a task's tests on an answer."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from anchordlm.rewards.programs import is_valid, program
from anchordlm.rewards.sandbox.pool import POOL, Job, Status

from anchordlm import Task

_MEMORY = 50_000  # verdicts remembered; GRPO meets the same programs again and again
_verdicts: dict[Job, Status] = {}


def run_tests(task: Task, text: str) -> Status:
    """The verdict on one answer, from a separate process with the task's limits on CPU time and memory."""
    return run_all([task], [text])[0]


def run_all(tasks: Sequence[Task], texts: Sequence[str]) -> list[Status]:
    """The verdicts on many answers, run side by side. Equal programs run once."""
    jobs = [
        Job(program(task, text), task.setup, task.tests, task.cpu_seconds, task.memory_mb)
        for task, text in zip(tasks, texts, strict=True)
    ]
    verdicts = {job: _verdicts.get(job) if is_valid(job.program) else Status.SYNTAX_ERROR for job in jobs}
    if fresh := [job for job, status in verdicts.items() if status is None]:
        if len(_verdicts) > _MEMORY:
            _verdicts.clear()
        with ThreadPoolExecutor(POOL.size) as threads:
            for job, status in zip(fresh, threads.map(POOL.run, fresh), strict=True):
                verdicts[job] = status
                if status is not Status.GRADER_FAULT:
                    _verdicts[job] = status
    return [Status(str(verdicts[job])) for job in jobs]
