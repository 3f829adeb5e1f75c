"""The rollout engine: propose, denoise, grade. Training, evaluation, `generate` and lm-eval all go through it."""

import random
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple, Self

from anchordlm import rewards
from anchordlm.backbones.backbone import Backbone
from anchordlm.backbones.loading import load_backbone
from anchordlm.backbones.settings import BackboneSettings
from anchordlm.core.canvas import Anchor, Canvas, Prompt, Rollout, canvas_lengths
from anchordlm.core.decoding import Decoding
from anchordlm.core.limits import AnchorLimits
from anchordlm.core.task import Task, with_length
from anchordlm.denoising.first_passes import sharing_first_passes
from anchordlm.denoising.lengths import look_flops
from anchordlm.denoising.memo import Memo
from anchordlm.denoising.sampler import stream
from anchordlm.policy.format import Proposal, canvas_length, read_proposal, unless_barred, write_anchors
from anchordlm.policy.policy import Policy
from anchordlm.policy.spans import draw_spans
from anchordlm.rewards.grader import Grade, Grader
from anchordlm.utils import distributed
from anchordlm.utils.digests import digest
from anchordlm.utils.seeds import derive_seed
from anchordlm.utils.validation import validate

Proposer = Callable[[Sequence[Any]], list[Proposal]]  # a proposal for each task or prompt
_FEWEST_ROWS = 8  # splitting a smaller batch, to overlap its tests, would leave a GPU idle
_TESTING = ThreadPoolExecutor(1, "anchordlm-tests")


class RolloutBatch(NamedTuple):
    proposals: list[Proposal]
    rollouts: list[Rollout]
    grades: list[Grade]  # empty if the engine has no grader
    seconds: dict[str, float]  # for propose, denoise and rewards


@dataclass(frozen=True)
class RolloutEngine:
    backbone: Backbone
    decoding: Decoding
    grader: Grader | None = None
    batch_size: int | None = None
    limits: AnchorLimits = field(default_factory=AnchorLimits)
    stop_early: bool = True
    memo: Memo | None = field(default_factory=Memo)  # engines that `replace` makes of this one share it
    best_of: int = 1  # samples of each rollout, of which the one with the highest `score` is kept

    def run(
        self,
        tasks: Sequence[Any],
        seeds: int | Sequence[int],
        proposer: Proposer | None = None,
        hint: Callable[[Task, Sequence[Anchor]], Task] | None = None,
    ) -> RolloutBatch:
        """Roll out each task around its proposal. With `hint`, that puts the anchors in the prompt and none is pinned.

        An engine with no grader takes bare prompts too.
        """
        start = perf_counter()
        with sharing_first_passes(self.backbone):
            proposals = self.propose(tasks, proposer)
            shown = [with_length(task, proposal.length) for task, proposal in zip(tasks, proposals, strict=True)]
            anchors = [proposal.anchors for proposal in proposals]
            if hint:
                shown, anchors = list(map(hint, shown, anchors)), [()] * len(tasks)
            proposed = perf_counter()
            rollouts = self.denoise(shown, anchors, seeds)
        denoised = perf_counter()
        grades = self.grade(tasks, rollouts) if self.grader else []
        seconds = {"propose": proposed - start, "denoise": denoised - proposed, "rewards": perf_counter() - denoised}
        return RolloutBatch(proposals, rollouts, grades, seconds)

    def propose(self, tasks: Sequence[Prompt | Task], proposer: Proposer | None) -> list[Proposal]:
        """A proposal that holds a barred answer is invalid."""
        proposals = proposer(tasks) if proposer else [Proposal("")] * len(tasks)
        return [
            unless_barred(task, proposal, self.limits) if isinstance(task, Task) else proposal
            for task, proposal in zip(tasks, proposals, strict=True)
        ]

    def denoise(
        self, tasks: Sequence[Any], anchors: Sequence[Sequence[Anchor]], seeds: int | Sequence[int]
    ) -> list[Rollout]:
        """Each batch's tests run while the next batch is denoised, and `grade` finds their verdicts remembered."""
        if self.best_of > 1:
            return self._best_samples(tasks, anchors, seeds)
        done: dict[int, Rollout] = {}
        testing = []
        halved = max(_FEWEST_ROWS, -(-len(tasks) // 2)) if self.overlaps else None
        for batch in replace(self, batch_size=self.batch_size or halved).stream(tasks, anchors, seeds):
            done |= batch
            if self.overlaps and len(done) < len(tasks):
                texts = {index: rollout.text for index, rollout in batch.items() if tasks[index].is_graded}
                testing.append(_TESTING.submit(rewards.verdicts, [tasks[index] for index in texts], [*texts.values()]))
        for future in testing:
            future.exception()  # waits; `grade` meets any error again, and reports it
        return [done[index] for index in range(len(tasks))]

    def _best_samples(
        self, tasks: Sequence[Any], anchors: Sequence[Sequence[Anchor]], seeds: int | Sequence[int]
    ) -> list[Rollout]:
        """The one that is kept bears the cost of all. They share their looks at a hole's lengths."""
        rows = [row for row in range(len(tasks)) for _ in range(self.best_of)]
        if not isinstance(seeds, int):
            seeds = [derive_seed(seed, sample) for seed in seeds for sample in range(self.best_of)]
        sampler = replace(self, best_of=1, grader=None)
        samples = sampler.denoise([tasks[row] for row in rows], [anchors[row] for row in rows], seeds)
        groups = (samples[start : start + self.best_of] for start in range(0, len(rows), self.best_of))
        return [
            replace(
                max(group, key=lambda sample: sample.score),
                forward_passes=sum(sample.forward_passes - passes for sample in group) + passes,
                flops=sum(sample.flops - flops for sample in group) + flops,
            )
            for group, (passes, flops) in zip(groups, map(self.length_cost, tasks), strict=True)
        ]

    def length_cost(self, task: Prompt | Task) -> tuple[int, int]:
        """The passes and FLOPs that the sampler spends on choosing a hole's length. Resizing it takes none."""
        (prompt,) = self.backbone.codec.prompts([task])
        if len(lengths := canvas_lengths(prompt, self.decoding.length)) == 1 or self.decoding.resize:
            return 0, 0
        canvas = self.backbone.codec.canvas(prompt, self.decoding.length)
        return len(lengths), look_flops(self.backbone, canvas, lengths)

    def stream(
        self,
        prompts: Sequence[Prompt | Task] | list[Canvas],
        anchors: Sequence[Sequence[Anchor]],
        seeds: int | Sequence[int],
    ) -> Iterator[dict[int, Rollout]]:
        """Each batch's rollouts as it finishes, by their prompts' indices."""
        savings: dict[str, Any] = {"stop_early": self.stop_early, "memo": self.memo}
        return stream(self.backbone, prompts, self.decoding, anchors, seeds, self.batch_size, **savings)

    def keep_memo_in(self, folder: Path) -> None:
        """So that a stopped job resumes exactly. The folder is for one backbone, and each process has a file there."""
        assert self.memo is not None
        self.memo.keep_in(folder / f"{digest([*self.identity, distributed.rank()])}.jsonl")

    @property
    def memo_folder(self) -> Path | None:
        """None once the backbone's weights have changed."""
        if self.memo:
            self.memo.follow(self.backbone)
        return self.memo.journal.parent if self.memo and self.memo.journal else None

    @property
    def identity(self) -> tuple[Any, ...]:
        """What may differ between two processes that load one backbone, and would change its predictions."""
        return self.backbone.revision, self.backbone.dtype, self.backbone.device.type

    @property
    def seconds_saved(self) -> float:
        """By remembered rollouts, so far."""
        return self.memo.seconds_saved if self.memo else 0.0

    def grade(self, tasks: Sequence[Task], rollouts: Sequence[Rollout]) -> list[Grade]:
        assert self.grader is not None
        anchors, texts = [rollout.anchors for rollout in rollouts], [rollout.text for rollout in rollouts]
        written = [self.backbone.codec.written(rollout.token_ids) for rollout in rollouts]
        return self.grader.grade(tasks, anchors, texts, written)

    def during(self, trainer_state: Any) -> Self:
        """This engine within a training step, whose state a reward written for TRL may read."""
        assert self.grader is not None
        return replace(self, grader=self.grader.during(trainer_state))

    @property
    def overlaps(self) -> bool:
        """On a CPU, tests would only take the cores from the backbone."""
        return self.grader is not None and self.backbone.device.type != "cpu"

    def with_decoding(self, **changes: Any) -> Self:
        return replace(self, decoding=validate(Decoding, self.decoding.model_dump(exclude_unset=True) | changes))

    def length(self, task: Task) -> int:
        """The most tokens that the backbone fills for this task."""
        return canvas_length(self.backbone.codec.prompt(task), self.decoding.length)

    def true_length(self, task: Task) -> int | None:
        """The reference's tokens, where the hole is open."""
        return len(self.backbone.codec.encode(task.reference)) if task.is_open and task.reference else None

    def policy_proposer(self, policy: Policy) -> Proposer:
        return lambda tasks: policy.proposals(self.backbone, tasks, self.decoding, limits=self.limits)

    def proposal(self, task: Task, anchors: Sequence[Anchor]) -> Proposal:
        """Given anchors, held to the limits as a policy's are."""
        return read_proposal(write_anchors(anchors), self.backbone.codec, self.length(task), self.limits)

    def spans(self, task: Task, answer: str | None, rng: random.Random, weights: Sequence[float] = ()) -> list[Anchor]:
        """Random spans of an answer, at their true places."""
        return draw_spans(task, answer or "", self.backbone.codec, self.length(task), self.limits, rng, weights)


def load_engine(settings: BackboneSettings, device: Any, decoding: Decoding, grader: Grader | None) -> RolloutEngine:
    speed: dict[str, Any] = {"compile": settings.compile, "cuda_graphs": settings.cuda_graphs}
    backbone = load_backbone(settings.model, device, settings.dtype, **settings.options, **speed)
    return RolloutEngine(backbone, decoding, grader, settings.batch_size)
