"""Build the records of rollouts.jsonl, measure their costs, and grade saved ones again."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from time import perf_counter

import torch

from anchordlm.causal_lm.baseline import Baseline, NoReply
from anchordlm.core.canvas import Anchor, Hole, Prompt
from anchordlm.core.decoding import Decoding
from anchordlm.core.task import Task
from anchordlm.rewards import Status
from anchordlm.rewards.grader import Grade, Grader
from anchordlm.rollouts.record_files import Record
from anchordlm.utils.digests import derive_seed

GRADED_BY = "graded_by"  # the key under which a saved grade holds the digest of all that it depends on
TOO_LONG = "too long for the context"


def noise_seed(seed: int, task: Task) -> int:
    """Return the seed of a task's denoising noise, which all arms share."""
    return derive_seed(seed, "evaluation", task.task_id)


def graded_record(
    task: Task, prompt: Prompt, seed: int, text: str, grade: Grade, no_reply: str | None = None
) -> Record:
    """Return the fields that every record has, filled in for a rollout with no anchor."""
    return {
        "task_id": task.task_id,
        "noise_seed": noise_seed(seed, task),
        "prompt": asdict(prompt) if isinstance(prompt, Hole) else prompt,
        "constraints": list(map(str, task.constraints)),
        "proposal": "",
        "invalid": None,
        "anchors": [],
        "text": text,
        **_grade_fields(grade, no_reply),
    }


def _grade_fields(grade: Grade, no_reply: str | None) -> Record:
    """Flatten a grade. `no_reply` says why there is no text, and the rewards are then those of an empty answer."""
    cause = {}
    if no_reply:
        grade = replace(grade, status=grade.status and Status.NO_REPLY, detail=f"there is no reply ({no_reply})")
        cause = {"no_reply": no_reply}
    return {"passed": grade.passed, "success": grade.success, **asdict(grade), **cause}


def too_long_record(task: Task, grader: Grader, seed: int) -> Record:
    """Return the record of a task that the model's context can't hold. It is a failure, and has no costs."""
    (grade,) = grader.grade([task], [[]], [""], [[]])
    costs = dict.fromkeys(("length", "kept", "forward_passes", "flops", "seconds", "peak_memory"))
    return graded_record(task, task.shown, seed, "", grade, TOO_LONG) | costs | {"token_ids": []}


def regrade(records: Sequence[Record], tasks: Mapping[str, Task], grader: Grader) -> list[Record]:
    """Return saved records with the grades that `grader` gives them now. No model is needed.

    A record needs only its `task_id`, `anchors` and `text`. `tasks` holds its task under that id.
    """
    their_tasks = [tasks[record["task_id"]] for record in records]
    anchors = [[Anchor(**anchor) for anchor in record["anchors"]] for record in records]
    texts, token_ids = [record["text"] for record in records], [record.get("token_ids") for record in records]
    grades = grader.grade(their_tasks, anchors, texts, token_ids)
    return [
        record | {"constraints": list(map(str, task.constraints))} | _grade_fields(grade, record.get("no_reply"))
        for record, task, grade in zip(records, their_tasks, grades, strict=True)
    ]


def baseline_records(
    baseline: Baseline, grader: Grader, decoding: Decoding, seed: int, tasks: Sequence[Task]
) -> list[Record]:
    """Have a left-to-right model answer the tasks, and return its graded records."""
    meter = Meter(baseline.source["device"])
    outputs = baseline.write([task.shown for task in tasks], decoding, [noise_seed(seed, task) for task in tasks])
    spent = {"seconds": meter.lap() / len(tasks), "peak_memory": meter.peak()}
    spent = {key: value if key in baseline.measured else None for key, value in spent.items()}
    texts, token_ids = [output.text for output in outputs], [output.token_ids for output in outputs]
    grades = grader.grade(tasks, [[]] * len(tasks), texts, token_ids)
    records = []
    for task, output, grade in zip(tasks, outputs, grades, strict=True):
        no_reply = output.cause if isinstance(output, NoReply) else None
        records.append(
            {
                **graded_record(task, task.shown, seed, output.text, grade, no_reply),
                "length": output.tokens,
                "kept": output.tokens,
                "token_ids": output.token_ids,
                "forward_passes": output.flops and output.tokens,  # unknown for an endpoint, as its FLOPs are
                "flops": output.flops,
                **spent,
                **baseline.source,
            }
        )
    return records


class Meter:
    """Measures time and peak memory from its creation on.

    Memory is torch's peak on a GPU. On a CPU it is the process's peak, which only Linux reports.
    """

    def __init__(self, device: str | None) -> None:
        self.gpu = device if device and device.startswith("cuda") else None
        if self.gpu:
            torch.cuda.reset_peak_memory_stats(self.gpu)
        self.can_reset = False
        with suppress(OSError):
            self.can_reset = bool(Path("/proc/self/clear_refs").write_text("5"))
        self.mark = perf_counter()

    def lap(self) -> float:
        """Return the seconds since the last lap."""
        start, self.mark = self.mark, perf_counter()
        return self.mark - start

    def peak(self) -> int | None:
        """Return the most bytes held, or None if that is unknown."""
        if self.gpu:
            return torch.cuda.max_memory_allocated(self.gpu)
        high_water = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()) if self.can_reset else None
        return 1024 * int(high_water[1]) if high_water else None
