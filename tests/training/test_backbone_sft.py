import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from anchordlm import Decoding, InputError, denoise, load_backbone, load_recipe, train_backbone
from anchordlm.backbones.attention import annealed
from anchordlm.backbones.loading import load_model
from anchordlm.backbones.spec import describe
from anchordlm.training import loop

CONFORMANCE = Path(__file__).parents[1] / "conformance"
ANCODER = ["finetune.objective=anchored", "finetune.denoiser_layers=1"]
IDS = torch.tensor([[5, 9, 14, 30, 2, 41]])


@pytest.fixture
def run(debug_recipe, tmp_path):
    return lambda *changes, out="run": train_backbone(load_recipe(debug_recipe, changes), tmp_path / out)


@pytest.fixture
def code(tmp_path):
    lines = (json.dumps({"text": f"def f(a):\n    return a + {number}\n"}) + "\n" for number in range(100))
    (tmp_path / "code.jsonl").write_text("".join(lines))
    return [
        f"finetune.data={{train: {tmp_path}/code.jsonl, language: python}}",
        "decoding.length=16",
        "env=null",
        "policy=null",
    ]


@pytest.fixture
def start(model_folder):
    def changes(name):
        if name in ("llada", "dream"):
            return [f"backbone.model={CONFORMANCE / name}"]
        return [f"backbone.model={model_folder(name)}", *["backbone.family=causal"] * (name in ("llama", "gpt2"))]

    return changes


def weights(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}


def losses(jsonl, folder, key="loss"):
    return [row[key] for row in jsonl(folder.parent / "metrics.jsonl") if key in row]


@pytest.mark.parametrize("layers", [0, 1])
def test_with_no_anchor_weight_it_is_the_plain_objective(run, jsonl, layers):
    both = [f"finetune.denoiser_layers={layers}", "finetune.steps=2", "finetune.objective=anchored"]
    plain, zero = run(*both[:2], out="plain"), run(*both, "finetune.anchor_weight=0", out="zero")
    assert weights(plain) == weights(zero)
    assert losses(jsonl, zero) == pytest.approx(losses(jsonl, plain, "bound"))
    anchored = run(*both, "finetune.anchor_weight=0.5")
    parts = zip(*(losses(jsonl, anchored, key) for key in ("bound", "anchor_loss")), strict=True)
    assert losses(jsonl, anchored) == pytest.approx([bound + 0.5 * anchor for bound, anchor in parts])
    assert weights(anchored) != weights(plain)


@pytest.mark.parametrize("lora", ["null", "{rank: 4}"])
@pytest.mark.parametrize("name", ["bert", "modernbert", "llada", "dream", "llama", "gpt2"])
def test_a_pretrained_start_is_unchanged_at_step_0_and_then_learns(run, start, code, jsonl, name, lora):
    changes = [*start(name), *code, *ANCODER, f"finetune.lora={lora}", "finetune.save_every=99"]
    before = load_backbone(changes[0].partition("=")[2], "cpu", family="causal" if name in ("llama", "gpt2") else None)
    untrained = load_backbone(run(*changes, "finetune.steps=0", out="start"), "cpu")
    assert torch.equal(untrained.logits(IDS), before.logits(IDS))
    folder = run(*changes, "finetune.steps=16", "finetune.optimizer=adamw")
    assert losses(jsonl, folder)[-1] < 0.95 * losses(jsonl, folder)[0]
    after = load_backbone(folder, "cpu")
    assert (folder / "adapter_config.json").exists() == (lora != "null")
    assert after.decoding.length == 16 and after.model.denoiser.layers[0].mlp.down_proj.weight.any()
    alone, *_ = denoise(after, ["a"], Decoding(steps=4))
    assert denoise(after, ["a", "a b"], Decoding(steps=4))[0] == alone


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_converted_model_starts_as_the_causal_one(model_folder, name):
    causal = AutoModelForCausalLM.from_pretrained(model_folder(name))
    converted = load_model(describe(model_folder(name), "causal"), torch.device("cpu"), torch.float32)
    first, last = (converted(input_ids=IDS, attention_mask=annealed(torch.ones_like(IDS), at)).logits for at in (0, 1))
    torch.testing.assert_close(first[..., :-1], causal(IDS).logits)
    torch.testing.assert_close(last, converted(input_ids=IDS).logits)
    assert not torch.allclose(first, last)


def test_a_two_stage_model_caches_both_stages(run, start, code):
    backbone = load_backbone(run(*start("llada"), *code, *ANCODER), "cpu")
    exact, cached = (denoise(backbone, ["a b"], Decoding(block=1, cache=cache))[0] for cache in (None, "dual"))
    assert exact == cached  # with one step a block, nothing stale is read
    assert len(denoise(backbone, ["a b"], Decoding(block=8, cache="dual"))[0].token_ids) == 16


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("llada", "finetune.data.stream=true"),
        ("dream", "finetune.lora={}"),
        ("gpt2", "finetune.anneal_share=1"),
        ("bert", "finetune.coupling=logits finetune.predict_weights=true finetune.group_by_length=true"),
    ],
)
def test_a_stopped_run_ends_with_the_same_weights(run, start, code, monkeypatch, caplog, name, more):
    def stop(self, args, state, control, **kwargs):
        if state.global_step == 3:
            raise KeyboardInterrupt

    changes = [*start(name), *code, *ANCODER, "finetune.steps=4", *more.split()]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop._Recorder, "on_step_end", stop)
        run(*changes)
    assert weights(run(*changes)) == weights(run(*changes, out="whole"))


def test_other_data_is_another_run(run, code, tmp_path):
    code.append("finetune.steps=1")
    run(*code)
    (tmp_path / "code.jsonl").write_text((tmp_path / "code.jsonl").read_text().replace("a +", "a -"))
    with pytest.raises(InputError, match=r"content of finetune\.data differs"):
        run(*code)


def test_an_adapter_and_its_denoiser_train_further(run, start, code):
    changes = [*code, *ANCODER, "finetune.lora={}", "finetune.steps=2"]
    first = run(*start("llama"), *changes, out="first")
    again = run(f"backbone.model={first}", *changes, "finetune.steps=0", out="again")
    assert torch.equal(*(load_backbone(each, "cpu").logits(IDS) for each in (first, again)))
    assert weights(run(f"backbone.model={first}", *changes)) != weights(first)


def test_half_precision_rounds_neither_what_is_trained_nor_the_rotary_frequencies(run, start, code):
    changes = [*code, *ANCODER, "finetune.lora={}", "finetune.steps=2"]
    first = run(*start("llada"), *changes, out="first")
    again = run(f"backbone.model={first}", *changes, "finetune.steps=0", "finetune.precision=bfloat16")
    assert weights(again) == weights(first)
    halved = load_backbone(first, "cpu", "bfloat16")
    assert halved.model.denoiser.rotary_emb.inv_freq.dtype == torch.float32 and halved.logits(IDS).isfinite().all()


def test_a_changed_base_model_is_refused(run, code, model_folder, tmp_path):
    base = shutil.copytree(model_folder("bert"), tmp_path / "base")
    folder = run(f"backbone.model={base}", *code, "finetune.lora={}", "finetune.steps=0")
    describe(str(folder))
    shutil.copy(Path(model_folder("roberta"), "model.safetensors"), base)
    with pytest.raises(InputError, match="other weights"):
        describe(str(folder))


@pytest.mark.parametrize(
    ("kind", "more"), [("granite", {"logits_scaling": 8.0}), ("opt", {"ffn_dim": 8}), ("bloom", {})]
)
def test_a_class_that_cannot_be_converted_is_refused_before_training(run, code, model_folder, tmp_path, kind, more):
    folder = shutil.copytree(model_folder("llama"), tmp_path / kind)
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = AutoConfig.for_model(kind, vocab_size=400, max_position_embeddings=99, **shape, **more)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    with pytest.raises(InputError, match="class of"):
        run(f"backbone.model={folder}", "backbone.family=causal", *code)
    assert not (tmp_path / "run/metrics.jsonl").exists()


@pytest.fixture(scope="module")
def two_steps(debug_recipe, tmp_path_factory):
    return train_backbone(load_recipe(debug_recipe, [*ANCODER, "finetune.steps=2"]), tmp_path_factory.mktemp("plain"))


def test_further_training_keeps_the_recommended_length(run, two_steps):
    folder = run(f"backbone.model={two_steps}", "decoding={}", "finetune.steps=1")
    assert load_backbone(folder).decoding.length == load_recipe(folder.parent / "recipe.yaml").decoding.length == 44


@pytest.mark.parametrize(
    ("change", "tolerance"),
    [("accumulation=2", 1e-3), ("activation_checkpointing=true", 1e-5), ("precision=bfloat16", 0.05)],
)
def test_ways_to_save_memory_leave_the_gradient_as_it_is(run, two_steps, jsonl, change, tolerance):
    folders = two_steps, run(*ANCODER, "finetune.steps=2", f"finetune.{change}", out="saving")
    for key in ("loss", "grad_norm"):
        assert losses(jsonl, folders[1], key) == pytest.approx(losses(jsonl, folders[0], key), rel=tolerance)


SHARDED = """
# accelerate offers FSDP only on GPUs, though torch runs it on CPUs too. This lifts that one test.
import os, sys
from accelerate import state, DistributedType
from anchordlm import load_recipe, train_backbone
from anchordlm.training import loop, starting_model
starting_model._check_devices = lambda *_: None
original = state.AcceleratorState.__init__
def sharded(self, *args, fsdp_plugin=None, **kwargs):
    original(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
    if fsdp_plugin:
        self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
state.AcceleratorState.__init__ = sharded
def stop(self, args, state, control, model, **kwargs):
    assert ("FSDP" in type(model).__name__) == os.path.relpath(args.output_dir).startswith("fsdp")
    if state.global_step == 3 and args.fsdp and stops:
        raise KeyboardInterrupt(stops.pop())
loop._Recorder.on_step_end, stops = stop, [1]
for name in ("ddp", "fsdp", "fsdp"):
    state.AcceleratorState._reset_state()
    try:
        train_backbone(load_recipe(sys.argv[1], [*sys.argv[2:], f"finetune.fsdp={name == 'fsdp'}"]), name)
    except KeyboardInterrupt:
        pass
os._exit(0)  # after FSDP on the CPU, a process sometimes aborts while Python shuts down
"""


def test_two_processes_on_a_stream_train_what_one_does_with_ddp_or_fsdp(
    python, run, debug_recipe, start, code, tmp_path
):
    changes = [*start("llada"), *code, *ANCODER, "finetune.data.stream=true", "finetune.optimizer=adamw"]
    changes += ["finetune.steps=4", "finetune.learning_rate=1e-3", "finetune.activation_checkpointing=true"]
    (tmp_path / "sharded.py").write_text(SHARDED)
    result = python("sharded.py", debug_recipe, *changes, processes=2, cwd=tmp_path).wait()
    assert result.returncode == 0, result.stderr[-4000:]
    alone = run(*changes)
    for name in ("ddp", "fsdp"):
        for file in weights(alone):
            torch.testing.assert_close(
                load_file(tmp_path / name / "backbone" / file), load_file(alone / file), atol=2e-4, rtol=0
            )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["finetune.labels=anchortre"], "Did you mean 'anchortree'"),
        (["finetune.data.language=null"], r"marks no token.*finetune\.data\.language"),
        (["finetune.data.language=pyton"], "Did you mean 'python'"),
        (["finetune.data.train=/no/such.txt"], "no file or folder"),
        (["finetune.lora={}"], "LoRA adapts a pretrained model"),
        (["finetune.fsdp=true", "finetune.optimizer=adamw"], "needs several GPUs"),
        (["finetune.coupling=logits", "finetune.denoiser_layers=0"], "joins two stages"),
        (["decoding.order=anchor_weights"], "finetune.predict_weights"),
        (["finetune.group_by_length=true", "finetune.data.stream=true"], "all rows at hand"),
        (["measures={texts: 500}"], "Lower it"),
        (["measures={texts: 1, judge: /no/such}"], "Can't load the model"),
        ([f"backbone.model={CONFORMANCE}/llada2"], "block model"),
    ],
)
def test_bad_input_stops_before_weights_load(run, code, tmp_path, no_weights, changes, message):
    with pytest.raises(InputError, match=message):
        run(*code, *ANCODER, *changes)
    assert not (tmp_path / "run").exists()


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize(("name", "lora"), [("modernbert", "null"), ("llada", "{}"), ("llama", "{}")])
def test_mixed_precision_on_a_gpu(run, start, code, jsonl, name, lora, precision):
    changes = [f"finetune.lora={lora}", f"finetune.precision={precision}", "finetune.activation_checkpointing=true"]
    folder = run(*start(name), *code, *ANCODER, *changes, "device=cuda", "finetune.steps=20", "measures={}")
    assert losses(jsonl, folder)[-1] < losses(jsonl, folder)[0]
    assert load_backbone(folder, "cuda").logits(IDS).isfinite().all()
