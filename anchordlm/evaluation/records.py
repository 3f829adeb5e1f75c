"""The lines of rollouts.jsonl, and the costs that they record."""

import re
from collections.abc import Sequence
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
from anchordlm.rollouts.cache import Record
from anchordlm.utils.seeds import derive_seed

TOO_LONG = "too long for the context"


def noise_seed(seed: int, task: Task) -> int:
    return derive_seed(seed, "evaluation", task.task_id)


def graded_record(task: Task, prompt: Prompt, seed: int, text: str, grade: Grade) -> Record:
    """The fields that every record has, as they are with no anchor."""
    return {
        "task_id": task.task_id,
        "noise_seed": noise_seed(seed, task),
        "prompt": asdict(prompt) if isinstance(prompt, Hole) else prompt,
        "constraints": list(map(str, task.constraints)),
        "proposal": "",
        "invalid": None,
        "anchors": [],
        "text": text,
        **grade_fields(grade),
    }


def grade_fields(grade: Grade, no_reply: str | None = None) -> Record:
    """`no_reply` is why there is no text. The rewards are then those of an empty answer."""
    if no_reply:
        grade = replace(grade, status=grade.status and Status.NO_REPLY, detail=f"there is no reply ({no_reply})")
    cause = {"no_reply": no_reply} if no_reply else {}
    return {"passed": grade.passed, "success": grade.success, **asdict(grade), **cause}


def too_long_record(task: Task, grader: Grader, seed: int) -> Record:
    """It counts towards the scores, and towards no cost."""
    (grade,) = grader.grade([task], [[]], [""], [[]])
    costs = dict.fromkeys(("length", "kept", "forward_passes", "flops", "seconds", "peak_memory"))
    return graded_record(task, task.shown, seed, "", grade) | costs | {"token_ids": []} | grade_fields(grade, TOO_LONG)


def grade_saved(grader: Grader, tasks: Sequence[Task], records: Sequence[Record]) -> list[Grade]:
    anchors = [[Anchor(**anchor) for anchor in record["anchors"]] for record in records]
    texts, token_ids = [record["text"] for record in records], [record.get("token_ids") for record in records]
    return grader.grade(tasks, anchors, texts, token_ids)


def regraded(grader: Grader, tasks: Sequence[Task], records: Sequence[Record]) -> list[Record]:
    grades = zip(records, grade_saved(grader, tasks, records), strict=True)
    return [record | grade_fields(grade, record.get("no_reply")) for record, grade in grades]


def baseline_records(
    baseline: Baseline, grader: Grader, decoding: Decoding, seed: int, tasks: Sequence[Task]
) -> list[Record]:
    """A baseline's records."""
    prompts, meter = [task.shown for task in tasks], Meter(baseline.source["device"])
    outputs = baseline.write(prompts, decoding, [noise_seed(seed, task) for task in tasks])
    spent = {"seconds": meter.lap() / len(tasks), "peak_memory": meter.peak()}
    spent = {key: value if key in baseline.measured else None for key, value in spent.items()}
    texts, token_ids = [output.text for output in outputs], [output.token_ids for output in outputs]
    grades = grader.grade(tasks, [[]] * len(tasks), texts, token_ids)
    return [
        graded_record(task, prompt, seed, output.text, grade)
        | {
            "length": output.tokens,
            "kept": output.tokens,
            "token_ids": output.token_ids,
            "forward_passes": output.flops and output.tokens,
            "flops": output.flops,
        }
        | spent
        | baseline.source
        | (grade_fields(grade, output.cause) if isinstance(output, NoReply) else {})
        for task, prompt, output, grade in zip(tasks, prompts, outputs, grades, strict=True)
    ]


class Meter:
    """Time and peak memory from now on: torch's on a GPU, and otherwise the process's, where Linux tells it."""

    def __init__(self, device: str | None) -> None:
        self.gpu = device if device and device.startswith("cuda") else None
        if self.gpu:
            torch.cuda.reset_peak_memory_stats(self.gpu)
        self.can_reset = False
        with suppress(OSError):
            self.can_reset = bool(Path("/proc/self/clear_refs").write_text("5"))
        self.mark = perf_counter()

    def lap(self) -> float:
        start, self.mark = self.mark, perf_counter()
        return self.mark - start

    def peak(self) -> int | None:
        if self.gpu:
            return torch.cuda.max_memory_allocated(self.gpu)
        high_water = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()) if self.can_reset else None
        return 1024 * int(high_water[1]) if high_water else None
