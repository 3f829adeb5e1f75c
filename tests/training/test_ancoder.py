"""AnCoder's parts beside its loss: predicted anchor weights, the order that they give, ADLM's coupling and its ramp."""

import json
import random

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode

from anchordlm import Decoding, Hole, InputError, denoise, load_backbone, load_env, load_recipe, train, train_backbone
from anchordlm.backbones.backbone import add_denoiser, add_weight_head, denoiser_shape
from anchordlm.core.anchor_settings import AnchorLimits
from anchordlm.plan import plan_backbone_training
from anchordlm.policy.candidates import PromptView
from anchordlm.policy.proposals import Candidate
from anchordlm.training.backbone_sft import grouped_by_length
from anchordlm.training.rows import RowMaker, by_syntax, solutions

ANCHORED = "finetune.objective=anchored"
HOLE = Hole("def f(a):\n", "\nprint(f(1))", 6)


@pytest.fixture
def run(debug_recipe, tmp_path):
    return lambda *changes, out="run": train_backbone(load_recipe(debug_recipe, changes), tmp_path / out)


@pytest.fixture(params=["modernbert", "electra", "dream", "two stages"])
def with_head(request, model_folder, conformance):
    """A backbone whose head is random. Electra's layout isn't known, and Dream's outputs are shifted."""
    name = request.param
    backbone = load_backbone(
        conformance(name).name if name == "dream" else model_folder(name.replace("two stages", "bert")), "cpu"
    )
    torch.manual_seed(0)
    if name == "two stages":
        for weight in add_denoiser(backbone.model, denoiser_shape(backbone.model.config, 1)).parameters():
            torch.nn.init.normal_(weight, std=0.3)
    head = add_weight_head(backbone.model)
    torch.nn.init.normal_(head.weight, std=0.3)
    backbone.codec.predicts_weights = True
    return backbone


@torch.no_grad()
def look(backbone, ids, start):
    """From whole passes: the distribution and the predicted weight at each position from `start` on."""
    batch = torch.tensor([ids])
    output = backbone.model.base_model(input_ids=batch)
    first_stage = getattr(output, "anchor_state", output.last_hidden_state)
    weights = backbone.model.weight_head(first_stage)[0, :, 0].roll(int(backbone.codec.shift))
    logits = backbone.writable(backbone.logits(batch)[0], torch.ones(len(ids)))
    return logits.softmax(-1)[start:], weights[start:]


def test_the_order_is_that_of_the_predicted_weights(with_head):
    canvas, mask = with_head.codec.canvas(HOLE, 6), with_head.codec.mask_id
    response, set_at = [mask] * 6, [0] * 6
    for step in range(1, 7):
        chances, weights = look(with_head, [*canvas.before, *response, *canvas.after], len(canvas.before))
        best = max((at for at in range(6) if not set_at[at]), key=lambda at: weights[at])
        response[best], set_at[best] = chances[best].argmax().item(), step
    decoding = Decoding(steps=6, order="anchor_weights", temperature=0, top_p=1, schedule="even", tempered=False)
    longer = Hole("x = 1\n" + HOLE.prefix, HOLE.suffix, 6)
    for rollout in denoise(with_head, [HOLE], decoding)[0], denoise(with_head, [longer, HOLE], decoding)[1]:
        assert (rollout.token_ids, rollout.set_at) == (response, set_at)
    assert denoise(with_head, [HOLE], Decoding(order="confidence").over(decoding))[0].set_at != set_at


def test_a_scorer_reads_the_states_without_the_predicted_weights(with_head):
    view, canvas = PromptView(with_head, HOLE, (), Decoding(), AnchorLimits(), None), with_head.codec.canvas(HOLE, 6)
    ids = [*canvas.before, *[with_head.codec.mask_id] * 6, *canvas.after]
    (stats,) = view.forward_stats([Candidate()])
    torch.testing.assert_close(stats.probabilities[:, 0], look(with_head, ids, len(canvas.before))[0][:6].amax(-1))
    assert stats.states.shape[1] in (with_head.model.config.hidden_size, with_head.model.config.vocab_size)


def test_the_head_learns_the_labels_and_leaves_the_backbone_alone(run):
    longer = ["finetune.steps=150", "finetune.save_every=150", "finetune.denoiser_layers=1"]
    folder = run(*longer, "finetune.predict_weights=true")
    backbone = load_backbone(folder, "cpu")
    assert backbone.decoding.order == "anchor_weights"
    maker = RowMaker(backbone.codec, 44, lambda passage: by_syntax(passage, 0.5, ("keyword", "identifier")))
    rows = list(maker.from_tasks(solutions(load_env("generated", train=3, validation=4, test=6).train)))
    predicted = [
        look(backbone, row["ids"][: row["start"]] + [backbone.codec.mask_id] * 44, row["start"])[1] for row in rows
    ]
    labels = torch.tensor([row["weights"] for row in rows])
    assert (torch.stack(predicted) - labels).square().mean() < 0.9 * labels.var()
    backbone.model.requires_grad_()
    backbone.model.base_model(input_ids=torch.tensor([rows[0]["ids"]])).anchor_weights.sum().backward()
    reached = {name for name, weight in backbone.model.named_parameters() if weight.grad is not None}
    assert reached == {"weight_head.weight", "weight_head.bias"}
    further = run(f"backbone={{model: {folder}}}", out="further")  # which keeps the head, and doesn't train it
    torch.testing.assert_close(*(load_file(each / "weight_head.safetensors") for each in (folder, further)))
    (folder / "weight_head.safetensors").unlink()
    with pytest.raises(InputError, match="predicts anchor weights, but has no"):
        load_backbone(folder)


def test_under_the_papers_coupling_the_denoiser_reads_only_a_map_of_the_anchor_logits(run):
    folder = run(ANCHORED, "finetune.denoiser_layers=1", "finetune.coupling=logits")
    backbone, ids, seen = load_backbone(folder, "cpu"), torch.tensor([[5, 9, 2, 30]]), []
    backbone.model.denoiser.layers[0].register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    with FlopCounterMode(display=False) as counter:
        backbone.logits(ids)
    anchor_network = type(backbone.model).from_pretrained(folder)
    stage = load_file(folder / "denoiser.safetensors")
    wanted = anchor_network(ids).logits @ stage["from_logits.weight"].T + stage["from_logits.bias"]
    torch.testing.assert_close(seen[0], wanted, atol=1e-4, rtol=1e-4)
    assert backbone.cost.forward(4, 4, 4) == pytest.approx(counter.get_total_flops(), rel=0.03)
    with pytest.raises(InputError, match="coupling=logits"):
        run(f"backbone={{model: {folder}}}", "finetune.denoiser_layers=1", out="further")


def test_the_anchor_weight_ramps_up_from_zero(run, jsonl):
    folder = run(ANCHORED, "finetune.anchor_weight=0.6", "finetune.ramp_share=0.5", "logging.every=1")
    lines = [line for line in jsonl(folder.parent / "metrics.jsonl") if "bound" in line]
    weights = [(line["loss"] - line["bound"]) / line["anchor_loss"] for line in lines]
    assert weights == pytest.approx([0, 0.2, 0.4, 0.6, 0.6, 0.6], abs=1e-3)


@pytest.mark.parametrize("policy", ["policy={kind: scorer, scorer: {menu: [tokens]}}", "policy.kind=writer"])
def test_either_kind_of_policy_alternates_with_a_backbone_that_predicts_weights(debug_recipe, tmp_path, policy):
    changes = [
        *(ANCHORED, "finetune.denoiser_layers=1", "finetune.predict_weights=true"),
        *("alongside={rounds: 2, steps: 1}", "finetune.steps=1", "env.validation=1", "env.test=2"),
        *(policy, "warm_start.steps=1", "grpo.steps=1", "evaluation.arms=[none_tuned, policy]"),
    ]
    results = train(load_recipe(debug_recipe, changes), tmp_path / "run")
    assert results["decoding"]["order"] == "anchor_weights"
    assert [point["after"] for point in results["rounds"]] == ["start", *["policy", "backbone"] * 2]
    assert json.loads((tmp_path / "run/backbone/anchordlm.json").read_text())["predicts_weights"]


def test_grouping_keeps_every_example_near_its_place_and_saves_padding():
    rng = random.Random(0)
    lengths, order = [rng.randint(1, 100) for _ in range(800)], rng.sample(range(800), 800)
    grouped = grouped_by_length(order, lengths.__getitem__, 8, 0)
    assert all(
        sorted(grouped[start : start + 128]) == sorted(order[start : start + 128]) for start in range(0, 800, 128)
    )
    padded = sum(8 * max(lengths[index] for index in grouped[start : start + 8]) for start in range(0, 800, 8))
    assert padded < 1.1 * sum(lengths)


def test_a_pretrained_decoder_gains_a_head_and_can_still_remask(run):
    start = run("backbone.family=llada", "finetune.steps=1", out="start")
    backbone = load_backbone(run(f"backbone.model={start}", "finetune.predict_weights=true"), "cpu")
    assert (backbone.decoding.order, backbone.decoding.schedule) == ("anchor_weights", "adaptive")
    assert Decoding(remask="cap").over(backbone.decoding).schedule == "even"


def test_a_backbone_with_a_head_recommends_the_order_that_its_recipe_names(run):
    backbone = load_backbone(run("finetune.predict_weights=true", "decoding.order=margin"), "cpu")
    assert (backbone.decoding.order, backbone.decoding.schedule) == ("margin", "adaptive")


def test_a_head_that_would_never_be_trained_is_refused(run, model_folder, no_weights):
    changes = ["finetune={steps: 0, predict_weights: true}", "reinforce={}"]
    with pytest.raises(InputError, match="above 0"):
        run(f"backbone.model={model_folder('bert')}", *changes)


def test_a_denoiser_keeps_its_coupling(run):
    start = run("finetune.denoiser_layers=1", "finetune.steps=1")
    with pytest.raises(InputError, match="coupling=hidden"):
        run(f"backbone.model={start}", "finetune.denoiser_layers=0", "finetune.coupling=logits", out="again")


def test_the_memory_estimate_counts_the_map_of_the_papers_coupling(debug_recipe):
    def estimated(coupling):
        changes = ["finetune.denoiser_layers=1", f"finetune.coupling={coupling}"]
        plan = plan_backbone_training(load_recipe(debug_recipe, changes))
        return plan.memory()["finetuning"], plan.backbone.config

    (with_map, config), (without, _) = estimated("logits"), estimated("hidden")
    assert with_map - without > 16 * config.vocab_size * config.hidden_size  # float32, a gradient and two moments
