"""The ways to revise that learn nothing, and a left-to-right model's rewriting."""

import random
from dataclasses import replace
from math import log

import pytest

from anchordlm import Decoding, Task
from anchordlm.causal_lm.baseline import Completion
from anchordlm.causal_lm.rewriting import answer
from anchordlm.core.anchor_settings import AnchorLimits
from anchordlm.core.canvas import Gap
from anchordlm.envs.mutations import edits
from anchordlm.policy.base import Context
from anchordlm.policy.reviser import baselines
from anchordlm.policy.reviser.attempts import as_it_is, first_versions, lay_out
from anchordlm.policy.reviser.view import DraftLines

HEAD = 'import math\n\n\ndef f(x):\n    """Add two: x + 2."""\n'
RIGHT = HEAD + "    if x < 0:\n        return math.inf\n    return x + 2\n"
WRONG = RIGHT.replace("return x + 2", "return x - 2")
TASK = Task("t", "Fix.", ["assert f(9) == 11"], RIGHT, draft=WRONG, examples=["assert f(5) == 7"])


def context(backbone, **decoding):
    return Context(backbone, Decoding(**decoding), AnchorLimits())


def test_mutations_repair_with_no_pass_and_keep_a_draft_that_passes(backbone):
    tasks, rates = [TASK, replace(TASK, task_id="right", draft=RIGHT)], baselines.repair_rates([TASK])
    mended, kept = baselines.mutate(context(backbone, tries=5), True, True, rates, tasks)
    assert mended.rollout.text == kept.rollout.text == RIGHT
    assert (mended.passes, mended.flops, kept.rollout.tries) == (0, 0, 1) and 1 < mended.rollout.tries <= 5


def test_a_kinds_rate_is_its_repairs_over_its_offers_with_one_more_at_the_common_rate():
    kinds = [edit.kind for edit in edits(WRONG)]
    rates = baselines.repair_rates([TASK, replace(TASK, reference=None)])
    assert rates["wrong_arithmetic"] == pytest.approx(log(2 / (kinds.count("wrong_arithmetic") + len(kinds))))
    assert rates["wrong_method"] == pytest.approx(log(1 / len(kinds)))


@pytest.mark.parametrize("span", [1, 4, "line"])
def test_random_gaps_are_distinct_and_lie_on_lines_that_may_be_edited(backbone, span):
    (draft,) = first_versions(context(backbone), [TASK])
    lines, tokens = DraftLines(draft), lay_out(context(backbone), TASK, WRONG)
    gaps = list(baselines.random_gaps(span, 8)(lines, tokens, random.Random(0)))
    assert len(set(gaps)) == len(gaps) and min(gap.length for gap in gaps) > 0
    assert {lines.number(at) for gap in gaps for at in (gap.start, gap.end - 1)} == {1, 6, 8}


def test_gaps_take_the_passes_given_and_leave_the_docstring(backbone):
    tasks, decoding = [TASK, replace(TASK, task_id="right", draft=RIGHT)], Decoding(steps=2, temperature=1.0)
    wrong, right = baselines.write_gaps(context(backbone, tries=3), baselines.bodies, 6, decoding, tasks)
    assert (wrong.passes, right.passes) == (6, 0) and wrong.rollout.text.startswith(HEAD)


def test_a_gap_of_several_blocks_gets_a_step_for_each(backbone):
    cx, start = context(backbone), len(HEAD)
    (proposal,) = baselines.write_gaps(
        cx, lambda *_: iter([Gap(start, start, 5)]), 1, Decoding(steps=1, block=2), [TASK]
    )
    assert proposal.passes == 3


@pytest.mark.parametrize(
    ("kept", "rest"),
    [
        ('def g():\n    """A."""\ndef f(a,\n      b: int) -> int:\n    import os\n    r"""B:\n    C."""\n', "    x\n"),
        ("def f(x):  # note\n", '    # why\n    return g(\ndef g():\n    """A."""\n'),
        ("", "f = lambda x: x\n"),
    ],
)
def test_the_body_starts_after_the_tested_functions_docstring_or_signature(kept, rest):
    assert baselines.body_start(TASK, kept + rest) == len(kept)


@pytest.mark.parametrize(("tries", "is_found"), [(1, False), (2, True), (9, True)])
def test_tries_choose_among_samples_from_the_likeliest_down(backbone, tries, is_found):
    task, cx = replace(TASK, draft=None), context(backbone, tries=tries)
    texts = [WRONG, "def f(:", WRONG + "\n", WRONG.replace("- 2", "- 3"), RIGHT]
    samples = [replace(as_it_is(cx, task, text), score=-rank) for rank, text in enumerate(texts)]
    (proposal,) = baselines.try_samples(cx, [task], [samples])
    assert (proposal.rollout.text == RIGHT) == is_found and proposal.rollout.tries == min(tries, 3)


def test_resampling_pays_for_each_sample_and_stops_at_a_sound_one(backbone):
    anything = Task("a", "Say it.", language="text")
    impossible = replace(anything, task_id="b", constraints=["min words 99"])
    proposals = baselines.resample(context(backbone, length=6, steps=1, tries=3), 1.0, [anything, impossible])
    assert [proposal.passes for proposal in proposals] == [1, 4]
    assert len({revision.text for revision in proposals[1].rollout.revisions}) == 3


class Scripted:
    def __init__(self, *replies):
        self.replies, self.asked = iter(replies), []

    def write(self, prompts, decoding, seeds):
        self.asked += [(prompt, decoding.temperature, seed) for prompt, seed in zip(prompts, seeds, strict=True)]
        return [Completion(next(self.replies), 5, 100, []) for _ in prompts]


def test_a_left_to_right_model_sees_the_failure_and_samples_until_the_examples_pass():
    mended = "def f(x):\n    return math.floor(x) + 2\n"
    model = Scripted("No idea.", WRONG, f"Here:\n```python\n{mended}```")
    wrong, right = answer(model, [TASK, replace(TASK, draft=RIGHT)], Decoding(tries=10), [0, 1])
    prompts, temperatures, seeds = zip(*model.asked, strict=True)
    assert WRONG in prompts[0] and "assert f(5) == 7 (got 3)" in prompts[0] and "f(9)" not in prompts[0]
    assert temperatures == (0, 0.8, 0.8) and len(set(seeds)) == 3
    assert wrong.output.text.startswith(HEAD) and wrong.output.text.rstrip().endswith(mended.rstrip())
    assert (wrong.passes, wrong.flops, wrong.tries) == (15, 300, 4)
    assert (right.output.text, right.passes, right.tries) == (RIGHT, 0, 1)


def test_with_one_try_its_only_reply_is_handed_in_untried():
    (only,) = answer(Scripted(RIGHT), [TASK], Decoding(tries=1), [0])
    assert (only.output.text, only.tries) == (RIGHT, 1)
