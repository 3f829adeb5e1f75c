"""A cell is one arm on some tasks, with one seed. Its rollouts are saved as they finish, and are made only once."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from anchordlm import parallel
from anchordlm.baselines.writer import Writer
from anchordlm.canvas import Hole, Prompt
from anchordlm.denoising.decoding import Decoding
from anchordlm.grading import Grade, Grader
from anchordlm.progress import bar
from anchordlm.seeds import derive_seed
from anchordlm.storage import write_lines
from anchordlm.task import Task

Record = dict[str, Any]  # a line of rollouts.jsonl
Work = Callable[[Sequence[Task]], list[Record]]
CHUNK = 64  # tasks between two saves


def saved(path: Path) -> dict[str, Record]:
    """By task. An earlier release's records have no costs, and so are made again."""
    return {record["task_id"]: record for record in parallel.saved_lines(path) if "flops" in record}


def fill(path: Path, tasks: Sequence[Task], name: str, prepare: Callable[[], Work], chunk: int = CHUNK) -> list[Record]:
    """A record for each task. `prepare` is called only if some are missing."""
    records = saved(path)
    if missing := [task for task in tasks if task.task_id not in records]:
        work, size = prepare(), chunk * parallel.size()
        parallel.on_main(lambda: write_lines(path, records.values()))  # less any line that a kill cut short
        with bar(name, len(tasks), len(tasks) - len(missing)) as progress:
            for start in range(0, len(missing), size):
                new = parallel.share_out(work, missing[start : start + size])
                parallel.on_main(partial(_append, path, new))
                records |= {record["task_id"]: record for record in new}
                progress.update(len(new))
    return [records[task.task_id] for task in tasks]


def _append(path: Path, records: Sequence[Record]) -> None:
    with path.open("a", encoding="utf-8") as lines:
        lines.writelines(json.dumps(record) + "\n" for record in records)


def noise_seed(seed: int, task: Task) -> int:
    return derive_seed(seed, "evaluation", task.task_id)


def graded(task: Task, prompt: Prompt, seed: int, text: str, grade: Grade) -> Record:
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
        "passed": grade.passed,
        "success": grade.success,
        **asdict(grade),
    }


def written(writer: Writer, grader: Grader, decoding: Decoding, seed: int, tasks: Sequence[Task]) -> list[Record]:
    """A baseline's records."""
    prompts, meter = [task.hole or task.statement for task in tasks], Meter(writer.source["device"])
    outputs = writer.write(prompts, decoding, [noise_seed(seed, task) for task in tasks])
    spent = {"seconds": meter.lap() / len(tasks), "peak_memory": meter.peak()}
    spent = {key: value if key in writer.measured else None for key, value in spent.items()}
    grades = grader.grade(tasks, [[]] * len(tasks), [each.text for each in outputs])
    return [
        graded(task, prompt, seed, output.text, grade)
        | {
            "length": output.tokens,
            "kept": output.tokens,
            "forward_passes": output.flops and output.tokens,
            "flops": output.flops,
        }
        | spent
        | writer.source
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
        found = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()) if self.can_reset else None
        return 1024 * int(found[1]) if found else None
