"""Two processes share a job. When one fails the other never hangs, and the result is untouched."""

import json
import os
import shutil
import signal
import subprocess

import torch
import yaml
from safetensors.torch import load_file

from anchordlm import compare, load_recipe, train
from anchordlm.evaluation.results import load_results

# A reward, in a file that also makes the second process fail in the way that $FAULT names.
FAULTS = """
import os, pathlib, signal
from anchordlm.training.loop import _Recorder
import transformers

last_step = None

def is_due(fault):
    return os.environ["RANK"] == "1" and os.environ["FAULT"] == fault

def before(owner, name, action):
    real = getattr(owner, name)
    setattr(owner, name, lambda *given, **more: action(*given) or real(*given, **more))

def kill(fault):
    if is_due(fault):
        os.kill(os.getpid(), signal.SIGKILL)

def refuse(fault):
    if is_due(fault):
        raise OSError(f"the {fault} can't be read")

def on_step_end(self, args, state, control):
    global last_step
    kill(last_step := f"{self.stage.name} {state.global_step}")

refuse("reward")
before(_Recorder, "on_step_end", on_step_end)
before(transformers.AutoModelForMaskedLM, "from_pretrained", lambda *_: refuse("model"))

def letters(task, anchors, text):
    if last_step == "grpo 1":
        pathlib.Path(f"graded by {os.environ['RANK']}").touch()
        refuse("grade")
    if (pathlib.Path(os.environ["OUT"]) / "policy").exists():
        kill("evaluation")
    return len(set(text)) / 10 + len(anchors)
"""
# A comparison in which the second process can't read the backbone b.
BUSY_HUB = """
import os, anchordlm
from anchordlm.plan import comparison

def describe(name, *rest, real=comparison.describe):
    if os.environ["RANK"] == "1" and name.endswith("/b"):
        raise OSError("429 Too Many Requests")
    return real(name, *rest)

comparison.describe = describe
anchordlm.compare("recipe.yaml", "out")
"""
SHORT = ["warm_start.steps=24", "warm_start.search_tasks=1", "grpo.steps=4"]


def columns(lines, *keys):
    return [[line[key] for key in keys] for line in lines]


def test_a_run_with_a_fault_in_every_stage_ends_as_an_unbroken_one(python, launcher, debug_recipe, tmp_path, jsonl):
    """Only the unbroken run goes through torchrun. Its processes each have their own hash seed, unlike forked ones."""
    (tmp_path / "mine.py").write_text(FAULTS)
    command = ["-m", "anchordlm", "train", str(debug_recipe), *SHORT, "rewards.1.name=mine.py:letters", "--out"]
    broken, unbroken, alone = (tmp_path / name for name in ("broken", "unbroken", "alone"))

    def run_with(fault):
        return python(*command, broken, processes=2, cwd=tmp_path, env={"FAULT": fault, "OUT": broken}).wait()

    for fault in ("reward", "finetune 3", "model", "warm_start 22", "grade", "grpo 3", "evaluation"):
        stopped = run_with(fault)
        if fault in ("reward", "model", "grade"):
            assert stopped.returncode and f"the {fault} can't be read" in stopped.stderr, (fault, stopped.stderr)
        else:
            assert stopped.returncode == -signal.SIGKILL, (fault, stopped.stderr)
        if fault == "grade":
            assert (broken / "checkpoints/grpo/checkpoint-1/complete").exists()
        assert not (broken / "results.json").exists()
    assert stopped.stderr.count("Resuming grpo from step 2") == 1
    assert {path.name for path in tmp_path.glob("graded by *")} == {"graded by 0", "graded by 1"}
    assert (resumed := run_with("")).returncode == 0, resumed.stderr

    variables = os.environ | {"FAULT": "", "OUT": str(unbroken), "OMP_NUM_THREADS": "1"}
    launched = subprocess.run(
        [*launcher, *command, unbroken], cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=300
    )
    assert launched.returncode == 0 and launched.stdout.count("held-out") == 1, launched.stderr
    assert load_results(unbroken).processes == 2
    for name in ("backbone", "policy", "checkpoints/grpo/checkpoint-4"):
        both = (load_file(run / name / "model.safetensors") for run in (broken, unbroken))
        torch.testing.assert_close(*both, atol=0, rtol=0)
    ours, theirs = (jsonl(run / "rollouts.jsonl") for run in (broken, unbroken))
    fields = ("arm", "task_id", "anchors", "text", "reward")
    assert columns(ours, *fields) == columns(theirs, *fields)

    train(load_recipe(debug_recipe, SHORT), alone)
    for name, keys in [("rollouts.jsonl", ("arm", "task_id")), ("metrics.jsonl", ("stage", "step"))]:
        assert columns(jsonl(unbroken / name), *keys) == columns(jsonl(alone / name), *keys)
    # The same examples make a batch, so the backbone is the one that a single process trains.
    both = (load_file(run / "backbone/model.safetensors") for run in (unbroken, alone))
    torch.testing.assert_close(*both, atol=2e-3, rtol=0)


def test_processes_agree_to_skip_a_backbone_that_one_cannot_read(python, model_folder, tmp_path, jsonl):
    for name, kind in zip("abc", ("bert", "roberta", "modernbert"), strict=True):
        shutil.copytree(model_folder(kind), tmp_path / name)
    recipe = {
        "device": "cpu",
        "envs": [{"name": "generated", "train": 3, "validation": 4, "test": 6}],
        "backbones": [str(tmp_path / name) for name in "abc"],
        "arms": ["none"],
        "decoding": {"length": 4, "steps": 2},
        "probes": None,
    }
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    (tmp_path / "job.py").write_text(BUSY_HUB)
    assert (job := python("job.py", processes=2, cwd=tmp_path).wait()).returncode == 0, job.stderr
    results = json.loads((tmp_path / "out/results.json").read_text())
    assert [row["backbone"] for row in results["rows"]] == ["a", "c"] and "429" in results["failures"][0]["error"]
    for folder in ("out", "alone"):
        compare(recipe, tmp_path / folder)
    texts = [[each["text"] for each in jsonl(tmp_path / folder / "rollouts.jsonl")] for folder in ("out", "alone")]
    assert texts[0] == texts[1] and len(texts[0]) == 18
