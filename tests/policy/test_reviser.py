"""A reviser at work, on a tiny backbone. Its deletions need no knowledge of code, so they make real repairs."""

import json
import random
import shutil
from copy import copy
from dataclasses import replace
from pathlib import Path
from weakref import WeakSet, ref

import pytest
import torch
from safetensors.torch import load_file

from anchordlm import Decoding, Hole, InputError, Task, load_backbone, load_policy, revise
from anchordlm.backbones.backbone import Backbone
from anchordlm.causal_lm.variants import TextReader
from anchordlm.core.anchor_settings import AnchorLimits
from anchordlm.denoising.drafts import Draft
from anchordlm.policy.base import Context
from anchordlm.policy.reviser.attempts import Edit
from anchordlm.policy.reviser.network import INPUTS
from anchordlm.policy.reviser.policy import ReviserPolicy, check_can_revise
from anchordlm.policy.reviser.sources import _insertions
from anchordlm.policy.reviser.spans import deletions, lexemes, operands
from anchordlm.policy.reviser.view import DraftLines, DraftView, cut_into_sections, read_words
from anchordlm.policy.settings import PolicySettings
from anchordlm.rewards import execution
from anchordlm.rollouts.engine import RolloutEngine

EXAMPLE = Path(__file__).parents[2] / "examples" / "repair_policy"
ALL = ["deletions", "words", "lengths", "lines", "tails"]
DECODING = Decoding(length=12, steps=2)
WRONG = Task("wrong", "Double.\n", draft="def f(x):\n    return x * 2 + 1\n", examples="assert f(3) == 6")
RIGHT = replace(WRONG, task_id="right", draft="def f(x):\n    return x * 2\n")
HOPELESS = replace(WRONG, task_id="hopeless", examples="assert f(3) == 'never'")
TWO_FAULTS = replace(
    WRONG,
    draft="def f(x):\n    return -x\ndef g(x):\n    return not x\n",
    examples=["assert f(3) == 3", "assert g(5) == 5"],
)


def reviser(backbone, menu=("deletions",), **more):
    torch.manual_seed(0)
    return ReviserPolicy.new(PolicySettings(kind="reviser", reviser={"menu": list(menu)}, **more), backbone, DECODING)


def context_of(backbone, **changes):
    return Context(backbone, Decoding(**changes).over(DECODING), AnchorLimits())


def menu_of(policy, backbone, task):
    drafts = policy.drafts(context_of(backbone), [task])
    return drafts.menus[drafts.versions[task]]


@pytest.fixture
def runs(monkeypatch):
    """The task of each run in the sandbox, with no verdict remembered from another test."""
    tasks, real = [], execution._verdict
    monkeypatch.setattr(execution, "_verdicts", {})
    monkeypatch.setattr(
        execution, "_verdict", lambda task, *args, **more: tasks.append(task) or real(task, *args, **more)
    )
    return tasks


@pytest.fixture
def rows(monkeypatch):
    """The length of each row that a backbone's trunk is fed."""
    lengths, real = [], Backbone.trunk

    def trunk(self, **inputs):
        lengths.extend(map(len, inputs["input_ids"]))
        return real(self, **inputs)

    monkeypatch.setattr(Backbone, "trunk", trunk)
    return lengths


def test_a_draft_that_passes_is_kept_at_the_cost_of_one_try(backbone, rows):
    (kept,) = revise(backbone, [RIGHT], tries=5)
    assert (kept.text, kept.revisions, kept.tries, kept.forward_passes, rows) == (RIGHT.draft, (), 1, 0, [])


@pytest.mark.parametrize("draft", [WRONG.draft, "", "def f(:\n", "# only a comment", None])
def test_keeping_is_always_on_the_menu(backbone, model_folder, draft):
    menu = menu_of(reviser(backbone, ALL, model=model_folder("gpt2")), backbone, replace(WRONG, draft=draft))
    assert menu.edits[0] == Edit() and Edit() not in menu.edits[1:] and menu.features.isfinite().all()


def test_once_every_edit_has_failed_the_draft_is_kept(backbone):
    policy = reviser(backbone)
    (rollout,) = revise(backbone, [HOPELESS], policy, tries=99)
    assert (rollout.text, rollout.tries) == (HOPELESS.draft, len(menu_of(policy, backbone, HOPELESS).edits))


@pytest.mark.parametrize(
    ("menu", "task", "tries"),
    [
        *((["deletions", "words", "lengths"], HOPELESS, tries) for tries in (0, 1, 4)),
        (["deletions"], TWO_FAULTS, 30),
        (["lines"], HOPELESS, 3),
        (["tails"], replace(HOPELESS, draft=None), 3),
    ],
)
def test_tries_and_passes_are_counted_exactly(backbone, runs, rows, menu, task, tries):
    policy = reviser(backbone, menu)
    policy.network.rule[0] = -99  # so that it doesn't keep a draft that it hasn't tried
    (rollout,) = revise(backbone, [task], policy, tries)
    assert rollout.tries == len(runs) <= tries and rollout.forward_passes == len(rows) > 0
    assert rollout.tries == tries or task is TWO_FAULTS


@pytest.fixture
def batches(monkeypatch):
    """The number of rows in each pass of a backbone's trunk."""
    sizes, real = [], Backbone.trunk
    monkeypatch.setattr(
        Backbone, "trunk", lambda self, **given: sizes.append(len(given["input_ids"])) or real(self, **given)
    )
    return sizes


def variants(task, count):
    return [replace(task, task_id=name, draft=task.draft.replace("x", name)) for name in "abcdexyz"[:count]]


def test_menus_that_share_batches_are_those_built_alone(backbone, model_folder, batches):
    policy = reviser(backbone, ALL, model=model_folder("llama"))
    tasks = [TWO_FAULTS, *variants(HOPELESS, 4), replace(WRONG, draft="")]
    alone = [menu_of(policy, backbone, task) for task in tasks]
    apart = batches.copy()
    batches.clear()
    drafts = policy.drafts(context_of(backbone), tasks)
    assert sum(batches) == sum(apart) and max(apart) <= 8 and max(batches) >= 4 * 5
    for task, expected in zip(tasks, alone, strict=True):
        menu = drafts.menus[drafts.versions[task]]
        assert (menu.edits, menu.passes, menu.flops) == (expected.edits, expected.passes, expected.flops)
        torch.testing.assert_close(menu.features, expected.features, atol=0.02, rtol=0.002)


def test_the_menus_of_first_and_of_later_drafts_share_batches_in_revise_and_in_grpo(backbone, batches):
    tasks, policy = variants(TWO_FAULTS, 4), reviser(backbone)
    assert [each.forward_passes for each in revise(backbone, tasks, policy, tries=30)] == [10] * 4
    assert batches == [4 * 5, 4 * 5]
    batches.clear()
    policy.sampler(context_of(backbone, tries=2), tasks)(tasks, 32, 9.0, random.Random(0))
    first, later = batches
    assert first == 4 * 5 and later > 2 * 5


def test_the_causal_lm_holds_its_readings_of_only_one_batch_of_drafts(backbone, model_folder, monkeypatch):
    readers, most = WeakSet(), []

    def reader(*arguments):
        readers.add(made := TextReader(*arguments))
        most.append(len(readers))
        return made

    size = Draft(backbone.codec, HOPELESS.prompt, HOPELESS.draft).size
    monkeypatch.setattr("anchordlm.policy.reviser.menu.FULL_BATCH", {"cpu": 13 * size})
    monkeypatch.setattr("anchordlm.policy.reviser.view.TextReader", reader)
    revise(backbone, variants(HOPELESS, 8), reviser(backbone, ALL[:3], model=model_folder("llama")))
    assert most == [1, 2] * 4


def test_all_who_load_a_menu_share_one_copy_which_goes_with_the_last(backbone, tmp_path):
    engine, policy = RolloutEngine(backbone, DECODING), reviser(backbone)
    engine.keep_cache_in(tmp_path)
    (made,) = policy.drafts(engine.context, [WRONG]).menus.values()
    loaded, other = reviser(backbone).drafts(engine.context, [WRONG, TWO_FAULTS]).menus.values()
    assert loaded is made and other is not made
    held = ref(made)
    del made, loaded
    assert held() is None


def test_it_goes_on_from_a_better_draft_and_repairs_two_faults(backbone):
    (rollout,) = revise(backbone, [TWO_FAULTS], reviser(backbone), tries=30)
    assert rollout.text == "def f(x):\n    return x\ndef g(x):\n    return x\n"
    assert len(rollout.revisions) == 2 and rollout.revisions[0].text == rollout.revisions[1].draft


def test_a_hole_is_judged_within_its_program(backbone):
    hole = Hole("def f(x):\n    return [x ", "]\n")
    task = Task("hole", "<hole>", draft="+ 1 + 2", hole=hole, examples="assert f(5) == [7]")
    (version,) = reviser(backbone).drafts(context_of(backbone), [task]).versions.values()
    assert DraftLines(version).program("+ 2") == "def f(x):\n    return [x + 2]\n"
    assert revise(backbone, [task], reviser(backbone), tries=20)[0].text.strip() == "+ 2"


def test_a_return_can_be_moved_out_of_its_loop(backbone):
    draft = "def f(xs):\n    n = 0\n    for x in xs:\n        n += x\n        return n\n"
    task = replace(WRONG, draft=draft, examples="assert f([1, 2]) == 3")
    (rollout,) = revise(backbone, [task], reviser(backbone), tries=30)
    assert rollout.text == draft.replace("        return", "    return")


def test_an_outline_keeps_its_section_and_all_names_but_no_other_functions_body(backbone):
    first = "import os\nclass A:\n    def g(self):\n        x = 1\n        return x\n"
    task = replace(WRONG, draft=f"{first}{WRONG.draft}def h(): return 1\n")
    (version,) = reviser(backbone).drafts(context_of(backbone), [task]).versions.values()
    around = DraftLines(version).around((len(first), len(first + WRONG.draft)))
    assert around == ("import os\nclass A:\n    def g(self):\n        pass\n", "def h(): return 1\n")


def test_a_line_of_import_is_offered_below_the_docstring_and_future_imports(backbone):
    top = '"""Roots."""\nfrom __future__ import annotations\n'
    task = replace(WRONG, draft=f"{top}def f(x):\n    return math.sqrt(x)\n")
    (version,) = reviser(backbone).drafts(context_of(backbone), [task]).versions.values()
    view = DraftView(backbone, None, DraftLines(version), (0, len(task.draft)))
    read_words([view])
    _, _, (gap,) = max(_insertions(view))
    assert gap.start == gap.end == len(top)


def test_a_right_draft_that_returns_nothing_is_kept_with_no_examples(backbone):
    task = Task("greet", "", draft='def greet(name):\n    print("Hello", name)\n')
    assert revise(backbone, [task])[0].text == task.draft


def test_constants_and_the_code_after_a_long_string_are_editable_and_lines_that_did_not_run_are_not(backbone):
    lines = {
        'TEXT = """a': True,
        '"""': False,
        "class A:": False,
        "    RATES = {": True,
        "        1: -2,": True,
        "    }": True,
        "def f(": False,
        "    x,": False,
        "):": False,
        "    if x < 0:": True,
        "        return 0": False,
        "    return A.RATES[x]": True,
        "async def g():": False,
        '    """Unused."""': False,
        "    return 1": False,
    }
    task = replace(WRONG, draft="\n".join(lines), examples="assert f(1) == 2")
    (version,) = reviser(backbone).drafts(context_of(backbone), [task]).versions.values()
    assert {line: number in DraftLines(version).editable for number, line in enumerate(lines, 1)} == lines


def test_a_fenced_reply_keeps_its_prose_and_its_line_breaks(backbone):
    reply = "Voilà:\r\n```python\r\ndef f(x):\r\n\treturn x * 2 + 1\r\n```\r\nThat's all."
    (rollout,) = revise(backbone, [replace(WRONG, draft=reply)], reviser(backbone), tries=20)
    assert rollout.text == reply.replace(" + 1", "")


def test_hidden_tests_and_references_change_nothing_and_never_run(backbone, runs):
    """Which block is the answer depends on the names that tests use, and the hidden ones name the other."""
    draft = "```python\ndef f(x):\n    return x * 2 + 1\n```\nOr:\n```python\nprint(g(1)\n```"
    task, policy = replace(WRONG, draft=draft), reviser(backbone, ALL)
    hidden = replace(task, tests="assert g(1) == 'secret'", reference="def f(x): 'secret'", alternatives="'secret'")
    assert revise(backbone, [hidden], policy, tries=3) == revise(backbone, [task], policy, tries=3)
    assert torch.equal(menu_of(policy, backbone, hidden).features, menu_of(policy, backbone, task).features)
    assert runs and "secret" not in repr(runs)
    (version,) = policy.drafts(context_of(backbone), [hidden]).versions.values()
    assert version.task.tests == task.examples


def test_a_samples_log_probability_is_how_often_it_is_drawn(backbone):
    sample = reviser(backbone).sampler(context_of(backbone, tries=2), [HOPELESS, RIGHT])
    samples = sample([HOPELESS], 600, 3.0, random.Random(0))
    assert samples.kl.item() == pytest.approx(0, abs=1e-6) and samples.log_probs.requires_grad
    chances = samples.log_probs[0].exp().tolist()
    for chance in sorted(set(chances))[-3:]:
        paths = len({each.text for each, own in zip(samples.proposals, chances, strict=True) if own == chance})
        assert chances.count(chance) / 600 == pytest.approx(paths * chance, abs=4 * (chance / 600) ** 0.5)
    right = sample([RIGHT], 2, 1.0, random.Random(0))
    assert not right.log_probs.any() and right.log_probs.requires_grad


def test_a_long_draft_is_read_only_in_the_sections_that_failed(backbone, model_folder, rows, monkeypatch):
    monkeypatch.setattr("anchordlm.policy.reviser.view._SECTION", 150)
    others = [f"def other_{number}(x):\n    return x + {number}\n" for number in range(30)]
    task = replace(WRONG, draft="".join([*others[:17], WRONG.draft, *others[17:]]))
    assert len(backbone.codec.encode(task.draft)) > backbone.codec.context
    (rollout,) = revise(backbone, [task], reviser(backbone, model=model_folder("gpt2")), tries=20)
    assert rollout.text == task.draft.replace("* 2 + 1", "* 2")
    assert len(rows) == 5 and max(rows) < 170


def test_sections_cover_a_text_and_prose_on_one_line_is_cut_between_words(backbone, monkeypatch):
    monkeypatch.setattr("anchordlm.policy.reviser.view._SECTION", 30)
    assert cut_into_sections("x = 1\n" + WRONG.draft * 2) == [(0, 6), (6, 16), (16, 37), (37, 47), (47, 68)]
    assert cut_into_sections("x" * 70) == [(0, 30), (30, 60), (60, 70)] and cut_into_sections("") == [(0, 0)]
    prose = Task("prose", "", draft="one two three four five " * 3, language="text")
    assert all(prose.draft[start] == " " for start, _ in cut_into_sections(prose.draft)[1:])
    assert len(menu_of(reviser(backbone), backbone, prose).edits) > 20


def test_a_draft_that_just_fits_the_context_can_be_given_longer_gaps(model_folder, rows):
    backbone = load_backbone(model_folder("bert"), "cpu")
    backbone.codec.context = 2 + len(backbone.codec.encode(HOPELESS.draft))
    task = replace(HOPELESS, prompt="")
    for menu in (["lengths"], ["lines"]):
        assert revise(backbone, [task], reviser(backbone, menu), tries=5)[0].forward_passes
    assert max(rows) == backbone.codec.context


def test_a_draft_too_long_for_its_menu_is_refused(backbone, monkeypatch):
    task = replace(WRONG, draft=WRONG.draft * 30)
    with pytest.raises(InputError, match=r"Task wrong.*the draft take \d+ tokens.* 400\. Shorten"):
        revise(backbone, [task])
    monkeypatch.setattr("anchordlm.policy.reviser.view._SECTION", 300)
    check_can_revise(backbone.codec, [task], ["words"])
    with pytest.raises(InputError, match=r"Leave tails out of policy\.reviser\.menu"):
        check_can_revise(backbone.codec, [task], ["words", "tails"])


def test_uniform_noise_is_refused(backbone):
    codec = copy(backbone.codec)
    codec.diffusion, codec.canvas_size = "uniform", 8
    with pytest.raises(InputError, match="noise has no masks"):
        revise(replace(backbone, codec=codec), [WRONG])


def test_a_saved_reviser_chooses_as_it_did_and_needs_only_the_name_of_its_causal_lm(backbone, model_folder, tmp_path):
    reader = shutil.copytree(model_folder("llama"), tmp_path / "reader")
    policy = reviser(backbone, ALL[:3], model=str(reader))
    untrained = revise(backbone, [HOPELESS], policy)
    for weight in policy.network.parameters():
        weight.data.normal_()
    policy.save(tmp_path / "policy")
    loaded = load_policy(tmp_path / "policy", "cpu")
    assert revise(backbone, [HOPELESS], loaded) == revise(backbone, [HOPELESS], policy) != untrained
    assert [path.name for path in (tmp_path / "policy").glob("*.safetensors")] == ["reviser.safetensors"]
    assert json.loads((tmp_path / "policy/anchordlm.json").read_text())["base_model"] == str(reader)
    with pytest.raises(InputError, match=r"Use anchordlm\.revise"):
        loaded.propose(backbone, ["a prompt"])


def test_the_example_policy_has_the_inputs_that_the_code_gives():
    assert load_file(EXAMPLE / "reviser.safetensors")["linear"].shape == (len(INPUTS),)


@pytest.mark.hub
def test_the_example_policy_mends_a_wrong_operator_with_one_try():
    policy = load_policy(EXAMPLE)
    draft = 'def mean(numbers):\n    """Return the average."""\n    return sum(numbers) * len(numbers)\n'
    task = Task("mean", "", draft=draft, examples="assert mean([1, 3]) == 2")
    assert revise(load_backbone(policy.backbone), [task], policy)[0].text == draft.replace("*", "/")


def test_operands_and_deletions_follow_the_brackets():
    text = "return abs(a.b[0]) + 1  # 'note"
    *line, comment = lexemes(text)
    assert (comment.kind, line[1].kind, line[0].kind) == ("comment", "function", "keyword")
    values = {text[line[first].start : line[last].end] for first, last in operands(line)}
    assert values == {"abs(a.b[0])", "a.b[0]", "0", "1"}
    left = {
        "".join(c for at, c in enumerate(text[:22]) if not any(a <= at < b for a, b in spans))
        for spans in deletions(line)
    }
    assert {"return a.b[0] + 1", "return abs(a.b[0])", "return abs(a.b) + 1"} <= left
    assert all(each.count("(") == each.count(")") and "  " not in each for each in left)
