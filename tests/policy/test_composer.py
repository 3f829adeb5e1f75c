"""The composer places what a task requires, one anchor after another."""

import json
import random
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from anchordlm import Anchor, Decoding, Hole, InputError, Task, denoise, load_policy, load_recipe, rewards, train
from anchordlm.denoising.sampler import RolloutCache
from anchordlm.policy.base import Context
from anchordlm.policy.composer import ComposerPolicy
from anchordlm.policy.layout_features import FEATURES, Query, features, outlook, read
from anchordlm.policy.layouts import Brief, Layout
from anchordlm.policy.settings import PolicySettings
from anchordlm.workflows.export import export
from anchordlm.workflows.pilot import pilot

FAMILIES = sorted(path.name for path in (Path(__file__).parents[1] / "conformance").iterdir() if path.is_dir())


def task_with(*constraints, length=None):
    return Task("t", "Go.", constraints=constraints, hole=length and Hole("Go:", ".", length), language="text")


def composer(backbone, length=24, **settings):
    policy = ComposerPolicy.new(PolicySettings(kind="composer", **settings), backbone, Decoding(length=length, steps=6))
    return policy, Context(backbone, policy.decoding, policy.card.limits, RolloutCache())


def sampled(backbone, task, count=12, **settings):
    policy, context = composer(backbone, **settings)
    return policy.sampler(context, [task])([task], count, 3.0, random.Random(0))


def empty_layout(backbone, task, length=24, **settings):
    settings = PolicySettings(kind="composer", **settings)
    return Layout(Brief.of(backbone.codec, task.shown, task.constraints, length, settings.limits, settings.composer))


@pytest.mark.parametrize("length", [None, 14, (4, 20)])
@pytest.mark.parametrize("grid", [1, 3])
def test_every_sample_pins_each_phrase_once_and_fits(backbone, length, grid):
    task = task_with("use phrase x", "use phrase if", "use lemma for", "avoid phrase no", length=length)
    proposals = sampled(backbone, task, grid=grid).proposals
    assert len({proposal.text for proposal in proposals}) > 6
    for proposal in proposals:
        size = proposal.length or length or 24
        assert not proposal.invalid and 4 < proposal.passes <= 1 + 3 * 4 and backbone.codec.fits(proposal.anchors, size)
        assert all(backbone.codec.start(anchor, size) % grid == 0 for anchor in proposal.anchors)
        assert sorted(anchor.text.strip()[0] for anchor in proposal.anchors) == ["f", "i", "x"]
        assert (proposal.length in range(4, 21)) == (length == (4, 20))


def test_the_menu_grows_as_a_sum(backbone):
    for count in (1, 2, 6):
        layout = empty_layout(backbone, task_with(*(f"use phrase {letter}" for letter in "abcdef"[:count])), 60)
        assert len(layout.moves) == count * 5


def test_what_does_not_fit_is_left_to_the_backbone(backbone):
    task = task_with("use phrase x", "use phrase y", "use phrase z z z z z z z z z z z z", length=(2, 8))
    for settings, pinned in (({}, 2), ({"max_anchors": 1}, 1)):
        proposals = sampled(backbone, task, **settings).proposals
        assert max(len(proposal.anchors) for proposal in proposals) == pinned
        assert not any(proposal.invalid for proposal in proposals)
    policy, _ = composer(backbone)
    assert policy.propose(backbone, ["A bare prompt", Hole("a", "b", "auto")]) == [[], []]


def test_the_features_are_the_backbones_own_probabilities_given_the_earlier_anchors(backbone):
    codec, layout = backbone.codec, empty_layout(backbone, task_with("use phrase x", "use phrase n", length=12))
    layout = layout.after(next(move for move in layout.moves if (move.spelling.item, move.gap) == (0, 1)))
    query = Query.of(layout)
    (reading,) = read(backbone, None, [query])
    rows = features(layout, query, reading, {})
    canvas = layout.brief.canvas
    middle = [codec.mask_id if token is None else token for token in codec.pin([Anchor(" x", 1)], 12)]
    logits = backbone.logits(torch.tensor([[*canvas.before, *middle, *canvas.after]]))[0, len(canvas.before) :]
    logits[:, sorted(codec.special_ids)] = -torch.inf
    log_probs, place = logits.log_softmax(-1), layout.placed[0].position
    expected = log_probs[[move.position for move in layout.moves], codec.encode(" n")[0]]
    parts = [FEATURES.index(name) for name in ("item_log_prob", "form_log_prob", "gap_log_prob")]
    torch.testing.assert_close(rows[:, parts].sum(1), expected, atol=0.01, rtol=0)
    seen = dict(zip(FEATURES, outlook(reading, rows).tolist(), strict=True))
    marks = [token for token in range(len(codec.tokenizer)) if not re.search(r"[\w\ufffd]", codec.decode([token]))]
    assert seen["gap_confidence"] == pytest.approx(log_probs[0].max().item(), abs=1e-3)
    assert seen["punctuation"] == pytest.approx(log_probs[0, marks].exp().sum().item(), abs=1e-3)
    assert seen["plausibility"] == pytest.approx(-(-log_probs[place, middle[place]]).log().item(), abs=1e-3)
    assert seen["next_log_prob"] == pytest.approx(expected.logsumexp(0).item(), abs=0.01)


def test_a_samples_log_probability_is_how_often_it_is_drawn(backbone):
    samples = sampled(backbone, task_with("use phrase x", length=(2, 8)), 2000, composer={"max_gap": 2})
    counts = Counter(proposal.text for proposal in samples.proposals)
    chances = {each.text: chance for each, chance in zip(samples.proposals, samples.log_probs[0].exp(), strict=True)}
    assert len(counts) > 2 and sum(chances.values()).item() == pytest.approx(1, abs=0.01) and samples.kl.item() == 0
    assert all(count / 2000 == pytest.approx(chances[text].item(), abs=0.03) for text, count in counts.items())
    assert samples.entropy == pytest.approx(-samples.log_probs.mean().item(), abs=0.06)


def test_a_fixed_rule_keeps_its_order_and_gaps_and_cached_passes_still_count(backbone, monkeypatch):
    task, (policy, context) = (
        task_with("use phrase y", "use phrase x", length=(2, 20)),
        composer(backbone, max_tokens=2),
    )
    rule = policy.rule_proposers(context, [task])["listed_1_2_0"]
    (proposal,) = rule([task])
    second = 1 + len(backbone.codec.encode(" y")) + 2
    assert [(anchor.text[:2], anchor.position) for anchor in proposal.anchors] == [(" y", 1), (" x", second)]
    assert proposal.length == second + len(backbone.codec.encode(" x"))
    monkeypatch.setattr(backbone, "masked_lm_states", lambda *_: pytest.fail("a pass was made twice"))
    assert rule([task]) == [proposal] and proposal.passes == 3


def test_the_passes_of_many_prompts_share_batches(backbone, monkeypatch):
    tasks = [replace(task_with("use phrase y", "use phrase x"), task_id=name, prompt=name) for name in "abcdef"]
    batches, real = [], backbone.masked_lm_states
    monkeypatch.setattr(backbone, "masked_lm_states", lambda ids, *rest: batches.append(len(ids)) or real(ids, *rest))
    policy, context = composer(backbone)
    policy.greedy_proposals(context, tasks)
    assert batches == [6, 6, 6]
    batches.clear()
    policy.sampler(replace(context, cache=None), tasks)(tasks, 4, 1.0, random.Random(0))
    assert len(batches) == 3 and batches[:2] == [6, 6 * 4]


def test_a_word_that_the_backbone_would_lengthen_is_guarded(backbone):
    task = task_with("use phrase x", "use phrase n", length=(8, 16))
    proposals = sampled(backbone, task, 40).proposals

    def covered(anchors_of):
        holes = [Hole("Go:", ".", proposal.length) for proposal in proposals]
        rollouts = denoise(backbone, holes, Decoding(steps=2), list(map(anchors_of, proposals)))
        return sum(rewards.constraints(task, [], rollout.text) == 1 for rollout in rollouts)

    assert covered(lambda proposal: [Anchor(each.text[:2], each.position) for each in proposal.anchors]) < 30
    assert covered(lambda proposal: proposal.anchors) == 40


@pytest.mark.parametrize("length", [None, 60, (10, 60)])
def test_a_json_skeleton_is_an_object_whatever_values_fill_its_gaps(backbone, length):
    task = task_with('use json_keys id, "a, b"', length=length)
    objects = set()
    for proposal in sampled(backbone, task, length=60).proposals:
        pins = backbone.codec.pin(proposal.anchors, proposal.length or 60)
        (seven,) = backbone.codec.encode("7")
        text = backbone.codec.decode([seven if token is None else token for token in pins])
        text = text if length else text.rstrip("7")  # a backbone ends its reply by itself
        assert rewards.constraints(task, [], text) == 1, text
        objects.add(tuple((key, type(value)) for key, value in json.loads(text).items()))
    assert len(objects) > 2  # in either order, with strings or with bare values


@pytest.mark.parametrize("family", FAMILIES)
def test_every_masked_family_writes_around_the_anchors_up_to_the_ending(conformance, family):
    backbone = conformance(family)
    policy, _ = composer(backbone, composer={"ending": "!"})
    tasks = [task_with("use phrase x", "use phrase y", length=length) for length in (None, (6, 16))]
    anchors = policy.propose(backbone, tasks)
    bare = [replace(task, constraints=()) for task in tasks]
    for task, pinned, rollout in zip(tasks, anchors, denoise(backbone, bare, policy.decoding, anchors), strict=True):
        assert len(pinned) == len(task.constraints) + 1 and pinned[-1].text == "!" and not rollout.cut_off
        assert all(anchor.text in rollout.text for anchor in pinned)
    assert rollout.text.endswith("!")


def backwards_and_tight(task, anchors, text):
    """Nothing that the backbone computes tells this, so only the reward can teach it."""
    letters = [anchor.text.strip()[0] for anchor in anchors]
    return float(letters == sorted(letters, reverse=True)) + float(bool(anchors) and anchors[0].position == 2)


@pytest.fixture(scope="module")
def recipe(model_folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("composer") / "recipe.yaml"
    rows = [{"prompt": f"{number}:<hole>.", "constraints": ["use phrase n", "use phrase x"]} for number in range(20)]
    path.with_name("tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {
        "device": "cpu",
        "env": {"name": "text", "data": "tasks.jsonl"},
        "backbone": {"model": model_folder("modernbert")},
        "decoding": {"length": 14, "steps": 2},
        "policy": {"kind": "composer"},
        "grpo": {"steps": 16, "batch_size": 32, "learning_rate": 0.5, "beta": 0.01, "save_every": 4},
        "rewards": [f"{__file__}:backwards_and_tight"],
        "evaluation": {"arms": ["untrained", "policy"], "fixed_tasks": 1},
    }
    path.write_text(json.dumps(settings))
    return path


@pytest.fixture(scope="module")
def run(recipe):
    train(load_recipe(recipe), recipe.with_name("run"))
    return recipe.with_name("run")


def test_grpo_teaches_order_and_spacing_that_no_fixed_rule_has(run, backbone, tmp_path):
    totals = {row["arm"]: row["mean_reward"] for row in json.loads((run / "results.json").read_text())["rows"]}
    assert totals["policy"] == 2 > totals["untrained"]
    task = task_with("use phrase n", "use phrase x", length=14)
    (anchors,) = load_policy(export(run, tmp_path / "exported")).propose(backbone, [task])
    assert backwards_and_tight(task, anchors, "") == 2
    assert "one anchor after another" in (run / "report.html").read_text()


def test_two_processes_learn_what_one_does_and_resume_exactly(recipe, run, python, tmp_path):
    kill = (
        "import os, signal\nfrom anchordlm import load_recipe, train\nfrom anchordlm.training.loop import _Recorder\n"
    )
    kill += "real = _Recorder.on_step_end\n"
    kill += "def end(self, args, state, *rest, **more):\n"
    kill += "    if state.global_step == int(os.environ['LAST']): os.kill(os.getpid(), signal.SIGKILL)\n"
    kill += "    return real(self, args, state, *rest, **more)\n_Recorder.on_step_end = end\n"
    (tmp_path / "go.py").write_text(f"{kill}train(load_recipe({str(recipe)!r}), os.environ['OUT'])\n")
    for out, last in (("broken", 6), ("broken", 0), ("unbroken", 0)):
        done = python("go.py", processes=2, cwd=tmp_path, env={"OUT": out, "LAST": str(last)}).wait()
        assert bool(done.returncode) == bool(last), done.stderr
    folders = (tmp_path / "broken", tmp_path / "unbroken", run)
    broken, unbroken, alone = (load_file(each / "policy/composer.safetensors") for each in folders)
    torch.testing.assert_close(broken, unbroken, atol=0, rtol=0)
    torch.testing.assert_close(unbroken, alone, atol=0.05, rtol=0)


def test_it_is_piloted_and_another_run_starts_from_it(recipe, run, tmp_path):
    assert pilot(load_recipe(recipe), tmp_path / "pilot", 1e-9)["hours_by_stage"]["grpo"] > 0
    changes = [f"policy={{start: {run}}}", "grpo.steps=0", "evaluation.arms=[policy]"]
    assert train(load_recipe(recipe, changes), tmp_path / "again")["rows"][-1]["mean_reward"] == 2


@pytest.mark.parametrize(
    ("constraints", "change", "message"),
    [
        (["max words 5"], "seed=0", "no task has one such as"),
        (["use json_keys a, b"], "policy.max_anchors=2", "take 3 anchors"),
        (["use phrase a"], "policy.model=gpt2", "leave policy.model out"),
        (["use phrase a"], "policy={kind: scorer, composer: {max_gap: 2}}", "policy.kind=composer"),
    ],
)
def test_what_it_cannot_do_is_refused_before_weights_load(recipe, tmp_path, no_weights, constraints, change, message):
    rows = [json.dumps({"prompt": f"Task {number}", "constraints": constraints}) for number in range(20)]
    (tmp_path / "tasks.jsonl").write_text("\n".join(rows))
    with pytest.raises(InputError, match=message):
        train(load_recipe(recipe, [f"env.data={tmp_path / 'tasks.jsonl'}", change]), tmp_path / "run")
