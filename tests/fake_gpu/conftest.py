import json
from pathlib import Path

import pytest
import torch
from transformers import DiffusionGemmaForBlockDiffusion

from anchordlm.backbones import scratch
from anchordlm.backbones.gemma import new_config
from anchordlm.backbones.settings import Size


@pytest.fixture
def on_fake_gpus(python, tmp_path):
    """on_fake_gpus(function, *arguments, gpus=2, processes=2) calls a test file's function in processes of their own.

    They work in `tmp_path`, and the function's failure is the test's. The arguments travel as JSON.
    """
    if torch.cuda.is_available():
        pytest.skip("libraries would reach the real GPU past the fake one")

    def run(function, *arguments, gpus=1, processes=1):
        call = function.__code__.co_filename, function.__name__, json.dumps(arguments, default=str)
        job = python(Path(__file__).with_name("start.py"), gpus, *call, processes=processes, cwd=tmp_path).wait()
        if job.returncode:
            pytest.fail(job.stderr, pytrace=False)
        return job

    return run


@pytest.fixture(scope="session")
def gemma_folder(tmp_path_factory):
    folder, size = tmp_path_factory.mktemp("gemma"), Size(layers=2, width=32, heads=2)
    tokenizer = scratch.train_tokenizer(["def add(a, b):\n    return a + b"], size)
    torch.manual_seed(0)
    DiffusionGemmaForBlockDiffusion(new_config(size, tokenizer, 8)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
