"""The loop of revising: choose an edit, have it written, try it, and go on from the best draft so far.

The reviser and its baselines differ only in how they choose, so all of them have the same tries and the same view.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from anchordlm import rewards
from anchordlm.core.canvas import Gap, Revision, Rollout
from anchordlm.core.task import Task
from anchordlm.denoising.drafts import Draft, denoise_gaps
from anchordlm.denoising.sampler import stream
from anchordlm.policy.base import Context
from anchordlm.policy.proposals import Proposal
from anchordlm.rewards.parsing import is_valid
from anchordlm.rewards.tries import Try, try_examples

KEEP = "keep the draft"
Share = Callable[[Callable[[Sequence[Any]], list[Any]], Sequence[Any]], list[Any]]  # as `distributed.share_out`
OnEdit = Callable[[Revision, bool], object]  # is told of each edit, and whether the next ones go on from it
ON_EDIT: ContextVar[OnEdit | None] = ContextVar("on_edit", default=None)


def here(work: Callable[[Sequence[Any]], list[Any]], items: Sequence[Any]) -> list[Any]:
    """Do all the work in this process."""
    return work(items) if items else []


class Edit(NamedTuple):
    """Gaps to open in a draft. With no gap, the draft is kept."""

    gaps: tuple[Gap, ...] = ()
    fillings: tuple[str, ...] | None = None  # what has been written for them; None leaves that to the sampler


@dataclass(frozen=True, eq=False)
class Version:
    """A task's draft at one point of its revision, and how its examples went, if they were run."""

    task: Task
    rollout: Rollout
    tried: Try
    seconds: float = 0.0  # that it took, if it was made in advance

    @property
    def text(self) -> str:
        return self.rollout.text

    @cached_property
    def compiles(self) -> bool:
        return not self.task.is_python or is_valid(rewards.program(self.task, self.text))

    @cached_property
    def constraints_met(self) -> float:
        """The share of its task's constraints that it meets."""
        return rewards.constraints(self.task, (), self.text)

    @cached_property
    def is_accepted(self) -> bool:
        """Whether it has passed its examples and meets its constraints, so that nothing known is wrong with it."""
        return self.tried.passed and self.constraints_met == 1

    def improves_on(self, other: "Version") -> bool:
        """Tell whether to go on from this version. With no examples to judge by, the newer one is taken."""
        ours, theirs = ((each.tried.share, each.compiles, each.constraints_met) for each in (self, other))
        return not self.tried.results or ours > theirs


Choice = tuple[Version, Edit]


@dataclass(eq=False)
class Attempt:
    """One task on its way from a draft to an answer. Whoever chooses its edits adds the cost of choosing."""

    versions: list[Version]  # the draft, and then each that improved on the one before
    choices: list[Choice] = field(default_factory=list)
    answer: Rollout | None = None
    tries: int = 0
    passes: int = 0  # of the backbone
    flops: int = 0
    seconds: float = 0.0  # of work that was done in advance

    @classmethod
    def start(cls, draft: Version) -> "Attempt":
        attempt = cls(
            [draft], answer=draft.rollout if draft.is_accepted else None, tries=int(bool(draft.tried.results))
        )
        attempt.pay(draft.rollout.forward_passes, draft.rollout.flops, draft.seconds)
        return attempt

    def pay(self, passes: int, flops: int, seconds: float = 0.0) -> None:
        self.passes, self.flops, self.seconds = self.passes + passes, self.flops + flops, self.seconds + seconds

    @property
    def task(self) -> Task:
        return self.versions[0].task

    @property
    def best(self) -> Version:
        return self.versions[-1]

    @property
    def proposal(self) -> Proposal:
        """The finished attempt, as a proposal that brings its rollout along and bears all of its cost."""
        assert self.answer is not None
        rollout = replace(self.answer, forward_passes=0, flops=0, tries=self.tries)
        changes = (f"{old!r} -> {new!r}" for revision in rollout.revisions for old, new in revision.edits)
        costs: dict[str, Any] = {"flops": self.flops, "passes": self.passes, "seconds": self.seconds}
        return Proposal(", ".join(changes) or KEEP, tuple(rollout.anchors), rollout=rollout, **costs)


Chooser = Callable[[Sequence[Attempt]], list[Choice]]  # gives the next choice of each unfinished attempt


def first_versions(context: Context, tasks: Sequence[Task]) -> list[Version]:
    """Return each task's draft, after its first try. A task with no draft gets the backbone's own first rollout."""
    tasks = list(map(visible, tasks))
    backbone, blank = context.backbone, [task for task in tasks if task.draft is None]
    seeds = list(map(context.noise, blank))
    batches = stream(backbone, blank, context.decoding, None, seeds, None, stop_early=True, cache=context.cache)
    written = {blank[index]: rollout for batch in (batches if blank else ()) for index, rollout in batch.items()}
    rollouts = [written[task] if task.draft is None else as_it_is(context, task, task.draft) for task in tasks]
    return tried_versions(tasks, rollouts) if context.decoding.tries else list(map(_untried, tasks, rollouts))


def visible(task: Task) -> Task:
    """Leave the hidden tests out. Even finding the program in a reply would read the names that they use."""
    return replace(task, tests=task.examples) if task.is_code and not task.cases else task


def as_it_is(context: Context, task: Task, text: str) -> Rollout:
    return lay_out(context, task, text).rollout()


def lay_out(context: Context, task: Task, text: str) -> Draft:
    codec = context.backbone.codec
    return Draft(codec, codec.prompt(task), text)


def run_attempts(context: Context, attempts: Sequence[Attempt], choose: Chooser, share: Share = here) -> None:
    """Give each attempt its answer.

    The first try went to the draft, and each later one goes to an edit. The last edit is handed in with no try, so
    n tries give n edits their chance. An edit that passes ends the attempt, and so does the choice to keep the draft.
    """
    for edits_left in reversed(range(max(1, context.decoding.tries))):
        if not (live := [attempt for attempt in attempts if not attempt.answer]):
            return
        for attempt, choice in zip(live, choose(live), strict=True):
            attempt.choices.append(choice)
            attempt.answer = None if choice[1].gaps else attempt.best.rollout
        live = [attempt for attempt in live if not attempt.answer]
        choices = list(dict.fromkeys(attempt.choices[-1] for attempt in live))
        outcomes = share(lambda part: _carry_out(context, part, edits_left > 0), choices)  # noqa: B023
        versions = {
            choice: Version(choice[0].task, *outcome) for choice, outcome in zip(choices, outcomes, strict=True)
        }
        for attempt in live:
            _take(attempt, versions[attempt.choices[-1]], is_last=not edits_left)


def _carry_out(context: Context, choices: Sequence[Choice], with_try: bool) -> list[tuple[Rollout, Try]]:
    """Return the draft that each choice leads to, and its try."""
    drafts = {version: lay_out(context, version.task, version.text) for version, _ in choices}
    unwritten = [choice for choice in choices if choice[1].fillings is None]
    rows = [(drafts[version], edit.gaps) for version, edit in unwritten]
    seeds = [context.noise(version.task) + len(version.rollout.revisions) + 1 for version, _ in unwritten]
    denoised = denoise_gaps(context.backbone, rows, context.decoding, seeds, context.cache)
    written, rollouts = dict(zip(unwritten, denoised, strict=True)), []
    for version, edit in choices:
        rollout = written[version, edit] if edit.fillings is None else drafts[version].rollout(edit.gaps, edit.fillings)
        rollouts.append(replace(rollout, revisions=version.rollout.revisions + rollout.revisions))
    if not with_try:
        return [(rollout, Try(())) for rollout in rollouts]
    tries = try_examples([version.task for version, _ in choices], [rollout.text for rollout in rollouts])
    return [
        (rollout, tried.after(version.tried))
        for rollout, tried, (version, _) in zip(rollouts, tries, choices, strict=True)
    ]


def _take(attempt: Attempt, version: Version, is_last: bool) -> None:
    attempt.pay(version.rollout.forward_passes, version.rollout.flops)
    attempt.tries += bool(version.tried.results)
    if version.is_accepted or (is_last and version.compiles):
        attempt.answer = version.rollout
    elif is_last:
        attempt.answer = attempt.best.rollout
    elif version.improves_on(attempt.best):
        attempt.versions.append(version)
    if on_edit := ON_EDIT.get():
        on_edit(version.rollout.revisions[-1], attempt.best is version)


def tried_versions(tasks: Sequence[Task], rollouts: Sequence[Rollout]) -> list[Version]:
    tasks = list(map(visible, tasks))
    return list(map(Version, tasks, rollouts, try_examples(tasks, [rollout.text for rollout in rollouts])))


def _untried(task: Task, rollout: Rollout) -> Version:
    return Version(task, rollout, Try(()))
