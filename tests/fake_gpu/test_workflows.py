"""Every trainer, kind of policy and command that loads weights, on one fake GPU and on two."""

import json
import os
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from anchordlm import Hole, denoise, load_backbone, load_policy, load_results
from anchordlm.backbones import gemma
from anchordlm.backbones.spec import describe
from anchordlm.cli import app

CONFORMANCE = Path(__file__).parents[1] / "conformance"
LLADA = str(CONFORMANCE / "llada")
STEPS = {"steps": 2, "batch_size": 4, "save_every": 2}
GRPO = STEPS | {"group_size": 2, "validate_every": 2, "beta": 0.1}
KINDS = ("writer", "guesser", "scorer", "composer", "reviser")
LAYOUTS = pytest.mark.parametrize(("gpus", "processes"), [(1, 1), (2, 2)])
PLUGINS = """
import torch
from anchordlm import Anchor, Candidate, ChoicePolicy, Hole, Splits, Task

def holes():
    made = [Task(str(n), f"{n}", hole=Hole(f"# {n}\\ny = ", "", (3, 5)), reference="a + b") for n in range(8)]
    return Splits(made[:4], made[4:6], made[6:])

def letters(task, anchors, text):
    return len(set(text)) / 10 + len(anchors)

class Table(ChoicePolicy):
    def new_network(self):
        return torch.nn.ParameterDict({"logits": torch.zeros(2)})

    def choices(self, backbone, prompt):
        return [Candidate([Anchor(text, 0)]) for text in "ab"], self.network["logits"]
"""
ROWS = {
    "text": lambda n: {
        "prompt": f"Say {n}.",
        "reference": "```python\nn = x + 1\n```",
        "constraints": ["use phrase n", "use phrase x"],
    },
    "math": lambda n: {"prompt": f"Q{n}?", "reference": "3+4=7\n#### 7", "answer": 7},
    "repair": lambda n: {
        "prompt": f"Task {n}.",
        "draft": f"def f(x):\n    return {n} + 1\n",
        "examples": [f"assert f(0) < {n + 1}"],
        "tests": [f"assert f(0) == {n}"],
    },
}


def env(name):
    return {"name": name, "data": f"{name}.jsonl"}


@pytest.fixture
def recipes(tmp_path, model_folder, gemma_folder):
    """Write the recipes and their tasks to the folder that the processes work in."""
    (tmp_path / "mine.py").write_text(PLUGINS)
    for name, row in ROWS.items():
        splits = ["train"] * 4 + ["validation"] * 2 + ["test"] * 2
        rows = (row(number) | {"split": split} for number, split in enumerate(splits))
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    llama, bert, size = model_folder("llama"), model_folder("modernbert"), {"layers": 1, "width": 32, "heads": 2}
    base = {"env": env("text"), "backbone": {"model": LLADA}, "decoding": {"length": 24, "steps": 3}}
    graded = base | {"rewards": ["mine.py:letters"]}
    steered = graded | {"grpo": GRPO, "evaluation": {"arms": ["policy"]}}
    written = steered | {"warm_start": STEPS | {"search_tasks": 2, "search_spans": 2}}
    holes, anchored = {"env": {"name": "mine.py:holes"}}, {"objective": "anchored", "predict_weights": True}
    recipes = {
        "writer": written
        | {
            "backbone": {"model": "scratch", "size": size},
            "finetune": STEPS | {"optimizer": "muon"},
            "policy": {"kind": "writer", "model": "scratch", "size": size, "max_tokens": 2},
            "evaluation": {"fixed_candidates": 2},
        },
        "guesser": written | holes | {"policy": {"kind": "guesser", "model": llama, "guesses": 2, "lora": {"rank": 2}}},
        "scorer": steered | holes | {"policy": {"kind": "scorer", "model": llama, "guesses": 2}, "cache": "cache"},
        "composer": steered | {"policy": {"kind": "composer"}, "evaluation": {"arms": ["untrained", "policy"]}},
        "reviser": steered
        | {"env": env("repair"), "backbone": {"model": bert}, "policy": {"kind": "reviser", "model": llama}},
        "own_policy": steered | {"policy": {"kind": "mine.py:Table"}},
        "alongside": steered
        | {
            "env": env("math"),
            "policy": {"kind": "scorer"},
            "finetune": STEPS,
            "alongside": {"rounds": 2, "steps": 1, "tasks": 2},
        },
        "finetune": base
        | {
            "finetune": STEPS
            | anchored
            | {"denoiser_layers": 1, "lora": {"rank": 2}, "activation_checkpointing": True},
            "measures": {"draws": 2},
        },
        "reinforce": graded | {"reinforce": STEPS | {"group_size": 2, "anchors": "oracle", "precision": "float16"}},
        "acot": {
            "env": env("math"),
            "decoding": {"length": 4},
            "backbone": {"model": llama},
            "acot": STEPS | {"methods": ["acot"]},
        },
        "gemma": steered | {"backbone": {"model": str(gemma_folder)}, "finetune": STEPS, "policy": {"kind": "scorer"}},
        "experts": base | {"backbone": {"model": str(CONFORMANCE / "llada_moe")}, "finetune": STEPS},
        "comparison": {
            "envs": [env("text")],
            "rewards": ["mine.py:letters"],
            "backbones": [{"model": "writer/backbone"}, {"model": llama, "engine": "transformers"}],
            "policies": [{"folder": "writer"}],
            "arms": ["none", "policy", "best_of_n", "policy_alone"],
            "decoding": {"length": 12, "steps": 2, "temperature": 1.0},
            "probes": {"tasks": 1, "spans": 1, "positions": 2},
        },
    }
    for name, recipe in recipes.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps(recipe))


@contextmanager
def running_on(*gpus):
    """Check that the language models in the block run on these GPUs, or by default on this process's own."""
    used = set()

    def record(module, _):
        # A backward pass may run a layer again, where the fake device doesn't see it.
        if type(module).__name__.endswith("Attention") and torch._C._current_graph_task_id() == -1:
            used.update(str(weight.device) for weight in module.parameters())

    with torch.nn.modules.module.register_module_forward_pre_hook(record):
        yield
    assert used == {f"cuda:{gpu}" for gpu in gpus or [os.environ.get("LOCAL_RANK", 0)]}, used


def command(*words, gpus=(), statuses=(0,)):
    with running_on(*gpus):
        result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code in statuses, result.output
    return result.stdout


def train_policies():
    for name in (*KINDS, "own_policy", "alongside", "gemma"):
        command("train", f"{name}.yaml", "--out", name)
    for name in ("writer", "scorer"):  # each trainer of a policy goes on from its checkpoint
        command("train", f"{name}.yaml", "grpo.steps=4", "--out", name)
    command("compare", "comparison.yaml", "--out", "comparison")


def train_backbones():
    for name in ("finetune", "reinforce", "acot", "experts"):
        command("train-backbone", f"{name}.yaml", "--out", name)
    command("train-backbone", "reinforce.yaml", "reinforce.steps=4", "--out", "reinforce")


def last_steps(jsonl, run):
    return {line["stage"]: line["step"] for line in jsonl(run / "metrics.jsonl")}


@LAYOUTS
def test_every_policy_is_trained_evaluated_and_compared(on_fake_gpus, recipes, tmp_path, jsonl, gpus, processes):
    on_fake_gpus(train_policies, gpus=gpus, processes=processes)
    assert last_steps(jsonl, tmp_path / "writer") == {"finetune": 2, "warm_start": 2, "grpo": 4}
    for name in KINDS:
        assert last_steps(jsonl, tmp_path / name)["grpo"] >= 2
        assert load_results(tmp_path / name).processes == processes
        load_policy(tmp_path / name, "cpu")


@LAYOUTS
def test_every_trainer_of_a_backbone_runs(on_fake_gpus, recipes, tmp_path, jsonl, gpus, processes):
    on_fake_gpus(train_backbones, gpus=gpus, processes=processes)
    for name, steps in {"finetune": 2, "reinforce": 4, "acot": 2, "experts": 2}.items():
        (metrics,) = (tmp_path / name).rglob("metrics.jsonl")
        assert jsonl(metrics)[-1]["step"] == steps


def use_policies():
    for name in KINDS:
        command("train", f"{name}.yaml", "evaluation.arms=[policy]", "--out", name)
    for name in ("writer", "guesser", "scorer"):
        assert CliRunner().invoke(app, ["export", name, "--out", f"{name}_hub"], catch_exceptions=False).exit_code == 0
        prompt = "Say 1." if name == "writer" else "y = <hole>"
        assert command("generate", prompt, "--policy", f"{name}_hub")
        with running_on(1):
            policy = load_policy(name, "cuda:1")
            backbone = load_backbone(policy.backbone, "cuda:1")
            prompts = [prompt if name == "writer" else Hole("y = ", "", 4)]
            assert len(denoise(backbone, prompts, policy.decoding, policy.propose(backbone, prompts))) == 1
    assert len(command("generate", "--input", "prompts.jsonl", "--policy", "composer").splitlines()) == 2
    Path("calc.py").write_text("def f(x):\n    return 1 + 1\n")
    Path("test_calc.py").write_text("from calc import f\ndef test_f(): assert f(0) == 1\n")
    command("revise", "calc.py", "--tests", "test_calc.py", "--policy", "reviser", "--tries", 1, statuses=(0, 1))
    for name in ("writer", "scorer", "composer", "reviser"):
        command("pilot", f"{name}.yaml", "--out", f"{name}_pilot")


def test_the_commands_that_take_a_policy_run(on_fake_gpus, recipes, tmp_path):
    (tmp_path / "prompts.jsonl").write_text("\n".join(json.dumps(ROWS["text"](number)) for number in range(2)))
    on_fake_gpus(use_policies, gpus=2)


def use_backbones(judge, bert):
    assert "Fake GPU" in command("verify", bert, "length=8", "steps=2", statuses=(0, 1))
    assert "perplexity" in command("measure", "finetune.yaml", "finetune=null")
    Path("text.txt").write_text("".join(f"line {number} of the text, which goes on\n\n" for number in range(900)))
    changes = ["finetune.data.train=text.txt", "finetune.steps=2", "finetune.batch_size=4", "backbone.size.width=16"]
    changes += [
        "decoding.length=6",
        "decoding.steps=2",
        f"measures={{judge: '{judge}', texts: 2, rows: 2, mauve: false}}",
    ]
    assert "generative" in command("train-backbone", "adlm_cpu", "device=cuda", *changes, "--out", "text").lower()
    tasks = ["--env", "generated", "test=3", "train=1", "--targets", 2]
    assert "outermost" in command("probe", "ancestry", "--backbone", bert, *tasks, "--out", "probe")


def test_the_commands_that_take_a_backbone_run(on_fake_gpus, recipes, model_folder):
    on_fake_gpus(use_backbones, model_folder("gpt2"), model_folder("bert"), gpus=2)


def ask_the_harness(run):
    from lm_eval.api.instance import Instance

    from anchordlm.harness.model import HarnessModel

    requests = {"generate_until": ("a", {}), "loglikelihood": ("a", " b"), "loglikelihood_rolling": ("a b",)}
    with running_on(1):
        model = HarnessModel(pretrained=LLADA, device="cuda:1", length=8, steps=2)
        for kind, arguments in requests.items():
            assert len(getattr(model, kind)([Instance(kind, {}, arguments, 0)])) == 1
    with running_on(1):
        model = HarnessModel(policy=run, device="cuda:1")
        assert len(model.generate_until([Instance("generate_until", {}, ("a", {}), 0)])) == 1


def test_the_lm_eval_model_runs_on_the_gpu_that_it_is_given(on_fake_gpus, finished_run):
    pytest.importorskip("lm_eval")
    on_fake_gpus(ask_the_harness, finished_run, gpus=2)


def train_spread(folder, change):
    """Each card has room for a little less than the whole model, whatever its dtype."""
    spread = gemma.spread
    size = gemma.DiffusionGemmaForBlockDiffusion(describe(folder).config).num_parameters() - 1
    gemma.spread = lambda config, itemsize, room: spread(config, itemsize, dict.fromkeys(room, itemsize * size))
    command("train", "gemma.yaml", change, "--out", "spread", gpus=(0, 1))


@pytest.mark.parametrize("change", ["finetune.optimizer=muon", "finetune.lora={rank: 2}"])
def test_a_backbone_that_is_spread_over_two_gpus_trains(on_fake_gpus, recipes, gemma_folder, tmp_path, jsonl, change):
    on_fake_gpus(train_spread, gemma_folder, change, gpus=2)
    assert last_steps(jsonl, tmp_path / "spread")["grpo"] == 2
