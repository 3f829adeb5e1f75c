"""One of two processes fails at each stage of one run, in turn. The other never hangs, and the result is untouched."""

import signal

import torch
from safetensors.torch import load_file

FAULTS = """
import os, pathlib, signal
from anchordlm.training.stages import _Recorder
import transformers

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

refuse("reward")
before(_Recorder, "on_step_end", lambda self, args, state, control: kill(f"{self.stage.name} {state.global_step}"))
before(transformers.AutoModelForMaskedLM, "from_pretrained", lambda *_: refuse("model"))

def letters(task, anchors, text):
    if (pathlib.Path(os.environ["OUT"]) / "policy").exists():
        kill("evaluation")
    return len(set(text)) / 10 + len(anchors)
"""


def test_the_rerun_equals_an_unbroken_run(python, debug_recipe, tmp_path, jsonl):
    (tmp_path / "mine.py").write_text(FAULTS)
    changes = ["warm_start.steps=24", "warm_start.search_tasks=0", "grpo.steps=4", "evaluation.arms=[policy]"]

    def run(out, fault=""):
        command = ["-m", "anchordlm", "train", debug_recipe, *changes, "rewards.1.name=mine.py:letters", "--out", out]
        return python(*command, processes=2, cwd=tmp_path, env={"FAULT": fault, "OUT": out}).wait()

    for fault in ("reward", "finetune 3", "model", "warm_start 22", "grpo 3", "evaluation"):
        stopped = run("broken", fault)
        if fault in ("reward", "model"):
            assert stopped.returncode and f"the {fault} can't be read" in stopped.stderr, (fault, stopped.stderr)
        else:
            assert stopped.returncode == -signal.SIGKILL, (fault, stopped.stderr)
        assert not (tmp_path / "broken/results.json").exists()
    for out in ("broken", "unbroken"):
        finished = run(out)
        assert finished.returncode == 0, finished.stderr
    runs = (tmp_path / "broken", tmp_path / "unbroken")
    for name in ("backbone", "policy", "checkpoints/grpo/checkpoint-4"):
        torch.testing.assert_close(*(load_file(run / name / "model.safetensors") for run in runs), atol=0, rtol=0)
    fields = ("arm", "task_id", "anchors", "text", "reward")
    ours, theirs = ([[line[key] for key in fields] for line in jsonl(run / "rollouts.jsonl")] for run in runs)
    assert ours == theirs
