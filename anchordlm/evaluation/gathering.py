"""Cells -> rollouts.jsonl, the results, and files for other graders. One row is in memory at a time."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

from anchordlm import rewards
from anchordlm.evaluation import swebench
from anchordlm.evaluation.cells import GRADED_BY
from anchordlm.evaluation.evaluator import Evaluator
from anchordlm.evaluation.results import (
    ResultRow,
    Scores,
    against,
    correct,
    headline_scores,
    reward_scores,
    summarise,
    with_problems,
)
from anchordlm.evaluation.specs import Cell, EnvSpec, ModelSpec
from anchordlm.rewards.grader import TOTAL
from anchordlm.rollouts.cache import Record
from anchordlm.utils import distributed
from anchordlm.utils.seeds import derive_seed
from anchordlm.utils.storage import atomic, read_lines, write_lines

_KINDS = {"transformers": "autoregressive", "vllm": "autoregressive"}
_NAMES = ("backbone", "env", "setting", "arm", "policy")


def gather(evaluator: Evaluator, folder: Path, export_samples: bool = True) -> dict[str, Any]:
    """Write rollouts.jsonl and the files for other graders, and return what results.json is to hold."""
    rows: list[ResultRow] = []
    unjudged: list[ResultRow] = []
    scores: dict[tuple[Any, ...], Scores] = {}
    by_reward: dict[tuple[Any, ...], dict[str, Scores]] = {}
    # EvalPlus keeps its own results beside the samples, so only our own names are removed.
    for pattern in (f"samples/*-{'[0-9a-f]' * 6}.jsonl", f"predictions/*-{'[0-9a-f]' * 12}.jsonl"):
        for stale in folder.glob(pattern):
            stale.unlink()
    cells = [(spec, cell) for spec in evaluator.models for cell in spec.cells]
    with atomic(folder / "rollouts.jsonl") as partial, partial.open("w", encoding="utf-8") as lines:
        for spec, cell in cells:
            key = (spec.entry.title, *cell.names)
            names = dict(zip(_NAMES, key, strict=True))
            if not (records := _records(cell, evaluator.seeds)):
                continue
            tasks = {task.task_id: task for task in cell.env.tasks}
            swebench.write_predictions(folder, _words(key), tasks, records)
            swebench.judge_again(evaluator.grader, tasks, records)
            lines.writelines(json.dumps(names | record) + "\n" for record in records)
            if counts := swebench.waiting(records):
                unjudged.append(names | counts)
                continue
            row: ResultRow = names | _origin(spec, cell, records[0]) | summarise(records)
            rows.append(row)
            if export_samples:
                row["samples"] = _export(folder, key, cell, records)
            if files := swebench.predictions(records):
                row["predictions"] = files
            scores[key], by_reward[key] = headline_scores(records), reward_scores(records)
            baseline = (*key[:2], "" if cell.arm.name == "none" else cell.setting, "none", None)
            row |= against(scores[key], scores[baseline]) if baseline in scores else {"p_value": None}
            for name, reward in row["rewards"].items():
                reward["p_value"] = against(by_reward[key][name], by_reward.get(baseline, {}).get(name, {}))["p_value"]
    policies = {cell.policy.title for _, cell in cells if cell.policy}
    for row in rows:
        key = tuple(row[name] for name in _NAMES)
        policy = scores.get((*key[:3], "policy", min(policies, key=str) if len(policies) == 1 else row["policy"]))
        if policy and row["arm"] not in ("none", "policy"):
            row["against_policy"] = {"p_value": against(scores[key], policy)["p_value"]}
    pairs = _pairs(scores)
    tested = [row for row in rows if row["arm"] != "none" or row["setting"]]
    correct([*tested, *pairs, *_test_env_sweeps(rows, scores)])
    _correct_rewards(tested)
    return {
        "seeds": list(evaluator.seeds),
        "split": cells[0][1].env.settings.split,
        "processes": distributed.size(),
        "isolation": rewards.isolation() if any(map(_runs_code, {cell.env for _, cell in cells})) else None,
        "rows": rows,
        "pairs": pairs,
        **({"unjudged": unjudged} if unjudged else {}),
        "failures": [
            {"backbone": spec.entry.title, "error": str(error)} for spec in evaluator.models for error in spec.errors
        ],
    }


def _correct_rewards(rows: Sequence[ResultRow]) -> None:
    """Each reward's tests are a family of their own. Where the total is the headline, it has the row's correction."""
    for name in rows[0]["rewards"] if rows else ():
        correct([row["rewards"][name] for row in rows])
    for row in rows:
        if row["success_rate"] is None and "p_adjusted" in row:
            row["rewards"][TOTAL]["p_adjusted"] = row["p_adjusted"]


def _runs_code(env: EnvSpec) -> bool:
    return any(task.is_code and task.is_graded for task in env.tasks)


def gather_probes(evaluator: Evaluator) -> list[ResultRow]:
    return [
        {"backbone": spec.entry.title, "env": cell.env.title, **read_lines(path)[0]}
        for spec in evaluator.models
        for path, cell in evaluator.probed(spec).items()
        if path.exists()
    ]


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


def _test_env_sweeps(rows: list[ResultRow], scores: dict[tuple[Any, ...], Scores]) -> list[ResultRow]:
    """Test each row of a swept env against the first value, where the tasks are alike."""
    firsts: dict[tuple[Any, ...], Scores] = {}
    tests = []
    for row in (row for row in rows if "env_sweep" in row):
        place, ours = row["env_sweep"], scores[tuple(row[name] for name in _NAMES)]
        first = firsts.setdefault(tuple((row | place)[name] for name in _NAMES), ours)
        if first is not ours and first.keys() == ours.keys() and not row["setting"]:
            place["p_value"] = against(ours, first)["p_value"]
            tests.append(place)
    return tests


def _pairs(scores: dict[tuple[Any, ...], Scores]) -> list[ResultRow]:
    """Backbone against backbone, with no anchor and with each policy, at the recipe's own decoding."""
    groups = defaultdict(list)
    for (backbone, *rest), counts in scores.items():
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
