"""Cells -> rollouts.jsonl, results.json, probes.json, and files for other graders. One row is in memory at a time."""

import json
import re
from collections import defaultdict
from itertools import combinations
from pathlib import Path
from typing import Any

from anchordlm import rewards
from anchordlm.evaluation import swebench
from anchordlm.evaluation.results import (
    ResultRow,
    Solved,
    against,
    against_policy,
    correct,
    successes,
    summarise,
    with_problems,
)
from anchordlm.recipes.comparison import Comparison
from anchordlm.rollouts.cache import Record
from anchordlm.utils import distributed
from anchordlm.utils.seeds import derive_seed
from anchordlm.utils.storage import atomic, read_lines, write_lines, write_versioned
from anchordlm.workflows.comparison_plan import Cell, ModelSpec
from anchordlm.workflows.evaluator import Runner

_KINDS = {"transformers": "autoregressive", "vllm": "autoregressive"}
_NAMES = ("backbone", "env", "setting", "arm", "policy")


def gather(runner: Runner) -> None:
    plan, folder = runner.plan, runner.folder
    rows: list[ResultRow] = []
    solved: dict[tuple[Any, ...], Solved] = {}
    for stale in folder.glob(f"samples/*-{'[0-9a-f]' * 6}.jsonl"):  # EvalPlus keeps its own results beside these
        stale.unlink()
    for stale in folder.glob(f"predictions/*-{'[0-9a-f]' * 12}.jsonl"):
        stale.unlink()
    unjudged: list[ResultRow] = []
    with atomic(folder / "rollouts.jsonl") as partial, partial.open("w", encoding="utf-8") as lines:
        for spec in plan.models:
            for cell in spec.cells:
                key = (
                    spec.entry.title,
                    cell.env.title,
                    cell.setting,
                    cell.arm,
                    cell.policy.title if cell.policy else None,
                )
                names = dict(zip(_NAMES, key, strict=True))
                if not (records := _records(runner, spec, cell)):
                    continue
                tasks = {task.task_id: task for task in cell.env.tasks}
                swebench.write_predictions(folder, _words(key), tasks, records)
                swebench.judge_again(runner.grader, tasks, records)
                lines.writelines(json.dumps(names | record) + "\n" for record in records)
                if counts := swebench.waiting(records):
                    unjudged.append(names | counts)
                    continue
                rows.append(names | _origin(spec, cell, records[0]) | summarise(records))
                rows[-1]["samples"] = _export(folder, key, cell, records)
                if files := swebench.predictions(records):
                    rows[-1]["predictions"] = files
                solved[key] = successes(records)
                baseline = (*key[:2], "" if cell.arm == "none" else cell.setting, "none", None)
                rows[-1] |= against(solved[key], solved[baseline]) if baseline in solved else {"p_value": None}
    for row in rows:
        policy = row["policy"] or (plan.policies[0].title if len(plan.policies) == 1 else None)
        own = tuple(row[name] for name in _NAMES)
        row |= against_policy(row["arm"], solved[own], solved.get((*own[:3], "policy", policy)))
    pairs = _pairs(solved)
    tested = [row for row in rows if row["p_value"] is not None and (row["arm"] != "none" or row["setting"])]
    correct([*tested, *pairs, *_place_in_sweeps(plan.recipe, rows, solved)])
    results = {
        "seeds": plan.recipe.seeds,
        "split": plan.recipe.evaluation.split,
        "processes": distributed.size(),
        "isolation": rewards.isolation() if any(task.is_code for env in plan.envs for task in env.tasks) else None,
        "rows": rows,
        "pairs": pairs,
        **({"unjudged": unjudged} if unjudged else {}),
        "failures": [
            {"backbone": each.entry.title, "error": str(error)} for each in plan.models for error in each.errors
        ],
    }
    probes = [
        {"backbone": spec.entry.title, "env": cell.env.title, **read_lines(path)[0]}
        for spec in plan.models
        for path, cell in runner.probed(spec).items()
        if path.exists()
    ]
    write_versioned(folder / "probes.json", "results", {"probes": probes})
    write_versioned(folder / "results.json", "results", results)


def _records(runner: Runner, spec: ModelSpec, cell: Cell) -> list[Record]:
    """Empty unless the cell is whole."""
    records = []
    for seed in runner.recipe.seeds:
        path = runner.path(spec, cell, seed)
        found = {record["task_id"]: record for record in read_lines(path)} if path.exists() else {}
        if any(task.task_id not in found for task in cell.env.tasks):
            return []
        records += with_problems(cell.env.tasks, ({"seed": seed, **found[task.task_id]} for task in cell.env.tasks))
    return records


def _origin(spec: ModelSpec, cell: Cell, record: Record) -> ResultRow:
    """A published score is for a whole split, so it isn't shown beside a sample of one."""
    entry, is_diffusion = spec.entry, spec.entry.engine == "diffusion"
    scores = [
        each
        for each in entry.published
        if cell.env.title in each.scores and cell.arm == "none" and not cell.sweep and cell.env.is_whole
    ]
    model, kind, template = entry.model, _KINDS.get(entry.engine, entry.engine), spec.template
    if cell.policy and cell.arm == "policy_alone":
        model, kind, template, is_diffusion = cell.policy.card.base_model, "autoregressive", "the model's own", False
    if kind != "endpoint" and all(task.hole for task in cell.env.tasks):
        template = "none, at a hole"
    return {
        "model": model,
        "kind": kind,
        "backbone_options": entry.options,
        **{key: record[key] for key in ("revision", "device", "dtype")},
        "sweep": cell.sweep,
        "decoding": cell.decoding.model_dump(include=None if is_diffusion else {"length", "temperature", "top_p"}),
        "prompt_template": template,
        "published": {"rate": scores[0].scores[cell.env.title] / 100, "source": scores[0].source} if scores else None,
    }


def _words(key: tuple[str | None, ...]) -> str:
    return re.sub(r"[^A-Za-z0-9.=_-]+", "_", "-".join(filter(None, key))).lstrip(".-")[:150]


def _export(folder: Path, key: tuple[str | None, ...], cell: Cell, records: list[Record]) -> str | None:
    """As EvalPlus reads them: `solution` is the whole program that was graded."""
    tasks = {task.task_id: task for task in cell.env.tasks}
    if not all(task.is_code for task in tasks.values()):
        return None
    name = f"samples/{_words(key)}-{derive_seed(*key) % 16**6:06x}.jsonl"
    programs = (
        {"task_id": each["task_id"], "solution": rewards.program(tasks[each["task_id"]], each["text"])}
        for each in records
    )
    write_lines(folder / name, programs)
    return name


def _place_in_sweeps(
    recipe: Comparison, rows: list[ResultRow], solved: dict[tuple[Any, ...], Solved]
) -> list[ResultRow]:
    """Tell each row of a swept env its place. Return its tests against the first value, where the tasks are alike."""
    places = {point.title: place for env in recipe.envs for point, place in env.points() if place}
    firsts: dict[tuple[Any, ...], Solved] = {}
    tests = []
    for row in (row for row in rows if row["env"] in places):
        row["env_sweep"] = place = dict(places[row["env"]])
        ours = solved[tuple(row[name] for name in _NAMES)]
        first = firsts.setdefault(tuple((row | place)[name] for name in _NAMES), ours)
        if first is not ours and first.keys() == ours.keys() and not row["setting"]:
            place["p_value"] = against(ours, first)["p_value"]
            tests.append(place)
    return tests


def _pairs(solved: dict[tuple[Any, ...], Solved]) -> list[ResultRow]:
    """Backbone against backbone, with no anchor and with each policy, at the recipe's own decoding."""
    groups = defaultdict(list)
    for (backbone, *rest), counts in solved.items():
        if not rest[1] and rest[2] in ("none", "policy"):
            groups[tuple(rest)].append((backbone, counts))
    pairs = []
    for names, members in groups.items():
        for (first, ours), (second, theirs) in combinations(members, 2):
            test = against(ours, theirs)
            sides = {
                "first": first,
                "second": second,
                "only_first": len(test["gained"]),
                "only_second": len(test["lost"]),
            }
            pairs.append(
                {**dict(zip(_NAMES[1:], names, strict=True)), **sides, "tasks": len(ours), "p_value": test["p_value"]}
            )
    return pairs
