"""Revise drafts with a trained reviser, or with a fixed rule."""

from collections.abc import Sequence
from dataclasses import replace

from anchordlm.backbones.backbone import Backbone
from anchordlm.backbones.settings import SCRATCH
from anchordlm.core.canvas import Rollout
from anchordlm.core.decoding import Decoding
from anchordlm.core.task import Task
from anchordlm.policy.base import Policy
from anchordlm.policy.reviser.policy import ReviserPolicy
from anchordlm.policy.settings import REVISER, PolicySettings
from anchordlm.utils.errors import InputError
from anchordlm.utils.validation import validate


def revise(
    backbone: Backbone,
    tasks: Sequence[Task],
    policy: Policy | None = None,
    tries: int = 1,
    *,
    decoding: Decoding | None = None,
    seed: int = 0,
) -> list[Rollout]:
    """Revise each task's draft: unpin some spans, and have the frozen backbone write the gaps.

    A draft that passes its `examples` is kept. Otherwise each try shows one edit to be right or wrong, and the last
    edit is returned with no try. A task's `tests` are never read.

    Args:
        backbone: A backbone with masked noise, from `load_backbone`.
        tasks: `Task`s. One with no `draft` starts from the backbone's own first rollout.
        policy: A reviser, from `load_policy`. By default a fixed rule chooses, by the backbone's doubts.
        tries: How often each task's `examples` may be run. The first run is of the draft itself.
        decoding: How the backbone denoises. By default as the policy was trained.
        seed: The seed of the noise, if the decoding is random.

    Returns:
        A `Rollout` for each task. Its `text` is the whole revised draft, its `anchors` are the spans that stayed, and
        its `revisions` are the changes. `forward_passes`, `flops` and `tries` count all that was spent.

    Example:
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
    return [
        replace(proposal.rollout, forward_passes=proposal.passes, flops=proposal.flops)
        for proposal in policy.proposals(backbone, tasks, decoding, seed=seed)
        if proposal.rollout
    ]


def untrained_reviser(backbone: Backbone, tasks: Sequence[Task], model: str = SCRATCH) -> ReviserPolicy:
    """Return a reviser that follows its default rule. `model` names a causal LM to read the drafts too."""
    settings = ReviserPolicy.resolve(PolicySettings(kind=REVISER, model=model), tasks, {})
    return ReviserPolicy.new(settings, backbone, backbone.decoding)
