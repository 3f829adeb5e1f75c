"""How a notebook shows rollouts."""

import pickle
from dataclasses import asdict, replace
from xml.etree import ElementTree

import pytest

from anchordlm import Anchor, Decoding, Hole, Rollout, denoise
from anchordlm.core.canvas import Gap
from anchordlm.denoising.drafts import Draft


def parts(shown):
    """Return each coloured part of the first rollout as its text, and its step, "anchor", or "" for no step."""
    canvas = ElementTree.fromstring(shown._repr_html_().replace("&emsp;", "")).find(".//pre")
    found = []
    for part in canvas:
        if len(part) and part[0].tag == "sup":
            found.append(("".join(part[1].itertext()), int(part[0].text)))
        elif "background" in part.get("style"):
            found.append(("".join(part.itertext()), "anchor" if "bold" in part.get("style") else ""))
    return found


def written(codec, *steps):
    """Make a rollout from texts, or lists of token ids, each with the step that set it."""
    tokens = [(token, step) for part, step in steps for token in (codec.encode(part) if type(part) is str else part)]
    ids, set_at = map(list, zip(*tokens, strict=True))
    return Rollout(codec.decode(ids), ids, [], set_at, 1).spelled_by(codec)


def test_each_part_has_its_step_and_the_text_ends_at_the_end_token(backbone):
    codec = backbone.codec
    rollout = written(codec, ("def", 2), (" add", 0), ("\n", 3), ("  x", 1), ([codec.end_id], 1), ("after", 4))
    assert parts(rollout) == [("def", 2), (" add", "anchor"), ("↵", 3), ("  x", 1)]
    assert "white-space:pre-wrap" in rollout._repr_html_() and "pinned" in rollout._repr_html_()


def test_a_character_of_several_tokens_is_shown_whole_at_its_last_step(backbone):
    first, *rest = backbone.codec.encode("漢")
    assert rest and parts(written(backbone.codec, ([first], 3), (rest, 1), ("é", 0))) == [("漢", 3), ("é", "anchor")]


def test_a_deleted_position_takes_nothing_from_an_anchor(conformance):
    codec = conformance("dreamon").codec
    assert parts(written(codec, ("a", 1), ([codec.delete_id], 5), ("b", 0))) == [("a", 1), ("b", "anchor")]


def test_a_models_text_is_neither_markup_nor_maths(backbone):
    rollout = written(backbone.codec, ("<b>$x$ &lt;\x1b", 1))
    assert parts(rollout) == [("<b>$x$ &lt;\\x1b", 1)]
    assert "$x$" not in rollout._repr_html_() and "mathjax_ignore" in rollout._repr_html_()


@pytest.mark.parametrize("family", ["llada", "dream", "dreamon"])
@pytest.mark.parametrize("prompt", ["Write.", Hole("a <i> ", " b", 8)])
def test_denoise_returns_a_list_that_shows_its_rollouts(conformance, family, prompt):
    rollouts = denoise(conformance(family), [prompt] * 12, Decoding(length=8, steps=4), [[Anchor("for", 0)]] * 12)
    assert parts(rollouts) == parts(rollouts[0]) and parts(rollouts)[0] == ("for", "anchor")
    assert "first 10 of 12" in rollouts._repr_html_() and rollouts[10:]._repr_html_().count("<pre") == 2
    assert ("a &lt;i&gt; " in rollouts._repr_html_()) == isinstance(prompt, Hole)
    assert isinstance(rollouts, list) and pickle.loads(pickle.dumps(rollouts)) == list(rollouts)
    assert len(pickle.dumps(rollouts[0])) < 1000 and Rollout(**vars(rollouts[0])) == rollouts[0]
    assert vars(rollouts[0]).keys() == asdict(rollouts[0]).keys()
    rollouts[0] = rollouts[0].text
    assert rollouts._repr_html_() is None


def test_a_revised_draft_shows_what_stayed_and_what_was_replaced(backbone):
    rollout = Draft(backbone.codec, "p", "return min(x)").rollout([Gap(7, 10, 1)], ["max"])
    assert parts(rollout) == [("return ", "anchor"), ("max", ""), ("(x)", "anchor")]
    assert "Replaced" in rollout._repr_html_() and "min" in rollout._repr_html_()
    assert parts(replace(rollout).spelled_by(backbone.codec))[1] == ("max", 1)


def test_without_a_tokenizer_only_an_anchor_whose_place_is_certain_is_marked():
    rollout = Rollout("a b a", [], [Anchor("a", 2), Anchor(" b", 1)], [], 1, cut_off=[Anchor("z", 9)])
    assert parts(rollout)[:2] == [("a", ""), (" b", "anchor")] and "after the end" in rollout._repr_html_()
