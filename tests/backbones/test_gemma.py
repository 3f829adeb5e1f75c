"""DiffusionGemma against transformers' own sampler, and through each workflow."""

import json
import shutil
from importlib.resources import files
from itertools import count
from pathlib import Path

import pytest
import torch
from transformers import DiffusionGemmaForBlockDiffusion, DiffusionGemmaGenerationConfig

from anchordlm import (
    Anchor,
    Decoding,
    Hole,
    InputError,
    compare,
    denoise,
    load_backbone,
    load_comparison,
    load_recipe,
    train,
    train_backbone,
)
from anchordlm.backbones import scratch
from anchordlm.backbones.gemma import new_config, spread
from anchordlm.backbones.settings import Size
from anchordlm.backbones.spec import describe
from anchordlm.denoising import uniform
from anchordlm.denoising.predictions import draw
from anchordlm.workflows.generate import Generator, Request

CANVAS = 8
CONFORMANCE = Path(__file__).parents[1] / "conformance"
PROMPTS = ["add a and b", "for x in xs: while n > 0, and a prompt that is longer than the sliding window", "x"]
SCRATCH = ["backbone.family=diffusion_gemma", "backbone.size.layers=2", "decoding={length: 44, block: 24, steps: 4}"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Large embeddings make it sure of some tokens, so that rows stop at different steps."""
    folder, size = tmp_path_factory.mktemp("gemma"), Size(layers=2, width=32, heads=2)
    tokenizer = scratch.train_tokenizer(PROMPTS, size)
    config = new_config(size, tokenizer, CANVAS)
    config.text_config.sliding_window = 6
    torch.manual_seed(0)
    model = DiffusionGemmaForBlockDiffusion(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.dim() > 1:
                weight.normal_(0, 0.7 if "embed_tokens" in name else 0.1)
            elif "q_norm" in name or "post_" in name:  # or each step would magnify rounding errors tenfold
                weight.fill_(0.4)
    model.generation_config = DiffusionGemmaGenerationConfig(
        max_denoising_steps=7, confidence_threshold=0.2, eos_token_id=[1, *range(40, 50)], pad_token_id=0
    )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def gemma(folder):
    return load_backbone(folder, "cpu")


def their_tokens(gemma, prompt, seed, length, monkeypatch, **settings):
    """From `generate`, with our noise in place of torch's."""
    seeds, canvases, place = torch.tensor([seed]), count(), {}
    start, real = gemma.model._prepare_denoiser_inputs, gemma.model._denoising_step

    def numbers():
        return uniform.noise(seeds, place["canvas"], place["step"], CANVAS)

    with monkeypatch.context() as patch:
        patch.setattr(
            gemma.model,
            "_prepare_denoiser_inputs",
            lambda **given: place.update(canvas=next(canvases), step=0) or start(**given),
        )
        patch.setattr(
            gemma.model, "_denoising_step", lambda **given: place.update(step=place["step"] + 1) or real(**given)
        )
        patch.setattr(torch, "randint", lambda **_: uniform.random_tokens(numbers()[..., 1], gemma))
        patch.setattr(torch, "multinomial", lambda chances, **_: draw(chances, numbers()[0, :, 0])[:, None])
        ids = torch.tensor([gemma.codec.canvas(prompt, length).before])
        output = gemma.model.generate(ids, max_new_tokens=length, return_dict_in_generate=True, **settings)
    tokens = output.sequences[0, ids.shape[1] :].tolist()
    return tokens[: gemma.codec.kept(tokens)]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        (
            {"steps": 9, "temperature": 1.5, "final_temperature": 1.0},
            {"max_denoising_steps": 3, "t_max": 1.5, "t_min": 1.0},
        ),
        ({"stable_steps": 0, "stop_entropy": 0.3}, {"stability_threshold": 0, "confidence_threshold": 0.3}),
    ],
)
def test_with_the_same_noise_it_writes_what_transformers_does(gemma, monkeypatch, ours, theirs):
    prompts, seeds, length = PROMPTS * 4, list(range(12)), 3 * CANVAS
    rollouts = denoise(gemma, prompts, Decoding(length=length, **ours), seed=seeds)
    for prompt, seed, rollout in zip(prompts, seeds, rollouts, strict=True):
        wanted = their_tokens(gemma, prompt, seed, length, monkeypatch, **theirs)
        assert rollout.token_ids[: gemma.codec.kept(rollout.token_ids)] == wanted
    assert len({rollout.forward_passes for rollout in rollouts}) > 1
    assert max(gemma.codec.kept(rollout.token_ids) for rollout in rollouts) > CANVAS


def test_the_published_template_gets_one_empty_thought(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    shutil.copy(files("trl") / "chat_templates/diffusion_gemma.jinja", tmp_path / "chat_template.jinja")
    for _ in range(2):  # the second time, as a trained backbone has saved it
        codec = describe(str(tmp_path)).codec
        shown = codec.tokenizer.decode(codec.canvas("hi", CANVAS).before)
        assert shown.endswith("hi<turn|>\n<|turn>model\n<|channel>thought\n<channel|>")
        codec.tokenizer.save_pretrained(tmp_path)


@pytest.mark.cuda
def test_a_gpu_writes_what_the_cpu_does(folder, gemma):
    decoding, anchors = Decoding(length=2 * CANVAS), [[Anchor("add", 2)]] * len(PROMPTS)
    on_gpu = load_backbone(folder, "cuda", "float32")
    ours, theirs = (denoise(backbone, PROMPTS, decoding, anchors) for backbone in (gemma, on_gpu))
    assert [rollout.text for rollout in ours] == [rollout.text for rollout in theirs]


def test_an_anchor_is_in_every_input_and_in_the_output(gemma):
    anchors, inputs = [Anchor("add", 2), Anchor(" while n", 7), Anchor("xs", -2)], []
    pinned = gemma.codec.pin(anchors, 20)

    def note(_, args, given):
        inputs.append((int(given["decoder_position_ids"][0, 0]), given["decoder_input_ids"]))

    with gemma.model.model.decoder.register_forward_pre_hook(note, with_kwargs=True):
        rollouts = denoise(gemma, ["x"] * 20, Decoding(length=20), [anchors] * 20, trace=True)
    for start, canvas in inputs:
        for position, token in enumerate(pinned[start - inputs[0][0] :][:CANVAS]):
            assert token is None or (canvas[:, position] == token).all()
    for rollout in rollouts:
        assert rollout.anchors == anchors and all(anchor.text in rollout.text for anchor in anchors)
        assert [step == 0 for step in rollout.set_at] == [token is not None for token in pinned]
        assert {position: step for step, position, _ in rollout.trace} == {
            at: step for at, step in enumerate(rollout.set_at) if step
        }
    assert len({start for start, _ in inputs}) == 3 and len({rollout.text for rollout in rollouts}) > 1


def test_a_row_does_not_depend_on_its_batch(gemma):
    prompts = [*PROMPTS, Hole("for x", " in xs", 11), Hole("", "b", "auto")]
    decoding, anchors = Decoding(length=13, steps=6, snap=1), [[Anchor("a", 1)], [], [], [Anchor("n", -1)], []]
    together = denoise(gemma, prompts, decoding, anchors, seed=[5] * 5)
    assert together == [
        denoise(gemma, [prompt], decoding, [its], seed=[5])[0] for prompt, its in zip(prompts, anchors, strict=True)
    ]
    assert not gemma.codec.special_ids & {*together[3].token_ids, *together[4].token_ids}


@pytest.mark.parametrize(
    "setting", [{"order": "margin"}, {"cache": "dual"}, {"threshold": 0.9}, {"remask": "cap"}, {"block": 4}]
)
def test_what_does_not_apply_is_refused_by_name(gemma, setting):
    with pytest.raises(InputError, match=f"decoding.{next(iter(setting))} "):
        denoise(gemma, ["x"], Decoding(**setting))


def test_its_own_settings_are_refused_for_masks_and_some_of_training_for_it(
    backbone, folder, debug_recipe, tmp_path, no_weights
):
    with pytest.raises(InputError, match=r"decoding\.entropy_bound is for DiffusionGemma"):
        denoise(backbone, ["x"], Decoding(entropy_bound=0.1))
    with pytest.raises(InputError, match="quantize doesn't apply"):
        load_backbone(folder, quantize="4bit")
    for change, name in [
        ("finetune.objective=anchored", "objective"),
        ("finetune.denoiser_layers=1", "denoiser_layers"),
        ("reinforce={}", "reinforce"),
    ]:
        with pytest.raises(InputError, match=name):
            train_backbone(load_recipe(debug_recipe, [*SCRATCH, change]), tmp_path)


def test_layers_are_spread_with_each_encoder_layer_beside_its_twin(gemma):
    config, weights = gemma.model.config, 4 * gemma.model.num_parameters()
    assert set(spread(config, 4, {0: weights, 1: weights}).values()) == {0}
    places = spread(config, 4, {0: weights - 1, 1: weights})
    assert {name for name, gpu in places.items() if gpu} == {
        "model.decoder.layers.1",
        "model.encoder.language_model.layers.1",
    }
    assert all(name.startswith(tuple(f"{module}." for module in places)) for name in gemma.model.state_dict())
    with pytest.raises(InputError, match="Show it more GPUs"):
        spread(config, 4, {0: weights - 1})


def test_it_is_trained_steered_and_compared(debug_recipe, tmp_path, jsonl):
    brief = [
        *SCRATCH,
        "finetune.steps=20",
        "finetune.save_every=99",
        "warm_start={steps: 2, search_tasks: 1}",
        "grpo={steps: 1, batch_size: 4, group_size: 4}",
        "env={name: generated, train: 3, validation: 1, test: 2}",
        "evaluation.arms=[policy, none_tuned]",
    ]
    results = train(load_recipe(debug_recipe, brief), tmp_path / "writer")
    losses = [line["denoising_loss"] for line in jsonl(tmp_path / "writer/metrics.jsonl") if "denoising_loss" in line]
    assert losses[-1] < 0.8 * losses[0] and "entropy_bound" in results["decoding"]
    assert json.loads((tmp_path / "writer/backbone/anchordlm.json").read_text())["objective"] == "uniform_diffusion"
    again = [
        f"backbone={{model: {tmp_path}/writer/backbone}}",
        "finetune={steps: 2, lora: {rank: 2}}",
        "policy={kind: scorer}",
    ]
    train(load_recipe(debug_recipe, [*brief, *again]), tmp_path / "scorer")
    recipe = {
        "envs": [{"name": "generated", "train": 3, "validation": 1, "test": 2}],
        "backbones": [str(tmp_path / name / "backbone") for name in ("writer", "scorer")],
        "policies": [str(tmp_path / "scorer")],
        "arms": ["policy", "best_of_n", "oracle"],
        "decoding": {"steps": 4},
        "probes": {"tasks": 1, "spans": 1, "positions": 2},
    }
    compared = compare(load_comparison(recipe), tmp_path / "comparison")
    assert not compared["failures"] and len(compared["rows"]) == 8
    masked = Request(Decoding(), str(CONFORMANCE / "llada"), {}, str(tmp_path / "writer"), [], None, False, False, 0)
    assert Generator(masked).decoding.entropy_bound is None and Generator(masked).decoding.length == 44
