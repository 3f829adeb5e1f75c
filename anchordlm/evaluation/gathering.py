"""Cells -> rollouts.jsonl, the results, and files for other graders. One row is in memory at a time."""

import re
from collections.abc import Sequence
from datetime import date
from importlib.metadata import version
from pathlib import Path
from typing import Any

from anchordlm import rewards
from anchordlm.evaluation import swebench
from anchordlm.evaluation.cells import GRADED_BY
from anchordlm.evaluation.evaluator import Evaluator
from anchordlm.evaluation.probes import flow
from anchordlm.evaluation.results import ResultRow, with_problems
from anchordlm.evaluation.specs import Cell, EnvSpec, ModelSpec
from anchordlm.evaluation.table import NAMES, ResultTable
from anchordlm.rollouts.cache import Record
from anchordlm.utils import distributed
from anchordlm.utils.errors import InputError
from anchordlm.utils.seeds import derive_seed
from anchordlm.utils.storage import as_json, atomic, read_lines, read_versioned, write_lines

_KINDS = {"transformers": "autoregressive", "vllm": "autoregressive"}


def gather(evaluator: Evaluator, folder: Path, export_samples: bool = True) -> dict[str, Any]:
    """Write rollouts.jsonl and the files for other graders, and return what results.json is to hold."""
    table = ResultTable({reward.name: reward.weight for reward in evaluator.grader.rewards})
    unjudged: list[ResultRow] = []
    _remove_exports(folder)
    cells = [(spec, cell) for spec in evaluator.models for cell in spec.cells]
    with atomic(folder / "rollouts.jsonl") as partial, partial.open("w", encoding="utf-8") as lines:
        for spec, cell in cells:
            key = (spec.entry.title, *cell.names)
            names = dict(zip(NAMES, key, strict=True))
            if not (records := _records(cell, evaluator.seeds)):
                continue
            tasks = {task.task_id: task for task in cell.env.tasks}
            swebench.write_predictions(folder, _words(key), tasks, records)
            swebench.judge_again(evaluator.grader, tasks, records)
            lines.writelines(as_json(names | record) + "\n" for record in records)
            if counts := swebench.waiting(records):
                unjudged.append(names | counts)
                continue
            row = table.add(names | _origin(spec, cell, records[0]), records)
            if export_samples:
                row["samples"] = _export(folder, key, cell, records)
            if files := swebench.predictions(records):
                row["predictions"] = files
    return {
        "date": date.today().isoformat(),
        "version": version("anchordlm"),
        "seeds": list(evaluator.seeds),
        "split": cells[0][1].env.settings.split,
        "processes": distributed.size(),
        "isolation": rewards.isolation() if any(map(_runs_code, {cell.env for _, cell in cells})) else None,
        **table.finish(),
        **({"unjudged": unjudged} if unjudged else {}),
        "failures": [
            {"backbone": spec.entry.title, "error": str(error)} for spec in evaluator.models for error in spec.errors
        ],
    }


def _remove_exports(folder: Path) -> None:
    """Remove the files that the folder's present results list. EvalPlus and the user may keep others beside them."""
    try:
        results = read_versioned(folder / "results.json", "results")
    except (FileNotFoundError, InputError):
        return
    rows = [*results.get("rows", ()), *results.get("unjudged", ())]
    listed = {name for row in rows for name in (row.get("samples"), *row.get("predictions", ()))}
    for path in (*folder.glob("samples/*.jsonl"), *folder.glob("predictions/*.jsonl")):
        if path.relative_to(folder).as_posix() in listed:
            path.unlink()


def _runs_code(env: EnvSpec) -> bool:
    return any(task.is_code and task.is_graded for task in env.tasks)


def gather_probes(evaluator: Evaluator, has_first_rewards: bool) -> list[ResultRow]:
    """An earlier release saved a reward map without its rollouts, so that holds only for the folder's first rewards."""
    rows = []
    for spec in evaluator.models:
        for path, cell in ((path, cell) for path, cell in evaluator.probed(spec).items() if path.exists()):
            probes = read_lines(path)[0]
            if "rollouts" in (saved := probes.pop("reward_map", {})):
                task = next(task for task in cell.env.tasks if task.task_id == saved["task_id"])
                probes["reward_map"] = flow.graded_map(saved, task, evaluator.grader)
            elif saved and has_first_rewards:
                probes["reward_map"] = saved
            rows.append({"backbone": spec.entry.title, "env": cell.env.title, **probes})
    return rows


def _records(cell: Cell, seeds: Sequence[int]) -> list[Record]:
    """Empty unless the cell is whole."""
    records = []
    for seed in seeds:
        path = cell.file(seed)
        saved = {record["task_id"]: record for record in read_lines(path)} if path.exists() else {}
        for record in saved.values():
            record.pop(GRADED_BY, None)
        if any(task.task_id not in saved for task in cell.env.tasks):
            return []
        records += with_problems(cell.env.tasks, ({"seed": seed, **saved[task.task_id]} for task in cell.env.tasks))
    return records


def _origin(spec: ModelSpec, cell: Cell, record: Record) -> ResultRow:
    """A published score is for a whole split, so it isn't shown beside a sample of one."""
    entry, is_diffusion = spec.entry, spec.entry.engine == "diffusion"
    scores = [
        published
        for published in entry.published
        if record["status"]
        and cell.env.title in published.scores
        and cell.arm.name == "none"
        and not cell.sweep
        and len(cell.env.tasks) == len(cell.env.whole_split)
    ]
    model, kind, template = entry.model, _KINDS.get(entry.engine, entry.engine), spec.template
    if cell.policy and not cell.arm.uses_backbone:
        model, kind, template, is_diffusion = cell.policy.card.base_model, "autoregressive", "the model's own", False
    if kind != "endpoint" and all(task.hole for task in cell.env.tasks):
        template = "none, at a hole"
    return {
        "model": model,
        "kind": kind,
        "backbone_options": entry.options,
        **{key: record[key] for key in ("revision", "device", "dtype")},
        "description": cell.arm.description,
        **({"chosen": record["chosen"]} if "chosen" in record else {}),
        "sweep": cell.sweep,
        **({"env_sweep": dict(cell.env.sweep)} if cell.env.sweep else {}),
        "decoding": cell.decoding.model_dump(include=None if is_diffusion else {"length", "temperature", "top_p"}),
        "prompt_template": template,
        "published": {"rate": scores[0].scores[cell.env.title] / 100, "source": scores[0].source} if scores else None,
    }


def _words(key: tuple[str | None, ...]) -> str:
    return re.sub(r"[^A-Za-z0-9.=_-]+", "_", "-".join(filter(None, key))).lstrip(".-")[:150]


def _export(folder: Path, key: tuple[str | None, ...], cell: Cell, records: list[Record]) -> str | None:
    """As EvalPlus reads them: `solution` is the whole program that was graded."""
    tasks = {task.task_id: task for task in cell.env.tasks}
    if not all(task.is_code and task.is_graded for task in tasks.values()):
        return None
    name = f"samples/{_words(key)}-{derive_seed(*key) % 16**6:06x}.jsonl"
    programs = (
        {"task_id": record["task_id"], "solution": rewards.program(tasks[record["task_id"]], record["text"])}
        for record in records
    )
    write_lines(folder / name, programs)
    return name
