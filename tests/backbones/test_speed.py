"""What `auto` chooses: the dtype, compiling and CUDA graphs."""

import json
import logging
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import BertConfig, GPT2Config, GPT2LMHeadModel, LlamaConfig, MixtralConfig

from anchordlm import InputError, load_backbone, load_recipe, train
from anchordlm.backbones import loading
from anchordlm.backbones.spec import describe
from anchordlm.denoising.batch import should_record
from anchordlm.store import Store
from anchordlm.utils import devices

CONFORMANCE = Path(__file__).parents[1] / "conformance"
CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


def cpu_with_bfloat16(monkeypatch, has):
    monkeypatch.setattr(devices, "cpu_has_bfloat16", lambda: has)


@pytest.mark.parametrize(
    ("has", "width", "asked", "training", "expected"),
    [
        (True, 768, "auto", False, "bfloat16"),
        (True, 768, None, True, "bfloat16"),
        (True, 96, "auto", False, "bfloat16"),
        (True, 96, "auto", True, "float32"),
        (True, 96, None, False, "float32"),
        (True, 32, "auto", False, "float32"),
        (True, 768, "float32", False, "float32"),
        (False, 768, "auto", False, "float32"),
        (False, 32, "bfloat16", False, "bfloat16"),
    ],
)
def test_a_cpu_takes_bfloat16_only_where_it_is_faster(monkeypatch, has, width, asked, training, expected):
    cpu_with_bfloat16(monkeypatch, has)
    chosen = devices.pick_dtype(CPU, asked, BertConfig(hidden_size=width), training=training)
    assert chosen == getattr(torch, expected)


@pytest.mark.parametrize(
    ("began_with", "resumed_with", "expected"), [(False, True, "float32"), (True, True, "bfloat16")]
)
def test_a_run_resumes_in_the_dtype_that_it_began_in(
    debug_recipe, tmp_path, monkeypatch, began_with, resumed_with, expected
):
    changes = ["backbone.size.width=64", "finetune.steps=1", "warm_start.steps=1", "warm_start.search_tasks=0"]
    recipe = load_recipe(debug_recipe, [*changes, "grpo.steps=0", "evaluation={arms: [none], tasks: 2}"])
    cpu_with_bfloat16(monkeypatch, began_with)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("anchordlm.workflows.runner.StageRunner.evaluate", lambda *_: 1 / 0)
        train(recipe, tmp_path)
    cpu_with_bfloat16(monkeypatch, resumed_with)
    assert train(recipe, tmp_path)["dtype"] == expected
    assert json.loads((tmp_path / "anchordlm.json").read_text())["cpu_dtype"] == expected


def test_a_comparison_keeps_its_dtype_after_a_visit_to_a_cpu_without_it(tmp_path, monkeypatch):
    for has in (True, False, True):
        cpu_with_bfloat16(monkeypatch, has)
        store = Store(tmp_path, "comparison")
        with store.original_dtype(), store.open():
            assert devices.pick_dtype(CPU, "auto") == (torch.bfloat16 if has else torch.float32)


@pytest.mark.parametrize(
    ("device", "size", "quantized", "switches", "expected"),
    [
        (GPU, 8e9, None, ("auto", "auto"), (True, "auto")),
        (GPU, 1e8, None, ("auto", "auto"), (False, "auto")),
        (GPU, 8e9, "4bit", ("auto", "auto"), (False, False)),
        (GPU, 8e9, "fp8", ("auto", "auto"), (True, False)),
        (GPU, 8e9, None, (False, False), (False, False)),
        (GPU, 1e8, None, (True, True), (True, True)),
        (CPU, 8e9, None, ("auto", "auto"), (False, False)),
    ],
)
def test_compiling_and_graphs_are_chosen_for_dense_models_on_a_gpu(
    monkeypatch, device, size, quantized, switches, expected
):
    monkeypatch.setattr(loading, "_has_compiler", lambda _: True)
    assert loading.choose_speedups(describe(str(CONFORMANCE / "llada")), device, size, quantized, *switches) == expected


def test_a_masked_lm_gets_neither(model_folder):
    assert loading.choose_speedups(describe(model_folder("bert")), GPU, 8e9, False, "auto", "auto") == (False, False)


@pytest.mark.parametrize(
    "config",
    [GPT2Config(), MixtralConfig(), LlamaConfig(rope_parameters={"rope_type": "dynamic", "factor": 2.0})],
    ids=["another class", "experts", "dynamic rotary frequencies"],
)
def test_a_model_that_is_not_known_to_suit_them_gets_them_only_when_asked(monkeypatch, config):
    monkeypatch.setattr(loading, "_has_compiler", lambda _: True)
    checkpoint = replace(describe(str(CONFORMANCE / "llada")), config=config)
    assert loading.choose_speedups(checkpoint, GPU, 8e9, False, "auto", "auto") == (False, False)
    assert loading.choose_speedups(checkpoint, GPU, 8e9, False, True, True) == (True, True)


def test_layers_are_compiled_whatever_their_list_is_called():
    model = GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=8, n_head=2, vocab_size=8))
    loading.compile_layers(model)
    assert all(layer._compiled_call_impl for layer in model.transformer.h)


def test_a_wrong_switch_is_named(no_weights):
    with pytest.raises(InputError, match="compile must be True, False or 'auto'"):
        load_backbone(CONFORMANCE / "llada", compile="yes")


def test_automatic_graphs_are_for_small_passes_that_repeat():
    assert [should_record(switch, 320, 32) for switch in (True, "auto", False)] == [True, True, False]
    assert [should_record(switch, 320, 4) for switch in (True, "auto", False)] == [True, False, False]
    assert [should_record(switch, 32 * 384, 32) for switch in (True, "auto", False)] == [True, False, False]


def test_the_choices_are_logged(model_folder, caplog):
    with caplog.at_level(logging.INFO, "anchordlm"):
        load_backbone(model_folder("bert"), "cpu", "bfloat16")
    assert "runs on cpu in bfloat16." in caplog.text
