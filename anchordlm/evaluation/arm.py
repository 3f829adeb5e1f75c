"""The interface of an arm. Nothing here imports torch."""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from anchordlm.core.canvas import Anchor, are_anchors
from anchordlm.core.limits import AnchorLimits
from anchordlm.core.task import Task, with_length
from anchordlm.policy.format import Proposal
from anchordlm.utils.errors import InputError
from anchordlm.utils.seeds import derive_seed

if TYPE_CHECKING:
    from anchordlm.evaluation.runner import ArmRunner
    from anchordlm.evaluation.specs import EnvSpec, PolicySpec


class Arm:
    """One way to answer the held-out tasks: a row of the results table. All arms share their tasks and noise.

    Subclass it, and list the class among the arms as `file.py:Class`. Override `anchors`, `decoding` or both. With
    `borrows_anchors`, `self.policy_anchors[task.task_id]` holds what the policy pinned, and the row bears its cost.

    Example:
        >>> class Opening(Arm):
        ...     description = "every answer opens with def"
        ...
        ...     def anchors(self, task, rng):
        ...         return [Anchor("def", 0)]
    """

    name: ClassVar[str]  # by default the class's own
    description: ClassVar[str] = ""
    needs_policy: ClassVar[bool] = False
    borrows_anchors: ClassVar[bool] = False
    # What else its saved rollouts depend on.
    is_random: ClassVar[bool] = True  # on the seed, even where denoising doesn't
    pins_anchors: ClassVar[bool] = True  # on the limits of anchors
    uses_backbone: ClassVar[bool] = True
    sees_all_tasks: ClassVar[bool] = False  # on which other tasks are evaluated
    is_tuned: ClassVar[bool] = False  # on the validation tasks, and on the policy if there is one

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)
        cls.needs_policy = cls.needs_policy or cls.borrows_anchors

    def __init__(self, runner: "ArmRunner") -> None:
        """Every process builds the arm, and then gets its share of the tasks."""
        self.runner = runner
        self.borrowed = runner.by_task("policy") if self.borrows_anchors else {}
        self.policy_anchors = {
            name: [Anchor(**anchor) for anchor in (*record["anchors"], *record.get("cut_off", ()))]
            for name, record in self.borrowed.items()
        }
        try:
            self.engine = runner.engine.with_decoding(**self.decoding())
        except InputError as error:
            raise InputError(f"The decoding of the arm '{self.name}': {error}") from None
        if self.policy_anchors:
            self.engine = replace(self.engine, limits=self._limits_of_borrowed())

    def _limits_of_borrowed(self) -> AnchorLimits:
        """A scorer's template may pin more than the policy's limits allow, and a control must pin as much."""
        limits, pinned, encode = self.engine.limits, self.policy_anchors.values(), self.engine.backbone.codec.encode
        tokens = [len(encode(anchor.text)) for anchors in pinned for anchor in anchors]
        most = {
            "max_anchors": max(limits.max_anchors, *map(len, pinned)),
            "max_tokens": max([limits.max_tokens, *tokens]),
        }
        return limits.model_copy(update=most)

    @classmethod
    def obstacle(cls, env: "EnvSpec", policy: "PolicySpec | None") -> str | None:
        """Why the arm can't run, if it can't."""
        return None

    def decoding(self) -> dict[str, Any]:
        """Changes to the decoding, which is `self.runner.engine.decoding`."""
        return {}

    def anchors(self, task: Task, rng: random.Random) -> Sequence[Anchor]:
        """What to pin for this task. `rng` depends only on the seed and the task."""
        return ()

    def length(self, task: Task) -> int | None:
        """For a hole of unknown length. None leaves it to the sampler, and borrowed anchors keep the policy's."""
        return self.borrowed[task.task_id]["length"] if self.borrowed else None

    def propose(self, tasks: Sequence[Task]) -> list[Proposal]:
        lengths = [self.length(task) if task.is_open else None for task in tasks]
        tasks = list(map(with_length, tasks, lengths))
        rngs = (random.Random(derive_seed(self.runner.seed, "arm", task.task_id)) for task in tasks)
        chosen = list(map(self.anchors, tasks, rngs))
        for anchors in chosen:
            if not are_anchors(anchors):
                raise InputError(f"The arm '{self.name}' must return a list of Anchors, not {anchors!r:.80}.")
        proposals = map(self.engine.proposal, tasks, chosen)
        return [replace(proposal, length=length) for proposal, length in zip(proposals, lengths, strict=True)]

    def records(self, tasks: Sequence[Task]) -> list[dict[str, Any]]:
        """A line of rollouts.jsonl for each task."""
        return self.runner.roll_out(self.engine, tasks, self.propose, self.borrowed)
