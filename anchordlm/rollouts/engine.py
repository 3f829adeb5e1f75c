"""The rollout engine: propose, denoise, grade. Training, evaluation, `generate` and lm-eval all go through it."""

import random
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple, Self

from anchordlm import rewards
from anchordlm.backbones.backbone import Backbone
from anchordlm.backbones.loading import load_backbone
from anchordlm.backbones.settings import BackboneSettings
from anchordlm.core.anchor_settings import AnchorLimits
from anchordlm.core.canvas import Anchor, Canvas, Prompt, Rollout, canvas_lengths
from anchordlm.core.decoding import Decoding
from anchordlm.core.task import Task, with_hole_length
from anchordlm.denoising.first_passes import first_pass_flops, sharing_first_passes
from anchordlm.denoising.sampler import RolloutCache, stream
from anchordlm.policy.base import Context, Decode, MakeRecords, Policy, uncached
from anchordlm.policy.proposals import (
    Proposal,
    Proposer,
    canvas_length,
    draw_spans,
    read_proposal,
    unless_barred,
    write_anchors,
)
from anchordlm.policy.reviser.attempts import KEEP, first_versions
from anchordlm.rewards.grader import Grade, Grader
from anchordlm.rollouts.record_files import fill_records
from anchordlm.utils import distributed
from anchordlm.utils.digests import derive_seed, digest
from anchordlm.utils.validation import validate

_CACHE_CHUNK = 32  # a policy's records are saved after every so many tasks
_FEWEST_ROWS = 8  # splitting a smaller batch, to overlap its tests, would leave a GPU idle
_TEST_THREAD = ThreadPoolExecutor(1, "anchordlm-tests")


class RolloutBatch(NamedTuple):
    proposals: list[Proposal]
    rollouts: list[Rollout]
    grades: list[Grade]  # empty if the engine has no grader
    seconds: dict[str, float]  # for propose, denoise and rewards


@dataclass(frozen=True)
class RolloutEngine:
    """A backbone with all that is needed to roll tasks out on it. Use `dataclasses.replace` to vary a field."""

    backbone: Backbone
    decoding: Decoding
    grader: Grader | None = None
    batch_size: int | None = None
    limits: AnchorLimits = field(default_factory=AnchorLimits)
    stop_early: bool = True
    cache: RolloutCache | None = field(default_factory=RolloutCache)  # shared with copies of this engine
    best_of: int = 1  # each rollout is sampled this many times, and the sample with the highest `score` is kept
    seed: int = 0  # of the noise of a policy that denoises as it chooses

    def run(
        self,
        tasks: Sequence[Any],
        seeds: int | Sequence[int],
        proposer: Proposer | None = None,
        hint: Callable[[Task, Sequence[Anchor]], Task] | None = None,
    ) -> RolloutBatch:
        """Propose, denoise and grade each task. An engine with no grader takes bare prompts too.

        `hint`, if given, writes the anchors into a task's prompt, and then no anchor is pinned. A proposer's proposals
        may all bring their own rollouts, which are then only graded.
        """
        start = perf_counter()
        with sharing_first_passes(self.backbone):
            proposals = self.propose(tasks, proposer)
            shown = [with_hole_length(task, proposal.length) for task, proposal in zip(tasks, proposals, strict=True)]
            anchors = [proposal.anchors for proposal in proposals]
            if hint:
                shown, anchors = list(map(hint, shown, anchors)), [()] * len(tasks)
            proposed = perf_counter()
            own = [proposal.rollout for proposal in proposals if proposal.rollout]
            rollouts = own or self.denoise(shown, anchors, seeds, tasks if self.grader else ())
        denoised = perf_counter()
        grades = self.grade(tasks, rollouts) if self.grader else []
        seconds = {"propose": proposed - start, "denoise": denoised - proposed, "rewards": perf_counter() - denoised}
        return RolloutBatch(proposals, rollouts, grades, seconds)

    def propose(self, tasks: Sequence[Prompt | Task], proposer: Proposer | None) -> list[Proposal]:
        """Return a proposal for each task, and mark those that hold a barred answer as invalid."""
        proposals = proposer(tasks) if proposer else [Proposal("")] * len(tasks)
        return [
            unless_barred(task, proposal, self.limits) if isinstance(task, Task) else proposal
            for task, proposal in zip(tasks, proposals, strict=True)
        ]

    def denoise(
        self,
        tasks: Sequence[Any],
        anchors: Sequence[Sequence[Anchor]],
        seeds: int | Sequence[int],
        graded: Sequence[Task] = (),
    ) -> list[Rollout]:
        """Denoise each task.

        `graded` are the tasks that `grade` will be given with these rollouts. Their tests then start as rows finish,
        while the others go on, and `grade` reuses the verdicts.
        """
        if self.best_of > 1:
            return [group[0] for group in self.samples(tasks, anchors, seeds)]
        done: dict[int, Rollout] = {}
        untested: list[int] = []
        testing: Future[Any] | None = None
        batch_size = self.batch_size
        if graded and not batch_size and self.backbone.device.type != "cpu":  # or all might finish at once
            batch_size = max(_FEWEST_ROWS, -(-len(tasks) // 2))
        for finished in replace(self, batch_size=batch_size).stream(tasks, anchors, seeds):
            done |= finished
            untested += [index for index in finished if graded and graded[index].has_verdict]
            if untested and len(done) < len(tasks) and (testing is None or testing.done()):
                texts = [graded[index].until_stop(done[index].text) for index in untested]
                testing = _TEST_THREAD.submit(rewards.verdicts, [graded[index] for index in untested], texts)
                untested = []
        return [done[index] for index in range(len(tasks))]

    def samples(
        self, tasks: Sequence[Any], anchors: Sequence[Sequence[Anchor]], seeds: int | Sequence[int]
    ) -> list[list[Rollout]]:
        """Return each task's `best_of` samples. The likeliest is first, and bears the cost of all.

        A hole's length is chosen only once.
        """
        rows = [row for row in range(len(tasks)) for _ in range(self.best_of)]
        if not isinstance(seeds, int):
            seeds = [derive_seed(seed, sample) for seed in seeds for sample in range(self.best_of)]
        sampler = replace(self, best_of=1)
        samples = sampler.denoise([tasks[row] for row in rows], [anchors[row] for row in rows], seeds)
        groups = (samples[start : start + self.best_of] for start in range(0, len(rows), self.best_of))
        ranked = []
        for group, (passes, flops) in zip(groups, map(self.length_cost, tasks), strict=True):
            best, *others = sorted(group, key=lambda sample: -sample.score)
            passes += sum(sample.forward_passes - passes for sample in group)
            flops += sum(sample.flops - flops for sample in group)
            ranked.append([replace(best, forward_passes=passes, flops=flops), *others])
        return ranked

    def length_cost(self, task: Prompt | Task) -> tuple[int, int]:
        """Return the passes and FLOPs that the sampler spends on choosing a hole's length. Resizing it takes none."""
        (prompt,) = self.backbone.codec.prompts([task])
        lengths = canvas_lengths(prompt, self.decoding.length)
        if len(lengths) == 1 or self.decoding.resize:
            return 0, 0
        canvas = self.backbone.codec.canvas(prompt, self.decoding.length)
        return len(lengths), first_pass_flops(self.backbone, canvas, lengths)

    def stream(
        self,
        prompts: Sequence[Prompt | Task] | list[Canvas],
        anchors: Sequence[Sequence[Anchor]],
        seeds: int | Sequence[int],
    ) -> Iterator[dict[int, Rollout]]:
        """Yield rollouts as they finish, by their prompts' indices."""
        savings: dict[str, Any] = {"stop_early": self.stop_early, "cache": self.cache}
        return stream(self.backbone, prompts, self.decoding, anchors, seeds, self.batch_size, **savings)

    def keep_cache_in(self, folder: Path) -> None:
        """Save cached rollouts in a folder, so that a stopped job resumes exactly. The folder is for one backbone."""
        assert self.cache is not None
        self.cache.keep_in(folder / f"{digest([*self.identity, distributed.rank()])}.jsonl")

    @property
    def identity(self) -> tuple[Any, ...]:
        """What may differ between two processes that load one backbone, and would change its predictions."""
        return self.backbone.revision, self.backbone.dtype, self.backbone.device.type

    @property
    def seconds_saved(self) -> float:
        """The seconds that cached rollouts have saved so far."""
        return self.cache.seconds_saved if self.cache else 0.0

    def grade(self, tasks: Sequence[Task], rollouts: Sequence[Rollout]) -> list[Grade]:
        assert self.grader is not None
        _TEST_THREAD.submit(bool).result()  # waits for tests that `denoise` started; any error of theirs comes up again
        anchors, texts = [rollout.anchors for rollout in rollouts], [rollout.text for rollout in rollouts]
        written = [self.backbone.codec.written(rollout.token_ids) for rollout in rollouts]
        return self.grader.grade(tasks, anchors, texts, written)

    def during(self, trainer_state: Any) -> Self:
        """Return this engine for one training step, whose `TrainerState` a reward written for TRL may read."""
        assert self.grader is not None
        return replace(self, grader=self.grader.during(trainer_state))

    def with_decoding(self, **changes: Any) -> Self:
        return replace(self, decoding=validate(Decoding, self.decoding.model_dump(exclude_unset=True) | changes))

    def length(self, task: Task) -> int:
        """Return the most tokens that the backbone fills for this task."""
        return canvas_length(self.backbone.codec.prompt(task), self.decoding.length)

    def true_length(self, task: Task) -> int | None:
        """Return the reference's length in tokens, if the task is a hole of unknown length."""
        return len(self.backbone.codec.encode(task.reference)) if task.is_open and task.reference else None

    @property
    def context(self) -> Context:
        """What a policy needs in order to propose for this engine, as in `policy.proposer(engine.context, tasks)`."""
        return Context(self.backbone, self.decoding, self.limits, self.cache, self._cached, self.seed)

    def _cached(self, name: str, identity: str, tasks: Sequence[Task], make: MakeRecords, decode: Decode) -> list[Any]:
        """Decode a policy's record for each task. They are saved beside the cached rollouts, if those are."""
        if self.cache:
            self.cache.follow(self.backbone)  # it drops its file if the backbone's weights have changed
        if not (self.cache and self.cache.journal):
            return uncached(name, identity, tasks, make, decode)
        key = digest([self.identity, self.decoding.without_tries(), self.limits.model_dump(), identity])
        path = self.cache.journal.parent / f"{name}-{key}.jsonl"
        return fill_records(path, tasks, name, lambda: make, _CACHE_CHUNK, decode)

    def policy_proposer(self, policy: Policy) -> Proposer:
        """Return a proposer for any prompts, which does no work in advance and saves none."""
        return lambda tasks: policy.proposals(self.backbone, tasks, self.decoding, self.limits, self.seed)

    def drafts_as_they_are(self, tasks: Sequence[Task]) -> list[Proposal]:
        """Propose each task's draft as its answer. A task with none gets the backbone's own."""
        drafts = first_versions(replace(self.context, decoding=self.decoding.model_copy(update={"tries": 0})), tasks)
        return [Proposal(KEEP, rollout=replace(draft.rollout, anchors=[])) for draft in drafts]

    def checked_proposal(self, task: Task, anchors: Sequence[Anchor]) -> Proposal:
        """Make a proposal of the given anchors, and check it against the limits as a policy's would be."""
        return read_proposal(write_anchors(anchors), self.backbone.codec, self.length(task), self.limits)

    def spans(self, task: Task, answer: str | None, rng: random.Random, weights: Sequence[float] = ()) -> list[Anchor]:
        """Draw random spans of an answer, at their true positions."""
        return draw_spans(task, answer or "", self.backbone.codec, self.length(task), self.limits, rng, weights)


def load_engine(settings: BackboneSettings, device: Any, decoding: Decoding, grader: Grader | None) -> RolloutEngine:
    speed: dict[str, Any] = {"compile": settings.compile, "cuda_graphs": settings.cuda_graphs}
    backbone = load_backbone(settings.model, device, settings.dtype, **settings.options, **speed)
    return RolloutEngine(backbone, decoding, grader, settings.batch_size)
