import random
from contextlib import contextmanager

import pytest
import torch

from anchordlm import Anchor, AnchorError, Decoding, Hole, InputError, Task, denoise, load_backbone

ORDERS = ["confidence", "margin", "entropy", "random", "left_to_right"]


def random_rows(rng, count):
    prompts, anchors = [], []
    for _ in range(count):
        text = "".join(rng.choices("abc xyz(", k=rng.randint(25, 34)))
        prompts.append(Hole(text[:9], text[9:], rng.randint(8, 12)) if rng.random() < 0.5 else text)
        anchors.append(rng.sample([Anchor("q", rng.randint(0, 2)), Anchor("zq", rng.randint(3, 6))], rng.randint(0, 2)))
    return prompts, anchors


@contextmanager
def head_inputs(backbone):
    """How many positions the vocabulary head is given, call by call."""
    sizes = []
    head = backbone.model.get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].shape[:-1].numel())):
        yield sizes


@pytest.mark.parametrize("kind", ["modernbert", "bert", "roberta"])
@pytest.mark.parametrize("order", ORDERS)
def test_a_row_ignores_its_neighbours_and_keeps_its_anchors(model_folder, kind, order):
    backbone, rng = load_backbone(model_folder(kind), device="cpu"), random.Random(kind + order)
    for temperature in (0.0, 0.8):
        decoding = Decoding(
            length=12,
            steps=rng.randint(3, 13),
            block=rng.choice([None, 4, 5]),
            order=order,
            temperature=temperature,
            schedule=rng.choice(["even", "proportional"]),
            snap=rng.choice([0, 2]),
        )
        prompts, anchors = random_rows(rng, 6)
        together = denoise(backbone, prompts, decoding, anchors, list(range(6)))
        for row, rollout in enumerate(together):
            assert denoise(backbone, [prompts[row]], decoding, [anchors[row]], [row]) == [rollout]
            assert backbone.codec.mask_id not in rollout.token_ids
            assert max(rollout.set_at) <= decoding.steps
            assert [anchor.text for anchor in rollout.anchors] == [anchor.text for anchor in anchors[row]]
            for anchor in rollout.anchors:
                ids = backbone.codec.encode(anchor.text)
                assert rollout.token_ids[anchor.position : anchor.position + len(ids)] == ids


def test_a_task_is_shown_with_its_constraints_or_as_a_hole_of_its_true_length(backbone):
    tasks = [Task("a", "p", constraints="use name y"), Task("b", "p", reference="zqz", hole=Hole("a", "b"))]
    assert denoise(backbone, tasks) == denoise(backbone, ["p\nUse the name y.", Hole("a", "b", 3)])


def test_seeds(backbone):
    decoding = Decoding(length=12, steps=3, temperature=2.0)
    first, second = denoise(backbone, ["x", "x"], decoding, seed=7)
    assert first != second
    assert denoise(backbone, ["x"], decoding, seed=7) == [first]
    assert denoise(backbone, ["x"], decoding, seed=8) != [first]
    first, second = denoise(backbone, ["x", "x"], decoding, seed=[5, 5])
    assert first == second


def test_left_to_right_steps_over_an_anchor(backbone):
    (rollout,) = denoise(backbone, ["x"], Decoding(length=7, steps=3, order="left_to_right"), [[Anchor("zq", 1)]])
    assert rollout.set_at == [1, 0, 0, 1, 2, 2, 3]


def test_blocks_finish_in_turn(backbone):
    (rollout,) = denoise(backbone, ["x"], Decoding(length=12, steps=6, block=4, order="random"))
    assert [sorted(rollout.set_at[start : start + 4]) for start in (0, 4, 8)] == [
        [1, 1, 2, 2],
        [3, 3, 4, 4],
        [5, 5, 6, 6],
    ]


def test_the_head_runs_only_on_masks_of_the_open_block_and_once_for_equal_rows(backbone):
    with head_inputs(backbone) as sizes:
        denoise(backbone, ["a long prompt"] * 5, Decoding(length=8, steps=4, block=4), [[Anchor("q", 1)]] * 5)
    assert sizes == [3, 1, 4, 2]


def test_a_fully_anchored_canvas_needs_no_forward_pass(backbone):
    full, other = denoise(backbone, ["x", "x"], Decoding(length=2), [[Anchor("zq", 0)], []])
    assert (full.text, full.forward_passes, other.forward_passes) == ("zq", 0, 2)
    assert denoise(backbone, ["x"], Decoding(length=2), [[Anchor("zq", 0)]]) == [full]
    assert denoise(backbone, []) == []


def test_a_response_is_cut_at_the_end_token_and_a_hole_never_holds_one(model_folder):
    backbone = load_backbone(model_folder("bert"), device="cpu")
    backbone.model.get_output_embeddings().bias[backbone.codec.end_id] = 100
    anchors = [[Anchor("zq", 0), Anchor("q", 4)], []]
    response, hole = denoise(backbone, ["x", Hole("a", "b")], Decoding(length=6), anchors)
    assert response.text == "zq"
    assert len(response.token_ids) == len(hole.token_ids) == 6
    assert not set(hole.token_ids) & backbone.codec.special_ids


def test_the_name_of_a_special_token_stays_text(backbone):
    (rollout,) = denoise(backbone, [Hole("<mask>", "", 12)], anchors=[[Anchor("<mask>", 0)]])
    assert rollout.text.startswith("<mask>")


def test_snap_picks_the_likeliest_nearby_place(backbone):
    codec, length = backbone.codec, 10
    canvas = codec.canvas("def add(", length)
    logits = backbone.logits(torch.tensor([[*canvas.before, *[codec.mask_id] * length, *canvas.after]]))[0]
    logits[:, [codec.mask_id, codec.pad_id]] = -torch.inf
    table, (z, q) = logits.log_softmax(-1)[len(canvas.before) :], codec.encode("zq")
    homes = range(length - 1)
    with head_inputs(backbone) as sizes:
        rollouts = denoise(
            backbone,
            ["def add("] * 9,
            Decoding(length=length, steps=1, snap=True),
            [[Anchor("zq", at)] for at in homes],
        )
    best = [max((p for p in homes if abs(p - at) <= 2), key=lambda p: table[p, z] + table[p + 1, q]) for at in homes]
    assert [rollout.anchors[0].position for rollout in rollouts] == best != list(homes)
    assert sizes[0] == length  # one pass for all nine
    assert rollouts[0].forward_passes == 2


@pytest.mark.parametrize(
    ("anchors", "reason"),
    [
        ([Anchor("zq", 7)], "out_of_range"),
        ([Anchor("q", -99)], "out_of_range"),
        ([Anchor("zq", 1), Anchor("q", 2)], "overlapping"),
        ([Anchor("", 1)], "malformed"),
    ],
)
@pytest.mark.parametrize("snap", [0, 2])
def test_anchors_that_cannot_be_pinned_are_refused(backbone, anchors, reason, snap):
    with pytest.raises(AnchorError) as raised:
        denoise(backbone, ["x"], Decoding(length=8, snap=snap), [anchors])
    assert raised.value.reason == reason


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompts": "x"}, "must be a list"),
        ({"anchors": [Anchor("q", 0)]}, "one list for each"),
        ({"prompts": [[{"role": "user"}]]}, "A message must look like"),
        ({"anchors": [[Anchor(3, "q")]]}, "text, then position"),
        ({"seed": [1, 2]}, "2 seeds for 1 prompts"),
        ({"decoding": Decoding(length=500)}, "context of 400"),
        ({"decoding": Decoding(length=16, block=4, steps=3)}, "4 blocks, too many for 3 steps"),
        ({"prompts": [Hole("a", "b", 0)]}, "at least 1 token"),
    ],
)
def test_bad_arguments_name_the_fix(backbone, arguments, message):
    with pytest.raises(InputError, match=message):
        denoise(backbone, **{"prompts": ["x"], **arguments})
