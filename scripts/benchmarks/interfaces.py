"""Time each feature through the command, Python, a TRL script and lm-eval, on a small input and on ten times as much.

    scripts/benchmark interfaces
    scripts/benchmark interfaces score compare --clock cpu --human-eval CHECKOUT

Each job is a new process, timed from its start to its exit, on generated inputs. Rows marked "tiny" use the
quickstart's models after a short training, so that our own work shows. The other models come from the hub, and their
first download is timed too. With --human-eval, a last row has that grader on the programs and tests of `score`.

"Ratio" is the large job's seconds over the small job's, and then the same without their imports. More than 10 is a
fault. The shares are of the large job. "Backbone" is its forward passes, with the vocabulary head. "Other models" is
all other forward passes, and every backward pass and optimizer step. "The rest" includes loading weights, grading,
and the report. Memory is the peak of the job's main process.
"""

import gzip
import json
import os
import shlex
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from resource import RUSAGE_CHILDREN, getrusage
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any, NamedTuple

from anchordlm import InputError, Task, load_env
from benchmarks.common import print_table, seconds_of

ROOT = Path(__file__).parents[2]
MODELS = {
    "bert": "answerdotai/ModernBERT-base",
    "gpt2": "distilbert/distilgpt2",
    "scorer": str(ROOT / "examples/infill_policy"),
}
TINY = "quickstart finetune.steps=150 warm_start.steps=100 warm_start.search_tasks=50 grpo.steps=0 env.train=300"
TINY += " env.test=10 env.validation=10 evaluation.arms=[none]"
Inputs = Callable[[Path, int], None]  # writes a job's files to its folder

DENOISE = """import json, sys, anchordlm
holes = [anchordlm.Hole(*json.loads(line)["prompt"].split("<hole>")) for line in open("holes.jsonl")]
anchordlm.denoise(anchordlm.load_backbone(sys.argv[1]), holes, anchordlm.Decoding(length=8, steps=4))
"""
REVISE = """import json, sys, anchordlm
drafts = [anchordlm.Task(prompt="", **json.loads(line)) for line in open("drafts.jsonl")]
anchordlm.revise(anchordlm.load_backbone(sys.argv[1]), drafts, tries=3)
"""
COMPARE = """import sys, anchordlm
anchordlm.compare(anchordlm.load_comparison("comparison.yaml", sys.argv[1:]), "out")
"""
HUMAN_EVAL = """import sys
sys.path.append(sys.argv[1])
from anchordlm.rewards.sandbox.pool import POOL_SIZE
from peers.graders import human_eval_grader
assert all(human_eval_grader(sys.argv[2], "problems.jsonl.gz", POOL_SIZE)())
"""


def tasks(count: int) -> Sequence[Task]:
    return load_env("generated", test=count, validation=1, train=1).test


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    with (gzip.open if path.suffix == ".gz" else open)(path, "wt") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def prompts(folder: Path, count: int) -> None:
    write_rows(folder / "prompts.jsonl", ({"prompt": task.shown} for task in tasks(count)))


def holes(folder: Path, count: int) -> None:
    """Hide the last line of each reference."""
    heads = (f"# {task.prompt}\n" + str(task.reference).rpartition("\n")[0] for task in tasks(count))
    write_rows(folder / "holes.jsonl", ({"prompt": f"{head}\n<hole>\n"} for head in heads))


def faulty(number: int) -> tuple[str, str]:
    """Return a function with one wrong word, and a test that finds it."""
    draft = f"def largest_{number}(numbers):\n    return min(numbers) + {number}\n"
    return draft, f"assert largest_{number}([1, 2]) == {number + 2}"


def drafts(folder: Path, count: int) -> None:
    rows = ({"task_id": test, "draft": draft, "examples": [test]} for draft, test in map(faulty, range(count)))
    write_rows(folder / "drafts.jsonl", rows)


def source_file(folder: Path, count: int) -> None:
    """Write a file whose last function is wrong, and a test for each function."""
    functions, asserts = zip(*map(faulty, range(count)), strict=True)
    (folder / "mine.py").write_text("\n\n".join(functions).replace("min(", "max(", count - 1))
    tests = (f"def test_{number}():\n    {line}\n" for number, line in enumerate(asserts))
    (folder / "test_mine.py").write_text("\n\n".join(["from mine import *\n", *tests]))


def samples(folder: Path, count: int) -> None:
    """Write each reference as a sample, and the same programs and tests as human-eval reads them."""
    rows = [
        {"task_id": task.task_id, "completion": task.reference, "test": "\n    ".join(["def check(f):", *task.tests])}
        for task in tasks(count)
    ]
    write_rows(folder / "samples.jsonl", rows)
    problems = (row | {"prompt": "", "canonical_solution": row["completion"], "entry_point": "f"} for row in rows)
    write_rows(folder / "problems.jsonl.gz", problems)


def comparison(folder: Path, _count: int) -> None:
    decoding = {"length": 44, "steps": 5, "temperature": 1.0}  # random, so that no rollout is remembered
    recipe = {"arms": ["policy"], "probes": None, "evaluation": {"overlap": "keep"}, "decoding": decoding}
    (folder / "comparison.yaml").write_text(json.dumps(recipe))


def saved_run(folder: Path, count: int) -> None:
    from benchmarks.made_up_run import make_folder  # it imports scipy, and a job's peak memory starts from ours

    make_folder(folder / "run", count, backbones=["aspen-8b", "fir-ar-7b"], policies=["on-aspen"], sweeps=[])


def harness_task(folder: Path, count: int, **fields: Any) -> None:
    write_rows(folder / "docs.jsonl", ({"text": f"# {task.prompt}\ndef f(xs):\n    return"} for task in tasks(count)))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "docs.jsonl"}}, "test_split": "test"}
    (folder / "task.yaml").write_text(json.dumps({"task": "own", "doc_to_text": "text", **data, **fields}))


generation = partial(
    harness_task, output_type="generate_until", doc_to_target="text", generation_kwargs={"until": ["\n"]}
)
multiple_choice = partial(
    harness_task, output_type="multiple_choice", doc_to_target=0, doc_to_choice=["it", "0", "a list", "the sum of it"]
)
PROGRAMS = {  # what follows `python`, for each interface
    "command": "-m anchordlm",
    "Python": "script.py",
    "TRL": shlex.quote(str(ROOT / "examples/trl_grpo.py")),
    "lm-eval": "-m anchordlm.harness --model anchordlm --tasks task.yaml --batch_size auto --model_args",
}


class Row(NamedTuple):
    interface: str
    models: str
    small: int
    unit: str
    arguments: str  # {n} is the size, {tiny} the folder of the tiny models' run, and the rest are in `prepare`
    inputs: Inputs | None = None
    script: str = ""


_BERT = "ModernBERT-base"
_HOLES = "generate --input holes.jsonl --backbone {bert}"
_FILE = "revise mine.py --tests test_mine.py --backbone {bert} --causal-lm none"
_TEST = "env.train=1 env.validation=1 env.test={n}"
# The test tasks include some that the tiny models were trained on, which doesn't matter to a timing.
_FROZEN = "quickstart backbone.model={tiny}/backbone finetune=null evaluation.overlap=keep"
_TRAIN = f"train {_FROZEN} env.train={{n}} env.validation={{n}} env.test={{n}} warm_start.search_tasks={{n}}"
_TRAIN += " warm_start.steps={n} grpo.steps={tenth} --out out"
_FINETUNE = "train-backbone quickstart finetune.steps={n} env.train={n}0 --out out"
_PROBE = "probe ancestry --backbone {tiny}/backbone --env generated --targets {n} --out out"
_COMPARED = "backbones=[{tiny}/backbone] policies=[{tiny}] 'envs=[{{name: generated, train: 1, validation: 1}}]'"
_COMPARE = f"compare comparison.yaml {_COMPARED} envs.0.test={{n}} --out out"
_SEEDS = f"{_COMPARED} envs.0.test=100 seeds={{seeds}}"
ROWS = {
    "generate": Row("command", _BERT, 8, "holes", f"{_HOLES} length=8 steps=4", holes),
    "denoise": Row("Python", _BERT, 8, "holes", "{bert}", holes, DENOISE),
    "generate-scorer": Row(
        "command", f"{_BERT}, SmolLM2-135M", 1, "holes", f"{_HOLES} --policy {{scorer}} --any-length", holes
    ),
    "generate-writer": Row("command", "tiny", 200, "tasks", "generate --input prompts.jsonl --policy {tiny}", prompts),
    "revise-file": Row("command", _BERT, 2, "functions", _FILE, source_file),
    "revise": Row("Python", _BERT, 2, "drafts", "{bert}", drafts, REVISE),
    "score": Row("command", "none", 200, "samples", f"score samples.jsonl --env generated {_TEST}", samples),
    "check": Row("command", "none", 100, "tasks", f"check {_FROZEN} {_TEST} --all"),
    "train": Row("command", "tiny", 10, "tasks a split, with steps in proportion", _TRAIN),
    "train-backbone": Row("command", "tiny", 10, "steps, with tasks in proportion", _FINETUNE),
    "measure": Row("command", "tiny", 50, "tasks", f"measure {_FROZEN} {_TEST} measures.rows={{n}}"),
    "probe": Row("command", "tiny", 20, "targets", _PROBE),
    "compare": Row("command", "tiny", 150, "tasks", _COMPARE, comparison),
    "compare-samples": Row("Python", "tiny", 1, "samples of 100 tasks", _SEEDS, comparison, COMPARE),
    "report": Row("command", "none", 300, "tasks", "report run", saved_run),
    "trl": Row("TRL", f"{_BERT}, DistilGPT2", 1, "steps", "out {bert} {gpt2} {n}"),
    "lm-eval-generate": Row("lm-eval", _BERT, 8, "prompts", "pretrained={bert},length=8,steps=4", generation),
    "lm-eval-choices": Row("lm-eval", _BERT, 2, "questions", "pretrained={bert}", multiple_choice),
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)} (default: all)")
    parser.add_argument("--clock", choices=["wall", "cpu"], default="wall", help="cpu is steadier on a busy machine")
    parser.add_argument("--human-eval", type=Path, help="a checkout of openai/human-eval, the peer of `score`")
    parser.add_argument("--tiny", type=Path, help="a folder that keeps the tiny models for the next call")


def run(options: Namespace) -> None:
    if unknown := [name for name in options.rows if name not in ROWS]:
        raise InputError(f"There is no row {unknown[0]}. The rows are {', '.join(ROWS)}.")
    rows = {name: ROWS[name] for name in options.rows or ROWS}
    if options.human_eval and "score" in rows:
        peer = shlex.join([str(ROOT / "scripts"), str(options.human_eval.resolve())])
        rows["human-eval"] = rows["score"]._replace(interface="Python", arguments=peer, script=HUMAN_EVAL)
    with TemporaryDirectory() as scratch:
        tiny = (options.tiny or Path(scratch, "tiny")).resolve()
        if any("{tiny}" in row.arguments for row in rows.values()) and not (tiny / "results.json").exists():
            python(["-m", "anchordlm", "train", *TINY.split(), "--out", str(tiny)], Path(scratch))
        header = ["Feature", "Through", "Models", "Input: small, large", "Seconds", "Ratio; without imports", "MiB"]
        header += ["Backbone", "Other models", "Imports", "The rest"]
        print_table(header, (table_row(name, row, tiny, options.clock) for name, row in rows.items()))


def table_row(name: str, row: Row, tiny: Path, clock: str) -> list[str]:
    small, large = jobs = [time_job(row, size, tiny, clock) for size in (row.small, 10 * row.small)]
    work = [job["total"] - job["imports"] for job in jobs]
    parts = [large.get(part, 0) for part in ("backbone", "models", "imports")]
    return [
        *(f"`{name}`", row.interface, row.models, f"{row.small:,} and {10 * row.small:,} {row.unit}"),
        f"{small['total']:.1f}, {large['total']:.1f}",
        f"{large['total'] / small['total']:.1f}; {work[1] / work[0]:.1f}",
        f"{small['mebibytes']:.0f}, {large['mebibytes']:.0f}",
        *(f"{seconds / large['total']:.0%}" for seconds in (*parts, large["total"] - sum(parts))),
    ]


def prepare(row: Row, size: int, tiny: Path, folder: Path) -> list[str]:
    """Write a job's files, and return the arguments of its `python`."""
    (folder / "script.py").write_text(row.script)
    if row.inputs:
        row.inputs(folder, size)
    values = {"n": size, "tenth": size // 10, "seeds": list(range(size)), "tiny": tiny, **MODELS}
    return [*shlex.split(PROGRAMS[row.interface]), *(word.format(**values) for word in shlex.split(row.arguments))]


def time_job(row: Row, size: int, tiny: Path, clock: str) -> dict[str, float]:
    """Return a job's `total` seconds, with all that timed.py writes."""
    with TemporaryDirectory() as scratch:
        folder, times = Path(scratch), Path(scratch, "times.json")
        arguments = [str(Path(__file__).with_name("timed.py")), str(times), clock, *prepare(row, size, tiny, folder)]
        total = seconds_of(partial(python, arguments, folder), _children_seconds if clock == "cpu" else perf_counter)
        return {"imports": 0, "total": total} | json.loads(times.read_text())


def python(arguments: Sequence[str], folder: Path) -> None:
    environment = os.environ | {"HF_DATASETS_CACHE": str(folder / "cache")}  # no job finds another's rows there
    command = [sys.executable, "-P", *arguments]
    job = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if job.returncode:
        sys.exit(f"{shlex.join(arguments)} failed:\n{job.stdout[-1000:]}{job.stderr[-2000:]}")


def _children_seconds() -> float:
    usage = getrusage(RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
