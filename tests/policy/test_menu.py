import pytest
import torch

from anchordlm import (
    Anchor,
    Candidate,
    Constraint,
    Decoding,
    Hole,
    InputError,
    PromptView,
    Task,
    denoise,
)
from anchordlm.core.anchor_settings import AnchorLimits
from anchordlm.policy import candidates
from anchordlm.policy.base import Context
from anchordlm.policy.candidates import SOURCES, load_source
from anchordlm.policy.menu import FAULTS, FEATURES, build_menu, faults, gather_offers
from anchordlm.policy.scorer import ScorerPolicy
from anchordlm.policy.settings import PolicySettings, SourceSettings

PROGRAM = "import math\n\ndef area(r):\n{}\n"


def view_of(backbone, prompt, constraints=()):
    return PromptView(backbone, prompt, constraints, Decoding(length=9, steps=2), AnchorLimits(max_tokens=6), None)


def menu_of(view, sources, is_barred):
    return build_menu(view, gather_offers(view, sources, is_barred))


@pytest.mark.parametrize("family", ["modernbert", "llada", "dream", "llada2"])
@pytest.mark.parametrize("prompt", ["Add a and b.", Hole("def add(a, b):", " + b", (6, 8))], ids=["response", "hole"])
def test_a_menu_holds_distinct_valid_choices_and_pays_for_every_pass(backbone, conformance, family, prompt):
    backbone, rows = backbone if family == "modernbert" else conformance(family), []
    view = view_of(backbone, prompt, [Constraint.parse("use construct while"), Constraint.parse("avoid call sum")])
    options = {"templates": {"texts": ["if", "", "x" * 99]}}
    sources = [load_source(SourceSettings(name=name, options=options.get(name, {}))) for name in SOURCES]
    with torch.no_grad():
        menu = menu_of(view, sources, lambda anchors: any(anchor.text == ":" for anchor in anchors))
        trunk = backbone.model.base_model
        with trunk.register_forward_hook(lambda _, __, output: rows.append(len(output.last_hidden_state))):
            again = menu_of(view_of(backbone, prompt), sources[:3], lambda _: False)
    assert again.choices[0].passes == sum(rows)
    texts = {anchor.text for choice in menu.choices for anchor in choice.anchors}
    assert "while" in texts and "if" in texts and not texts & {":", "sum", "x" * 99}
    assert not menu.choices[0].anchors
    assert len({(choice.anchors, choice.length) for choice in menu.choices}) == len(menu.choices) == len(menu.states)
    assert menu.features.isfinite().all()
    for choice in menu.choices:
        assert choice.length in (range(6, 9) if isinstance(prompt, Hole) else [None])
        backbone.codec.pin(choice.anchors, choice.length or 9)


@pytest.mark.parametrize("family", ["modernbert", "llada", "llada2"])
def test_prompts_share_batches_and_each_gets_the_menu_and_cost_that_it_would_alone(backbone, conformance, family):
    backbone, rows = backbone if family == "modernbert" else conformance(family), []
    settings = PolicySettings(kind="scorer", model="scratch", scorer={"menu": ["lengths", "tokens", "drafts"]})
    policy = ScorerPolicy.new(settings, backbone, Decoding(length=6, steps=2, order="random"))
    prompts = [*(f"Add {n} and b." for n in range(6)), "Add 0 and b.", Hole("def add(a, b):", " + b", (4, 6))]
    with backbone.model.base_model.register_forward_hook(lambda _, __, out: rows.append(len(out.last_hidden_state))):
        alone = [menu for prompt in prompts for menu in policy.menus(backbone, [prompt])]
        passes_alone, rows[:] = len(rows), []
        together = list(policy.menus(backbone, prompts))
    assert len(rows) <= passes_alone / 3 and max(rows) > 6 * 4
    for ours, its_own in zip(together, alone, strict=True):
        assert ours.choices == its_own.choices
        torch.testing.assert_close(ours.features, its_own.features, atol=1e-3, rtol=1e-3)


def test_saved_menus_hold_states_only_for_a_scorer_that_reads_them(backbone):
    task, decoding = Task("t", "Add."), Decoding(length=4)
    for states, width in ((True, 2 * backbone.model.config.hidden_size), (False, 0)):
        settings = PolicySettings(kind="scorer", model="scratch", scorer={"menu": ["tokens"], "states": states})
        policy = ScorerPolicy.new(settings, backbone, decoding)
        menu = policy.cached_menus(Context(backbone, decoding, AnchorLimits()), [task])[task]
        assert menu.states.shape == (len(menu.choices), width)


def test_the_features_are_the_backbones_own_probabilities(backbone):
    hole, codec = Hole("a +", " b", 3), backbone.codec
    with torch.no_grad():
        menu = menu_of(view_of(backbone, hole), [lambda _: [Candidate([Anchor("z", 1)], None, -2.0)]], lambda _: False)
    canvas, (token,), mask = codec.canvas(hole, 0), codec.encode("z"), codec.mask_id

    def log_probs(middle):
        logits = backbone.logits([[*canvas.before, mask, middle, mask, *canvas.after]])[0, len(canvas.before) :][:3]
        logits[:, sorted(codec.special_ids)] = -torch.inf
        return logits.log_softmax(-1)

    empty, top = log_probs(mask), log_probs(token).amax(-1).exp()
    expected = {
        "confidence": (top[0] + 1 + top[2]) / 3,
        "empty_confidence": empty.amax(-1).exp().mean().log(),
        "span_log_prob": empty[1, token],
        "surprise": empty[1].max() - empty[1, token],
        "entropy": torch.special.entr(log_probs(token).exp())[[0, 2]].sum() / 3,
        "source_log_prob": -2,
        "length_3": 1,
    }
    features = dict(zip(FEATURES, menu.features[1].tolist(), strict=False))
    assert {name: features[name] for name in expected} == pytest.approx(
        {name: float(value) for name, value in expected.items()}, abs=1e-3
    )


def test_a_fault_counts_only_where_another_draft_is_free_of_it(backbone):
    def column(hole, name):
        texts = ["a", "q", "("]
        candidates = [Candidate([Anchor(text, 0)]) for text in texts]
        with torch.no_grad():
            menu = menu_of(view_of(backbone, hole), [lambda _: candidates], lambda _: False)
        return menu.features[1:, FEATURES.index(name)].tolist()

    code = Hole("def f(a):\n    return given + ", "\n", 1)
    assert (column(code, "undefined_name"), column(code, "syntax_error")) == ([0, 1, 0], [0, 0, 1])
    assert column(Hole("It was not ", " good day.", 1), "syntax_error") == [0, 0, 0]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (None, "a list of Candidates"),
        ([Candidate(Anchor("a", 0))], "lists of Anchors"),
        ([Candidate([Anchor("a", 0)], None, -float("inf"))], "must be finite"),
    ],
)
def test_a_source_that_gives_something_else_is_refused(backbone, given, message):
    with pytest.raises(InputError, match=message):
        menu_of(view_of(backbone, "Add."), [lambda _: given], lambda _: False)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("    return round(math.pi * r)", {}),
        ("    return [math.pi * x for x in r]", {}),
        ("    yield math.pi * r", {}),
        ("    return math.pi * r +", {"syntax_error": 1}),
        ("return math.pi * r", {"syntax_error": 1}),
        ("    return math.pi * r * width * height", {"undefined_name": 2}),
        ("    size = 1\n    return 3", {"unused_name": 3}),
        ("    r = r\n    math.pi\n    return r\n    return r", {"idle_statement": 3}),
        ("    print(math.pi * r)", {"missing_return": 1}),
    ],
)
def test_each_fault_is_counted(body, expected):
    counts = faults(PROGRAM.format(body))
    assert {fault: count for fault, count in counts.items() if count} == expected
    assert counts.keys() <= set(FAULTS)


def test_a_deep_program_is_no_crash():
    assert faults("x = " + "-" * 50_000 + "1") == {"syntax_error": 1}
    assert faults("x = " + "1 + " * 500 + "y")["undefined_name"] == 1


def test_a_runner_up_token_is_offered_where_the_backbone_ranks_it(backbone):
    view = PromptView(
        backbone, Hole("def add(a, b):", " + b", 6), (), Decoding(length=9, steps=2), AnchorLimits(), None
    )
    with torch.no_grad():
        (stats,) = view.forward_stats([Candidate()])
        offered = [candidate.anchors[0] for candidate in candidates.tokens(view, count=12)]
    assert len({anchor.position for anchor in offered}) > 1
    for anchor in offered:
        assert anchor.text in [view.codec.continuation([token]) for token in stats.tokens[anchor.position, 1:].tolist()]


def test_a_tie_for_the_top_token_goes_as_the_samplers_does(backbone, monkeypatch):
    head = backbone.head
    monkeypatch.setattr(backbone, "head", lambda hidden: head(hidden).clamp(max=0))
    hole = Hole("x = ", "\n", 9)
    (stats,) = PromptView(backbone, hole, (), Decoding(), AnchorLimits(), None).forward_stats([Candidate()])
    assert (stats.probabilities[:, 0] == stats.probabilities[:, 1]).any()
    assert stats.tokens[:, 0].tolist() == denoise(backbone, [hole], Decoding(steps=1))[0].token_ids
    assert all(len(set(row)) == len(row) for row in stats.tokens.tolist())
