"""Make up the folder of a comparison, for `scripts/benchmark report` and for tests/report.

By default it has 41 rows: five diffusion backbones with two policies, an oracle and sweeps, and an autoregressive
baseline. Canvases have 256 tokens and prompts 1,000 characters.
"""

import json
import math
import random
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any

from anchordlm.evaluation.statistics import SHARE, interval, paired_test
from anchordlm.utils.storage import write_lines, write_versioned

BACKBONES = ["aspen-8b", "birch-7b", "cedar-7b", "dogwood-1b", "elm-base", "fir-ar-7b"]  # the last is autoregressive
POLICIES = ["on-aspen", "on-cedar"]
SWEEPS: list[dict[str, Any]] = [{"steps": 8}, {"steps": 128}, {"order": "random"}, {"temperature": 1.0}]
FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]
_WORDS = [" for", " x", " in", " items", ":", "\n   ", " if", " total", " +=", " len", "(", ")", " return", " result"]
_FAILURES = ["wrong_answer"] * 6 + ["exception"] * 3 + ["syntax_error"] * 2 + ["timeout"]
Fields = dict[str, Any]


def make_folder(
    folder: Path,
    tasks: int,
    seeds: int = 1,
    length: int = 256,
    backbones: Sequence[str] = BACKBONES,
    policies: Sequence[str] = POLICIES,
    sweeps: Sequence[Fields] = SWEEPS,
    words: Sequence[str] = _WORDS,
) -> Path:
    rng = random.Random(0)
    prompts = {f"Task/{index}": "".join(rng.choices(words, k=1000))[:1000] for index in range(tasks)}
    hardness = {task: rng.random() for task in prompts}
    rows, solved = [], []
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "rollouts.jsonl").open("w") as file:
        for row, skill in row_settings(backbones, policies, sweeps, length):
            records = [
                _rollout(row, task, seed, prompt, hardness[task] + rng.gauss(0, 0.12) < skill, words, rng)
                for task, prompt in prompts.items()
                for seed in range(seeds)
            ]
            file.writelines(json.dumps(record) + "\n" for record in records)
            solved.append({record["task_id"]: record["success"] for record in records[::seeds]})
            if not row["setting"] and row["arm"] == "none":
                baseline = solved[-1]
            rows.append(row | _scores(records, solved[-1], baseline) | {"tasks": tasks, "seeds": seeds})
    plain = [(row, own) for row, own in zip(rows, solved, strict=True) if row["arm"] == "none" and not row["setting"]]
    pairs = [_pair(*first, *second) for first, second in combinations(plain, 2)]
    results = {"seeds": list(range(seeds)), "split": "test", "isolation": "landlock", "rows": rows, "pairs": pairs}
    write_versioned(folder / "results.json", "results", results)
    probes = [_probe(backbone, index, length, words, rng) for index, backbone in enumerate(backbones[:-1])]
    write_versioned(folder / "probes.json", "results", {"probes": probes})
    steps = ({"stage": "grpo", "step": step, "reward": 1 - 0.998**step + rng.gauss(0, 0.05)} for step in range(2000))
    write_lines(folder / "metrics.jsonl", steps)
    return folder


def row_settings(
    backbones: Sequence[str], policies: Sequence[str], sweeps: Sequence[Fields], length: int
) -> Iterator[tuple[Fields, float]]:
    """Yield each row's settings, and its chance of success."""
    for index, backbone in enumerate(backbones):
        diffusion = backbone != backbones[-1]
        cells: list[tuple[str, str | None, Fields, float]] = [("none", None, {}, 0)]
        if diffusion:
            cells += [("policy", name, {}, 0.16 - 0.07 * abs(index - 2 * n)) for n, name in enumerate(policies)]
            cells += [("oracle", None, {}, 0.25)]
            cells += [("none", None, sweep, 0.1 if sweep.get("steps") == 128 else -0.1) for sweep in sweeps]
        for arm, policy, sweep, gain in cells:
            decoding = {"length": length, "steps": 32, "block": None, "order": "confidence", "temperature": 0.2} | sweep
            passes, size = decoding["steps"] if diffusion else length, 8e9 / (1 + index) if diffusion else 7e9
            order = 0.75 - 0.07 * index - 0.2 * decoding["temperature"]
            ar_ness = {
                "local": {str(k): order**k for k in range(1, 5)},
                "global": {str(k): 1 - (1 - order) / k**0.7 for k in range(1, 5)},
            }
            row = {
                "backbone": backbone,
                "model": f"made-up/{backbone}",
                "device": "cuda:0",
                "dtype": "bfloat16",
                "kind": "diffusion" if diffusion else "autoregressive",
                "env": "made_up",
                "arm": arm,
                "policy": policy,
                "setting": ", ".join(f"{key}={value}" for key, value in sweep.items()),
                "sweep": sweep,
                "decoding": decoding,
                "forward_passes": passes,
                "flops": 512 * size * (passes if diffusion else 1),
                "flops_per_token": 2 * size * (passes if diffusion else 1) + 1e9 * bool(policy),
                "seconds": passes * size / 2e11 + 0.05 * bool(policy),
                "peak_memory": 2.2 * size,
                "ar_ness": ar_ness if diffusion else None,
            }
            yield row, (0.55 - 0.07 * index if diffusion else 0.66) + gain


def _rollout(
    row: Fields, task: str, seed: int, prompt: str, success: bool, words: Sequence[str], rng: random.Random
) -> Fields:
    length, diffusion = row["decoding"]["length"], row["kind"] == "diffusion"
    written = rng.choices(words, k=length - length // 8)
    set_at = rng.choices(range(1, row["decoding"]["steps"] + 1), k=length)
    anchors = []
    if row["arm"] != "none":
        position = int(rng.betavariate(2, 6) * (len(written) - 3))
        set_at[position : position + 3] = [0, 0, 0]
        anchors.append({"text": "".join(written[position : position + 3]), "position": position})
    return {key: row[key] for key in ("backbone", "env", "setting", "arm", "policy")} | {
        "task_id": task,
        "seed": seed,
        "prompt": prompt,
        "anchors": anchors,
        "text": "".join(written),
        "tokens": written + [None] * (length // 8) if diffusion else None,
        "set_at": set_at if diffusion else None,
        "length": length,
        "passed": success,
        "success": success,
        "status": "passed" if success else rng.choice(_FAILURES),
        "detail": None if success else f"assert f({rng.choice(words)}) == {rng.randrange(100)}",
    }


def _scores(records: list[Fields], solved: dict[str, bool], baseline: dict[str, bool]) -> Fields:
    rate = fmean(record["success"] for record in records)
    low, high = interval(list(solved.values()), list(solved), SHARE) or SHARE
    bounds = [max(0, rate - (high - low) / 2), min(1, rate + (high - low) / 2)]
    return {
        "success_rate": rate,
        "pass_rate": rate,
        "success_interval": bounds,
        "intervals": {"pass_rate": bounds},
        "pass_at_k": {"1": {"rate": rate, "interval": bounds}},
        "p_value": paired_test([solved[task] - baseline[task] for task in solved], list(solved)),
        "gained": [task for task in solved if solved[task] > baseline[task]],
        "lost": [task for task in solved if solved[task] < baseline[task]],
        "statuses": Counter(record["status"] for record in records),
    }


def _pair(first: Fields, ours: dict[str, bool], second: Fields, theirs: dict[str, bool]) -> Fields:
    return {
        "env": first["env"],
        "arm": "none",
        "first": first["backbone"],
        "second": second["backbone"],
        "tasks": len(ours),
        "only_first": sum(ours[task] > theirs[task] for task in ours),
        "only_second": sum(ours[task] < theirs[task] for task in ours),
        "p_value": paired_test([ours[task] - theirs[task] for task in ours], list(ours)),
    }


def _probe(backbone: str, index: int, length: int, words: Sequence[str], rng: random.Random) -> Fields:
    confidence = [0.2 + 0.7 * math.exp(-at / (4 + 3 * index)) + rng.gauss(0, 0.005) for at in range(length)]
    offsets = [offset for offset in range(-16, 17) if offset]
    rewards = [[rng.choice([0, 0.4, 0.4, 0.4, 1]) for _ in range(15)] + [None] for _ in words[:6]]
    grid = {"task_id": "Task/0", "spans": words[:6], "positions": list(range(16)), "rewards": rewards, "baseline": 0.4}
    return {
        "backbone": backbone,
        "env": "made_up",
        "sink": {"confidence": confidence, "entropy": [-2 * math.log(each) for each in confidence]},
        "flow": {"offsets": offsets, "shift": [0.9 / (abs(at) + index / 4) for at in offsets], "source": "policy"},
        "reward_map": grid if index < 2 else None,
    }


@contextmanager
def chromium() -> Iterator[Any]:
    """Launch the system's Chromium, headless, with its own network requests turned off."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=[*FLAGS, "--disable-quic"])
