import json
import math
import random

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from anchordlm.cli import app
from anchordlm.denoising.masked import MaskedDiffusion, loss_terms
from anchordlm.evaluation.measures import Judge, estimate_nats, mauve, mean_entropy
from anchordlm.utils.digests import derive_seed


def run(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout


def test_entropy_by_hand():
    assert mean_entropy([[1, 1, 1, 1], [1, 1, 2, 3]]) == pytest.approx(1.5 * math.log(2) / 2)


@pytest.mark.parametrize("family", ["llada", "dream"])
def test_draws_with_the_same_input_share_a_pass_and_keep_their_own_losses(conformance, family):
    backbone, answers, passes = conformance(family), [[20], [21], [20, 22], [23, 24]], []
    rows = [{"ids": [10, 11, *ids], "start": 2, "tokens": len(ids), "weights": [0.0] * len(ids)} for ids in answers]
    with backbone.model.get_input_embeddings().register_forward_hook(lambda *call: passes.extend(call[2])):
        found = estimate_nats(backbone, rows, 30)
    assert len(passes) == 6  # each length wholly masked, and each longer answer with either of its tokens shown

    diffusion = MaskedDiffusion(backbone.codec)
    for row, nats in zip(rows, found, strict=True):
        draws = [diffusion.corrupt(row, random.Random(derive_seed(row["ids"], draw))) for draw in range(30)]
        alone = loss_terms(backbone.model, **diffusion.collate(draws)).nelbo * row["tokens"]
        assert nats == pytest.approx(alone.tolist(), rel=1e-4)


def test_generative_perplexity_pools_the_judges_own_loss(model_folder):
    judge = Judge(model_folder("gpt2"), torch.device("cpu"))
    rows = [torch.tensor([judge.tokenizer.encode(text)]) for text in ("a + b zq", "while n > 0: for x in xs")]
    nats = sum(judge.model(row, labels=row).loss.item() * (row.numel() - 1) for row in rows)
    found, features = judge.read(["a + b zq", "while n > 0: for x in xs", ""])
    assert found == pytest.approx(math.exp(nats / sum(row.numel() - 1 for row in rows)), rel=1e-4)
    assert features.shape == (3, 32)


def test_mauve_tells_like_from_unlike():
    first, second = np.random.default_rng(0).normal(size=(2, 200, 4)).astype(np.float32)
    assert mauve(first, second) > 0.7 > 0.1 > mauve(first, second + 5)


def test_tasks_are_measured_after_training_and_again_on_request(debug_recipe, tmp_path):
    shown = run("train-backbone", debug_recipe, "measures={samples: 3}", "--out", tmp_path)
    assert "perplexity bound" in shown and "pass@3" in shown and shown.splitlines()[-1] == str(tmp_path / "backbone")
    again = run("measure", debug_recipe, "measures={samples: 3}", f"backbone.model={tmp_path}/backbone", "--json")
    assert json.loads(again).items() <= json.loads((tmp_path / "measures.json").read_text()).items()


def test_text_is_measured(model_folder, tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"line {number} of the text, which goes on\n\n" for number in range(900)))
    changes = [f"finetune.data.train={tmp_path}/a.txt", f"measures.judge={model_folder('gpt2')}", "measures.texts=20"]
    changes += ["finetune.steps=2", "decoding.length=6", "decoding.steps=2", "backbone.size.width=16"]
    assert "MAUVE" in run("train-backbone", "adlm_cpu", *changes, "--out", tmp_path / "run")
    found = json.loads((tmp_path / "run/measures.json").read_text())
    assert len(set(found["texts"])) == 20 and 0 < found["real_entropy"] <= math.log(6)
