"""The exact savings: each leaves the text as it is, and does save."""

import random
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from anchordlm import Anchor, Backbone, Decoding, Hole, denoise, load_backbone
from anchordlm.backbones.backbone import LAYOUTS
from anchordlm.backbones.codec import Codec
from anchordlm.denoising.batch import Batch
from anchordlm.denoising.first_passes import first_states
from anchordlm.denoising.sampler import RolloutCache
from anchordlm.policy.guesses import pin_best_guesses
from anchordlm.rollouts.engine import RolloutEngine

MASKED_LMS = ["modernbert", "bert", "roberta", "electra"]  # the last has no known layout
MODES = [
    {},
    {"snap": 2},
    {"snap": 1, "top_p": 0.8, "tempered": True, "suppress_end": "last"},
    {"threshold": 0.3},
    {"schedule": "adaptive", "order": "anchors", "threshold": 0.5},
    {"trim": True},
    {"remask": "rescale", "remask_rate": 0.5},
    {"cache": "dual"},
    {"cache": "prefix", "snap": 1},
]


def with_ends(backbone, ends):
    codec = backbone.codec
    return replace(backbone, codec=Codec(codec.tokenizer, codec.context, codec.mask_id, ends, codec.shift, codec.block))


@contextmanager
def rows_fed(backbone):
    rows = []
    with backbone.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: rows.append(len(ids[0]))):
        yield rows


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", ["llada", "dream", "llada_moe", "llada2", "a2d_qwen3", *MASKED_LMS])
def test_with_every_saving_the_text_is_that_of_a_plain_row(conformance, model_folder, monkeypatch, name, device):
    is_masked_lm, rng, stopped = name in MASKED_LMS, random.Random(name), 0
    backbone = load_backbone(model_folder(name), device, "float32") if is_masked_lm else conformance(name, device)
    backbone = with_ends(backbone, range(5, 127, 3))
    engine = RolloutEngine(backbone, Decoding())
    for mode in (mode for mode in MODES if not (is_masked_lm and "cache" in mode)):
        drawn = {"steps": rng.randint(4, 8), "block": rng.choice([None, 4]), "temperature": rng.choice([0.0, 1.0])}
        drawn["order"] = rng.choice(["confidence", "entropy", "random", "left_to_right"])
        engine = replace(engine, decoding=Decoding(length=16, **drawn | mode))
        texts = ["".join(rng.choices("abc xyz(", k=rng.randint(22, 27))) for _ in range(2)]
        prompts = [texts[0], texts[0], texts[0], texts[1], Hole(texts[1][:20], texts[1][20:], 15)]
        anchors = [[], [], [Anchor("Q", rng.randint(0, 15))], [Anchor("ZZZZ", 0)], [Anchor("if", rng.randint(0, 12))]]
        with monkeypatch.context() as patch:
            patch.setattr(Backbone, "narrowed", lambda *_: nullcontext())
            plain = [denoise(backbone, [prompts[row]], engine.decoding, [anchors[row]], [row])[0] for row in range(5)]
        ours = engine.denoise(prompts, anchors, range(5))
        for whole, short in zip(plain, ours, strict=True):
            kept = backbone.codec.kept(whole.token_ids)
            assert (short.text, short.anchors, short.set_at[:kept]) == (whole.text, whole.anchors, whole.set_at[:kept])
            assert short.score == pytest.approx(whole.score, abs=1e-3) and backbone.codec.mask_id not in short.token_ids
            stopped += short.forward_passes < whole.forward_passes
        with rows_fed(backbone) as rows:
            again = engine.denoise(prompts[::-1], anchors[::-1], range(5)[::-1])[::-1]
        assert (
            again == ours and [rollout.flops for rollout in again] == [rollout.flops for rollout in ours] and not rows
        )
    assert stopped


def test_a_row_stops_at_the_step_that_finishes_its_text(conformance):
    backbone, decoding = with_ends(conformance("llada"), range(5, 127, 3)), Decoding(length=24, block=8)
    prompts = [f"prompt {number}" for number in range(6)]
    pairs = zip(
        denoise(backbone, prompts, decoding), denoise(backbone, prompts, decoding, stop_early=True), strict=True
    )
    for whole, short in pairs:
        assert whole.forward_passes == 24
        assert short.forward_passes == max(whole.set_at[: backbone.codec.kept(whole.token_ids)])


def test_a_policys_look_snapping_and_a_first_step_are_one_pass(backbone):
    hole, engine = Hole("for x in", ": a", 4), RolloutEngine(backbone, Decoding(steps=2, snap=1))

    def propose(holes):
        steering, _ = pin_best_guesses(backbone, holes, [{"zqzq": 0.0}] * 2, engine.limits)
        return [steering, replace(steering, anchors=())]

    with rows_fed(backbone) as rows:
        steered, plain = engine.run([hole, hole], 0, propose).rollouts
    assert (steered.text, plain.forward_passes) == ("zqzq", 2)
    assert rows == [1, 1]  # the shared pass, and the second step of the row with no anchor


def test_samples_of_one_prompt_share_their_first_pass(backbone):
    with rows_fed(backbone) as rows:
        denoise(backbone, ["a"] * 4, Decoding(length=6, steps=2, temperature=1.0))
    assert rows == [1, 4]


@pytest.mark.parametrize("name", ["llada", "modernbert", "bert"])
def test_padding_and_unread_positions_cost_no_matrix_products(conformance, model_folder, name):
    backbone = load_backbone(model_folder(name), "cpu") if name in MASKED_LMS else conformance(name)
    holes, layout = [Hole("q" * 40, "z", 2), Hole("q" * 47, "z", 2)], LAYOUTS[backbone.model.config.model_type]
    with rows_fed(backbone) as rows, FlopCounterMode(display=False) as counter:
        denoise(backbone, holes, Decoding(steps=1))
    last = backbone.model.base_model.get_submodule(layout.layers)[-1]
    weights = [weight for part in layout.own for weight in last.get_submodule(part).parameters() if weight.dim() == 2]
    tokens, cost = sum(backbone.codec.canvas(hole, 0).size for hole in holes), backbone.cost
    skipped = (tokens - 4) * 2 * sum(weight.numel() for weight in weights)
    counts = counter.get_flop_counts()["Global"]
    products = counts.get(torch.ops.aten.mm, 0) + counts.get(torch.ops.aten.addmm, 0)
    assert rows == [2] and products == tokens * cost.token - skipped + 4 * cost.prediction


def test_the_memo_is_bounded_and_forgets_when_the_weights_change(model_folder):
    backbone = load_backbone(model_folder("modernbert"), "cpu")
    engine, prompts = (
        RolloutEngine(backbone, Decoding(length=8, steps=2), cache=RolloutCache(2000)),
        list("abcdefghijkl"),
    )
    before = engine.denoise(prompts, [[]] * 12, 0)
    with rows_fed(backbone) as rows:
        assert engine.denoise(prompts, [[]] * 12, 0) == before
    assert 0 < engine.cache.entries.currsize <= 2000 and 0 < rows[0] < 12
    backbone.model.head.dense.weight.neg_()
    after = engine.denoise(prompts, [[]] * 12, 0)
    assert after == denoise(backbone, prompts, engine.decoding) != before
    weight = backbone.model.head.dense.weight
    weight.grad = weight.sign()
    torch.optim.AdamW([weight], lr=1.0, fused=True).step()  # which doesn't count as an update of the tensor
    assert engine.denoise(prompts, [[]] * 12, 0) == denoise(backbone, prompts, engine.decoding) != after


def test_a_journal_outlives_its_process_and_a_cut_line(backbone, tmp_path):
    first, second = (RolloutEngine(backbone, Decoding(length=8, steps=2, snap=1)) for _ in range(2))
    first.keep_cache_in(tmp_path)
    made = first.denoise(["a", "b"], [[Anchor("q", 3)], []], 0)
    (journal,) = tmp_path.iterdir()
    journal.write_text(journal.read_text() + '{"cut')
    second.keep_cache_in(tmp_path)
    with rows_fed(backbone) as rows:
        assert second.denoise(["a", "b"], [[Anchor("q", 3)], []], 0) == made
    assert not rows and second.seconds_saved > 0


@pytest.mark.parametrize("name", ["sdar", "llada2", "nemotron"])
def test_a_long_prompt_is_read_in_chunks_to_the_same_effect(conformance, name, monkeypatch):
    backbone, decoding = conformance(name), Decoding(length=8, temperature=1.0)
    prompts, widths = ["for x in xs: y = x + 1 " * count for count in (1, 7, 8)], []
    whole = denoise(backbone, prompts, decoding)
    monkeypatch.setattr("anchordlm.denoising.batch._PREFILL", 32)
    with backbone.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: widths.append(ids[0].shape[1])):
        chunked = denoise(backbone, prompts, decoding)
    assert [rollout.token_ids for rollout in chunked] == [rollout.token_ids for rollout in whole]
    assert [rollout.score for rollout in chunked] == pytest.approx([rollout.score for rollout in whole], abs=1e-4)
    assert max(widths) <= 64 < len(backbone.codec.encode(prompts[-1]))


@pytest.mark.parametrize(("name", "shift"), [("llada2", False), ("sdar", False), ("sdar", True), ("nemotron", False)])
def test_a_block_models_first_passes_read_each_prompt_once_and_in_chunks(conformance, monkeypatch, name, shift):
    backbone, shapes = conformance(name), []
    codec = backbone.codec
    monkeypatch.setattr(codec, "shift", shift)
    monkeypatch.setattr("anchordlm.denoising.batch._PREFILL", 32)
    prompts = [Hole("x = y + 1; " * 11 + "z" * more, "\nprint(x)") for more in range(5)] + ["for x in xs " * 9, "a"]
    canvases = [codec.canvas(prompt, 8) for prompt in prompts]
    starts = [(canvas, codec.pin([Anchor("q", place)], 8)) for canvas in canvases for place in range(6)]
    with backbone.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: shapes.append(ids[0].shape)):
        states = first_states(backbone, starts, None)
    for (canvas, pinned), hidden in zip(starts, states, strict=True):
        batch = Batch(backbone, [canvas], [pinned])
        expected = batch.states(batch.whole(), torch.zeros(8, dtype=torch.long), torch.arange(8)).hidden
        torch.testing.assert_close(hidden, expected, atol=1e-4, rtol=1e-4)
    assert max(width for _, width in shapes) <= 64
    assert sum(rows * width for rows, width in shapes) < 0.6 * sum(canvas.size for canvas, _ in starts)


@pytest.mark.parametrize("order", ["confidence", "left_to_right", "context", "anchors", "margin"])
def test_a_holes_first_step_takes_no_pass_if_its_top_tokens_are_remembered(backbone, order):
    engine = RolloutEngine(backbone, Decoding(steps=3, order=order))
    engine.denoise([Hole("for x in ", ": pass", (1, 8))], [[Anchor("q", 0)]], 0)  # it looks at each length
    holes = [Hole("for x in ", ": pass", length) for length in (1, 5, 8)]
    with rows_fed(backbone) as rows:
        made = engine.denoise(holes, [[]] * 3, 0)
    assert sum(rows) == (7 if order == "margin" else 4)
    plain = denoise(backbone, holes, engine.decoding)
    assert [replace(rollout, score=0) for rollout in made] == [replace(rollout, score=0) for rollout in plain]
    assert [rollout.score for rollout in made] == pytest.approx([rollout.score for rollout in plain], abs=1e-4)
