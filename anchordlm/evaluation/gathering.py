"""Collect an evaluation's saved rollouts into rollouts.jsonl, `Results`, and the files that other graders read."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from datetime import date
from importlib.metadata import version
from pathlib import Path
from typing import Any

from anchordlm import rewards
from anchordlm.core.task import Task
from anchordlm.evaluation.evaluator import Cell, Evaluator, ModelSpec
from anchordlm.evaluation.records import regrade
from anchordlm.evaluation.results import NAMES, Record, Results, load_results, with_problems
from anchordlm.evaluation.results_builder import Fields, ResultsBuilder
from anchordlm.rewards.execution import Verifier, needs_sandbox
from anchordlm.rewards.grader import Grader
from anchordlm.rewards.verifiers import extract_patch, is_patch_task, with_prediction
from anchordlm.utils import distributed
from anchordlm.utils.digests import derive_seed
from anchordlm.utils.errors import InputError
from anchordlm.utils.storage import ROLLOUTS, as_json, atomic, write_lines

_KINDS = {"transformers": "autoregressive", "vllm": "autoregressive"}


def collect_results(
    evaluator: Evaluator, folder: Path, facts: Mapping[str, Any], export_samples: bool = True
) -> Results:
    """Write rollouts.jsonl and the files for other graders, and return the results, with `facts` at their top level.

    Only one row's rollouts are in memory at a time.
    """
    builder = ResultsBuilder({**_evaluation_facts(evaluator), **facts})
    unjudged = []
    _remove_exports(folder)
    cells = [(spec, cell) for spec in evaluator.models for cell in spec.cells]
    with atomic(folder / ROLLOUTS) as partial, partial.open("w", encoding="utf-8") as lines:
        for spec, cell in cells:
            saved = {seed: cell.saved_records(seed) for seed in evaluator.seeds}
            if not all(saved.values()):
                continue
            records = [{"seed": seed} | each for seed in saved for each in with_problems(cell.env.tasks, saved[seed])]
            names = dict(zip(NAMES, (spec.config.title, *cell.names), strict=True))
            tasks = {task.task_id: task for task in cell.env.tasks}
            predictions = _write_predictions(folder, names, tasks, records)
            _refresh_verdicts(evaluator.grader, tasks, records)
            lines.writelines(as_json(names | record) + "\n" for record in records)
            if counts := _count_unjudged(records):
                unjudged.append(names | counts | {"predictions": predictions})
                continue
            origin = names | _origin(spec, cell, records[0])
            if export_samples:
                origin["samples"] = _write_samples(folder, names, tasks, records)
            if predictions:
                origin["predictions"] = predictions
            builder.add(origin, records)
    if unjudged:
        builder.facts["unjudged"] = unjudged
    return builder.finish()


def _evaluation_facts(evaluator: Evaluator) -> Fields:
    envs = list(dict.fromkeys(cell.env for spec in evaluator.models for cell in spec.cells))
    runs_code = any(needs_sandbox(task) for env in envs for task in env.tasks)
    return {
        "date": date.today().isoformat(),
        "version": version("anchordlm"),
        "seeds": list(evaluator.seeds),
        "split": envs[0].settings.split,
        "processes": distributed.size(),
        "isolation": rewards.isolation() if runs_code else None,
        "reward_weights": {reward.name: reward.weight for reward in evaluator.grader.rewards},
        "failures": [
            {"backbone": spec.config.title, "error": str(error)} for spec in evaluator.models for error in spec.errors
        ],
    }


def _origin(spec: ModelSpec, cell: Cell, record: Record) -> Fields:
    """Return the fields that say how a row was run."""
    config = spec.config
    model, kind, template = config.model, _KINDS.get(config.engine, config.engine), spec.template
    if cell.policy and not cell.arm.uses_backbone:
        model, kind, template = cell.policy.card.base_model, "autoregressive", "the model's own"
    if kind != "endpoint" and all(task.hole for task in cell.env.tasks):
        template = "none, at a hole"
    description, decoding_keys = cell.arm.describe(cell.env), None
    if kind != "diffusion":
        decoding_keys = cell.env.left_to_right_keys
        description = "the draft, rewritten from left to right" if cell.env.has_drafts else description
    origin: Fields = {
        "model": model,
        "kind": kind,
        "backbone_options": config.options,
        **{key: record[key] for key in ("revision", "device", "dtype", "chosen", "decoding_changes") if key in record},
        "description": description,
        "sweep": cell.sweep,
        "decoding": cell.decoding.model_dump(include=decoding_keys),
        "prompt_template": template,
        "published": _published_score(spec, cell) if record["status"] else None,
    }
    if cell.env.sweep:
        origin["env_sweep"] = cell.env.sweep
    return origin


def _published_score(spec: ModelSpec, cell: Cell) -> Fields | None:
    """Return a paper's score for a baseline row. It is for a whole split, so it isn't shown beside a sample of one."""
    if not cell.arm.is_baseline or cell.sweep or len(cell.env.tasks) != len(cell.env.whole_split):
        return None
    for published in spec.config.published:
        if cell.env.title in published.scores:
            return {"rate": published.scores[cell.env.title] / 100, "source": published.source}
    return None


def _remove_exports(folder: Path) -> None:
    """Remove the files that the folder's present results list. EvalPlus and the user may keep others beside them."""
    try:
        results = load_results(folder)
    except InputError:
        return
    listed = {name for row in results.rows for name in (row.samples, *row.predictions)}
    listed |= {name for row in results.unjudged for name in row.predictions}
    for path in (*folder.glob("samples/*.jsonl"), *folder.glob("predictions/*.jsonl")):
        if path.relative_to(folder).as_posix() in listed:
            path.unlink()


def _file_stem(names: Fields) -> str:
    return re.sub(r"[^A-Za-z0-9.=_-]+", "_", "-".join(filter(None, names.values()))).lstrip(".-")[:150]


def _write_samples(folder: Path, names: Fields, tasks: Mapping[str, Task], records: Sequence[Record]) -> str | None:
    """Write a row's programs as EvalPlus reads them, and return the file's name. Tasks that aren't code give None."""
    if not all(task.is_code and task.has_verdict for task in tasks.values()):
        return None
    name = f"samples/{_file_stem(names)}-{derive_seed(*names.values()) % 16**6:06x}.jsonl"
    programs = (
        {"task_id": record["task_id"], "solution": rewards.program(tasks[record["task_id"]], record["text"])}
        for record in records
    )
    write_lines(folder / name, programs)
    return name


def _write_predictions(folder: Path, names: Fields, tasks: Mapping[str, Task], records: Sequence[Record]) -> list[str]:
    """Write each seed's patches for SWE-bench's harness, note the file in each record, and return the files' names.

    The model's name ends in a digest of the patches, so a verdict on other patches can't be taken for one on these.
    """
    by_seed, files = defaultdict(list), []
    for record in records:
        if is_patch_task(tasks[record["task_id"]]):
            by_seed[record["seed"]].append(record)
    for seed_records in by_seed.values():
        patches = {record["task_id"]: extract_patch(record["text"]) for record in seed_records}
        model = f"{_file_stem(names)}-{derive_seed(patches) % 16**12:012x}"
        lines = ({"instance_id": name, "model_name_or_path": model, "model_patch": patches[name]} for name in patches)
        files.append(f"predictions/{model}.jsonl")
        write_lines(folder / files[-1], lines)
        for record in seed_records:
            record["predictions"] = files[-1]
    return list(dict.fromkeys(files))


def _refresh_verdicts(grader: Grader, tasks: Mapping[str, Task], records: Sequence[Record]) -> None:
    """Ask each task's `Verifier` again, since a threshold may have moved or SWE-bench's harness may have run.

    Rewards are computed again only where a verdict changes.
    """
    for record in records:
        task, text = tasks[record["task_id"]], record["text"]
        if not isinstance(task.verifier, Verifier):
            continue
        if "predictions" in record:
            task = with_prediction(task, Path(record["predictions"]).stem, extract_patch(text))
        (verdict,) = rewards.verdicts([task], [text], remember=False)
        if any(getattr(verdict, field) != record.get(field) for field in ("status", "detail", "measures")):
            record |= regrade([record], {task.task_id: task}, grader)[0]
        if verdict.status is rewards.Status.UNJUDGED:
            record |= {"passed": None, "success": None}


def _count_unjudged(records: Sequence[Record]) -> Fields | None:
    """Return the counts of a row that has unjudged patches. It gets no rate, which would count those as failures."""
    counts = Counter(record["passed"] for record in records if record["status"])
    if not counts[None]:
        return None
    reason = next(record["detail"] for record in records if record["passed"] is None)
    return {"resolved": counts[True], "unresolved": counts[False], "unjudged": counts[None], "reason": reason}
