"""Tiny models with random weights, saved as the hub's are, and a recipe that runs the real path in seconds."""

import functools
import gc
import json
import multiprocessing
import os
import runpy
import shutil
import socket
import subprocess
import sys
import time
from multiprocessing import connection, forkserver
from pathlib import Path

import anchordlm  # isort: skip  (it turns telemetry off, so it comes before any Hugging Face import)

import datasets
import huggingface_hub
import pytest
import torch
import yaml
from matplotlib.figure import Figure
from tokenizers import processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM

from anchordlm.backbones import scratch
from anchordlm.backbones.settings import Size
from anchordlm.report import drawing

CONFORMANCE = Path(__file__).parent / "conformance"
TEXTS = ["def add(a, b):\n    return a + b", "for x in xs: while n > 0", 'Anchors:\n@1 "x" no anchor'] * 2


gc.set_threshold(20_000)


def pytest_collection_modifyitems(items):
    """Run the tests that start processes first. They are the longest, and one worker's fork server then serves all."""
    items.sort(key=lambda item: "fork_server" not in item.fixturenames)


def pytest_collection_finish():
    """The collector need not walk the imported libraries again."""
    gc.freeze()


SAVE_FIGURE, RENDER_PANEL = Figure.savefig, drawing._render


def save_blank_figure(_, *args, **options):
    SAVE_FIGURE(Figure(), *args, **options)


def render_no_panel(*_):
    return "", "<svg></svg>"


@pytest.fixture
def real_plots():
    """Have this test's reports draw their plots, as those of tests/report do."""


def pytest_runtest_setup(item):
    # Plots take most of the time of a tiny run. Those of stored runs are drawn but not laid out, and others are empty.
    folder = item.path.parent.name
    has_real_plots = folder == "report" or "real_plots" in item.fixturenames
    Figure.savefig = SAVE_FIGURE if has_real_plots else save_blank_figure
    drawing._render = RENDER_PANEL if has_real_plots or folder == "stored" else render_no_panel
    if item.get_closest_marker("hub") and not os.environ.get("ANCHORDLM_TEST_HUB"):
        pytest.skip("downloads a model; set ANCHORDLM_TEST_HUB=1")
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Labelled rows stay out of the user's cache."""
    os.environ["HF_DATASETS_CACHE"] = datasets.config.HF_DATASETS_CACHE = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def public_data():
    if not os.environ.get("ANCHORDLM_TEST_DATA"):
        pytest.skip("set ANCHORDLM_TEST_DATA to a folder of the public sets; see docs/architecture.md")
    return Path(os.environ["ANCHORDLM_TEST_DATA"])


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """model_folder("bert") is a masked LM that frames its text in special tokens; "llama" and "gpt2" are causal."""
    root = tmp_path_factory.mktemp("models")
    # Taken now, since the first test to ask for a model may have `no_weights`, which replaces these.
    causal_lm, masked_lm = AutoModelForCausalLM.from_config, AutoModelForMaskedLM.from_config

    def make(kind):
        if not (root / kind).exists():
            tokenizer = scratch.train_tokenizer(TEXTS, Size())
            tokenizer.chat_template, tokenizer.model_max_length = None, 400
            causal = kind in ("llama", "gpt2")
            if not causal:
                tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
                    single="<answer> $A <end>", special_tokens=[("<answer>", 3), ("<end>", 1)]
                )
            shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
            tokens = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 3, "cls_token_id": 3, "sep_token_id": 1}
            spread = 0.02 if causal else 0.4  # wide weights make a masked LM's predictions depend on the context
            config = AutoConfig.for_model(
                kind,
                vocab_size=len(tokenizer),
                max_position_embeddings=512,
                initializer_range=spread,
                **shape,
                **tokens,
            )
            torch.manual_seed(0)
            (causal_lm if causal else masked_lm)(config).save_pretrained(root / kind)
            tokenizer.save_pretrained(root / kind)
        return str(root / kind)

    return make


@pytest.fixture(scope="session")
def conformance():
    """conformance("llada") is that family's tiny checkpoint, loaded."""
    return functools.cache(
        lambda name, device="cpu": anchordlm.load_backbone(CONFORMANCE / name, device, "float32", cuda_graphs=False)
    )


@pytest.fixture(scope="session")
def backbone(model_folder):
    return anchordlm.load_backbone(model_folder("modernbert"), device="cpu")


@pytest.fixture(scope="session")
def debug_recipe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipe")
    (folder / "mine.py").write_text(
        "def letters(task, anchors, text):\n    return len(set(text)) / 10 + len(anchors)\n"
    )
    recipe = {
        "device": "cpu",
        "env": {"name": "generated", "train": 3, "validation": 4, "test": 6},
        "backbone": {"model": "scratch", "size": {"layers": 1, "width": 32, "heads": 2}},
        "finetune": {"steps": 6, "batch_size": 4, "save_every": 2, "optimizer": "muon", "learning_rate": 0.01},
        "decoding": {"length": 44, "steps": 2, "temperature": 1.0, "snap": 1},
        "policy": {"model": "scratch", "size": {"layers": 1, "width": 32, "heads": 2}, "max_tokens": 2},
        "warm_start": {"steps": 120, "optimizer": "muon", "learning_rate": 0.03, "save_every": 20},
        "grpo": {"steps": 12, "batch_size": 8, "group_size": 4, "learning_rate": 0.001, "save_every": 2},
        "rewards": [{"name": "success"}, {"name": "mine.py:letters", "weight": 0.5}],
        "evaluation": {"fixed_candidates": 3},
        "logging": {"every": 2},
    }
    (folder / "debug.yaml").write_text(yaml.safe_dump(recipe))
    return folder / "debug.yaml"


@pytest.fixture(scope="session")
def finished_run(debug_recipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished") / "run"
    anchordlm.train(anchordlm.load_recipe(debug_recipe), folder)
    return folder


class Job:
    """Processes that run `python ARGUMENTS`. They are forked with torch imported, which saves each some ten seconds.

    Several get the variables that torchrun sets, on loopback. As under torchrun, one's failure ends the others.
    """

    def __init__(self, folder, arguments, processes=1, cwd=".", env=None):
        self.arguments, self.outputs = list(map(str, arguments)), (folder / "stdout", folder / "stderr")
        for path in self.outputs:
            path.touch()
        with socket.create_server(("127.0.0.1", 0)) as server:
            meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": server.getsockname()[1]}
        meeting |= {"WORLD_SIZE": processes, "LOCAL_WORLD_SIZE": processes}
        self.processes = []
        for rank in range(processes):
            variables = (env or {}) | (meeting | {"RANK": rank, "LOCAL_RANK": rank} if processes > 1 else {})
            environment = os.environ | {name: str(value) for name, value in variables.items()}
            job = {"job": (self.arguments, Path(cwd).resolve(), environment, *self.outputs)}
            start = (str(Path(__file__).with_name("forked.py")), job, "__forked__")
            self.processes.append(multiprocessing.get_context("forkserver").Process(target=runpy.run_path, args=start))
            self.processes[-1].start()

    def wait_for(self, text, timeout=120):
        """Return once the text is on standard error."""
        deadline = time.monotonic() + timeout
        while text not in (stderr := self.outputs[1].read_text(errors="replace")):
            assert self.processes[0].is_alive() and time.monotonic() < deadline, stderr
            time.sleep(0.01)

    def send_signal(self, number):
        for process in self.processes:
            os.kill(process.pid, number)

    def wait(self, timeout=300):
        """Return a CompletedProcess, with the status of the first process that failed."""
        status = 0
        while running := [process.sentinel for process in self.processes if process.exitcode is None]:
            assert connection.wait(running, timeout), f"The job hangs.\n{self.outputs[1].read_text()}"
            if not status and (failed := [process.exitcode for process in self.processes if process.exitcode]):
                status = failed[0]
                for process in self.processes:
                    process.join(2)  # it may be about to say what went wrong
                self.kill()
        status = status or next((process.exitcode for process in self.processes if process.exitcode), 0)
        return subprocess.CompletedProcess(self.arguments, status, *(path.read_text() for path in self.outputs))

    def kill(self):
        for process in self.processes:
            process.kill()


@pytest.fixture(scope="session")
def fork_server(own_cache):
    models = [f"transformers.models.{name}.modeling_{name}" for name in ("llama", "modernbert")]
    ours = ["anchordlm.workflows.train", "anchordlm.training.trl_grpo", "anchordlm.cli"]
    multiprocessing.set_forkserver_preload([*ours, *models])
    forkserver.ensure_running()


@pytest.fixture
def python(fork_server, tmp_path_factory):
    """python("-m", "anchordlm", ..., processes=2, cwd=..., env={...}) starts a Job, and so does python("script.py")."""
    jobs = []

    def start(*arguments, **options):
        jobs.append(Job(tmp_path_factory.mktemp("job"), arguments, **options))
        return jobs[-1]

    yield start
    for job in jobs:
        job.kill()


@pytest.fixture(scope="session")
def launcher():
    """torchrun itself, with two processes on loopback."""
    return [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]


@pytest.fixture(scope="session")
def jsonl():
    return lambda path: [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.fixture
def no_weights(monkeypatch):
    """Fails the test if any model's weights are loaded or made. A model on the meta device has none."""

    def refuse(make, *args, **kwargs):
        return make(*args, **kwargs) if torch.empty(0).is_meta else pytest.fail("weights were loaded")

    for auto in (AutoModelForMaskedLM, AutoModelForCausalLM):
        for method in ("from_pretrained", "from_config"):
            monkeypatch.setattr(auto, method, functools.partial(refuse, getattr(auto, method)))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """hub("org/name", folder) puts a model in a cache of its own, with the hub offline, and returns its place there."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def publish(name, folder, revision="c" * 40):
        repository = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        (repository / "refs").mkdir(parents=True, exist_ok=True)
        (repository / "refs/main").write_text(revision)
        return shutil.copytree(folder, repository / "snapshots" / revision)

    return publish
