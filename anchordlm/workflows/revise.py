"""Revise drafts with a trained reviser, or with a fixed rule."""

from collections.abc import Callable, Sequence
from contextvars import copy_context
from dataclasses import replace
from functools import partial

from anchordlm.backbones.backbone import Backbone
from anchordlm.backbones.loading import load_backbone
from anchordlm.backbones.settings import SCRATCH
from anchordlm.core.canvas import Rollout, Rollouts
from anchordlm.core.decoding import Decoding
from anchordlm.core.task import Task
from anchordlm.denoising.drafts import Draft
from anchordlm.policy.base import Policy
from anchordlm.policy.card import read_policy_card
from anchordlm.policy.loading import find_policy, load_policy
from anchordlm.policy.reviser.attempts import ON_EDIT, OnEdit, Version
from anchordlm.policy.reviser.policy import ReviserPolicy
from anchordlm.policy.reviser.view import DraftLines
from anchordlm.policy.settings import REVISER, PolicySettings
from anchordlm.rewards.tries import Try
from anchordlm.utils.errors import InputError
from anchordlm.utils.validation import validate
from anchordlm.workflows.generate import Generator, Request

BACKBONE, CAUSAL_LM = "answerdotai/ModernBERT-large", "HuggingFaceTB/SmolLM2-360M-Instruct"  # the command's defaults


def revise(
    backbone: Backbone,
    tasks: Sequence[Task],
    policy: Policy | None = None,
    tries: int = 1,
    *,
    decoding: Decoding | None = None,
    seed: int = 0,
    on_edit: OnEdit | None = None,
) -> list[Rollout]:
    """Revise each task's draft, by having the frozen backbone rewrite some of its spans.

    A draft that passes its `examples` and meets its constraints is kept. Otherwise edits are tested until one passes.
    When the tries run out, one more edit is returned untested, if it compiles. So the result may be wrong. A task's
    `tests` are never read.

    Args:
        backbone: A backbone with masks, from `load_backbone`.
        tasks: The `Task`s. One with no `draft` starts from the backbone's own answer.
        policy: A reviser, from `load_policy`. By default a fixed rule chooses the edits.
        tries: How often each task's `examples` may be run. The first run tests the draft itself.
        decoding: How the backbone denoises. By default the policy's own.
        seed: The seed of the noise, if the decoding is random.
        on_edit: A callback for progress. It gets each edit's `Revision`, and whether that became the new draft.

    Returns:
        A `Rollout` for each task. Its `text` is the whole revised draft, its `anchors` are the spans that stayed, and
            its `revisions` are the changes. `forward_passes`, `flops` and `tries` count all that was spent.

    Examples:
        >>> draft = "def largest(numbers):\\n    return min(numbers)\\n"
        >>> task = Task("largest", "", draft=draft, examples=["assert largest([1, 2]) == 2"])
        >>> revise(backbone, [task], tries=3)[0].text
        'def largest(numbers):\\n    return max(numbers)\\n'
    """
    if not isinstance(tasks, Sequence) or not all(isinstance(task, Task) for task in tasks):
        raise InputError("tasks must be a list of Tasks, such as [Task(id, prompt, draft=..., examples=[...])].")
    if not isinstance(policy, ReviserPolicy | None):
        raise InputError("The policy must be a reviser, from load_policy. Train one with policy.kind=reviser.")
    stated = decoding.model_dump(exclude_unset=True) if decoding else {}
    decoding = validate(Decoding, stated | {"tries": tries})
    policy = policy or untrained_reviser(backbone, tasks)
    policy.check_backbone(backbone)
    context = copy_context()
    context.run(ON_EDIT.set, on_edit)
    return Rollouts(
        replace(proposal.rollout, forward_passes=proposal.passes, flops=proposal.flops).spelled_by(backbone.codec)
        for proposal in context.run(policy.proposals, backbone, tasks, decoding, seed=seed)
        if proposal.rollout
    )


def untrained_reviser(backbone: Backbone, tasks: Sequence[Task], model: str = SCRATCH) -> ReviserPolicy:
    """Return a reviser that follows its default rule. `model` names a causal LM to read the drafts too."""
    settings = ReviserPolicy.resolve(PolicySettings(kind=REVISER, model=model), tasks, {})
    return ReviserPolicy.new(settings, backbone, backbone.decoding)


class Models:
    """The models that `anchordlm revise` is given, or its defaults. Only `load` reads any weights."""

    def __init__(self, policy: str | None, backbone: str | None, causal_lm: str | None) -> None:
        if policy and not (card := read_policy_card(find_policy(policy))).revises:
            raise InputError(f"{policy} is a {card.kind}, and no reviser. Leave out --policy, or train repair_cpu.")
        self._checked = Generator(Request(Decoding(), backbone or (None if policy else BACKBONE), policy=policy))
        given = SCRATCH if causal_lm == "none" else causal_lm or CAUSAL_LM
        self._causal_lm = self._checked.card.base_model if self._checked.card else given
        self.names = [name for name in (self._checked.name, self._causal_lm) if name != SCRATCH]

    def check(self, task: Task, tried: Try) -> list[tuple[int, int]]:
        """Refuse models that can't revise this draft. Return the first and last line of each section to be read."""
        codec, text = self._checked.codec, task.draft or ""
        ReviserPolicy.check(PolicySettings(kind=REVISER, model=self._causal_lm), [task], codec, 0)
        lines = DraftLines(Version(task, Draft(codec, task.prompt, text).rollout(), tried))
        return [(lines.number(start), lines.number(end - 1)) for start, end in lines.sections()]

    def load(self, task: Task) -> Callable[..., list[Rollout]]:
        """Load the weights, and return `revise` with its backbone and its policy given."""
        checked = self._checked
        backbone = load_backbone(checked.name, revision=checked.spec.revision, **checked.options)
        if checked.folder:
            return partial(revise, backbone, policy=load_policy(checked.folder, backbone=checked.name))
        return partial(revise, backbone, policy=untrained_reviser(backbone, [task], self._causal_lm))
