"""The trials of a reviser or a composer. Its proposals take several choices, so its rules and samples are tried."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter

from anchordlm.core.task import Task
from anchordlm.evaluation.statistics import SHARE
from anchordlm.evaluation.tuned_arms import Choice
from anchordlm.policy.choices import SamplingPolicy
from anchordlm.policy.reviser.attempts import Attempt, run_attempts
from anchordlm.policy.reviser.policy import ReviserPolicy
from anchordlm.policy.settings import REVISER
from anchordlm.rollouts.engine import RolloutEngine
from anchordlm.training.policy_trainer import EARLY_SAMPLES
from anchordlm.utils.digests import derive_seed
from anchordlm.workflows.pilot.headroom import (
    Headroom,
    Outcome,
    Row,
    Trial,
    TrialRunner,
    Way,
    estimate,
    highest,
    rank_by,
    signal,
)


class SampledRunner(TrialRunner):
    """Does for each task what a run would, and in the same order, so that each kind of work finds the same caches.

    A trial has the outcomes of the fixed `rules` by name, and of the `samples`. Under `menu` it has all of those and,
    for a reviser, the outcome of each edit of the first draft.
    """

    def __init__(self, engine: RolloutEngine, policy: SamplingPolicy, temperature: float, has_drafts: bool) -> None:
        super().__init__(engine)
        self.policy, self.temperature, self.has_drafts = policy, temperature, has_drafts

    def outcomes(self, tasks: Sequence[Task], decodings: Sequence[Choice]) -> list[Trial]:
        with self._timing("menu", len(tasks)):
            proposers = self.policy.rule_proposers(self.engine.context, tasks)
        rules, (first, *_) = {}, proposers
        with self._timing("rules", len(tasks)):
            for rule, propose in proposers.items():
                start, proposals = perf_counter(), propose(tasks)
                rules[rule] = self._roll_out(None, self.engine, tasks, [[each] for each in proposals])
                if rule == first:  # the others share some of its work
                    self._record_cost("rule", perf_counter() - start, len(tasks))
                    flops = [proposal.flops for proposal in proposals]
        trials: list[Trial] = [
            {"rules": {rule: outcomes[row][0][:2] for rule, outcomes in rules.items()}} for row in range(len(tasks))
        ]
        samples = self._samples(tasks, rank_by("rules", [*self.done, *trials], "reward")[0])
        edits, plain = self._edits(tasks), self._baselines(tasks, decodings)
        for row, trial in enumerate(trials):
            trial["plain"] = {name: way[row][0][:2] for name, way in plain.items()}
            trial["samples"] = [outcome[:2] for outcome in samples[row]]
            trial["menu"] = [*trial["rules"].values(), *trial["samples"], *(outcome[:2] for outcome in edits[row])]
            trial["flops"] = {"none": plain["none"][row][0].flops, "menu": flops[row]}
        return trials

    def _samples(self, tasks: Sequence[Task], rule: str) -> list[list[Outcome]]:
        """Sample as GRPO does at its start. Later samples are timed apart, since more of them have been seen before."""
        if isinstance(self.policy, ReviserPolicy):
            self.policy.follow(rule)
        sample, rng = self.policy.sampler(self.engine.context, tasks), random.Random(derive_seed(self.seed, "pilot"))
        outcomes: list[list[Outcome]] = [[] for _ in tasks]
        for cost in ("early_sample", "late_sample"):
            with self._timing(cost, len(tasks) * EARLY_SAMPLES):
                samples = sample(tasks, EARLY_SAMPLES, self.temperature, rng)
                samples.log_probs.sum().backward()
                proposals = iter(samples.proposals)
                groups = [[next(proposals) for _ in range(EARLY_SAMPLES)] for _ in tasks]
                for own, group in zip(outcomes, self._roll_out(None, self.engine, tasks, groups), strict=True):
                    own += group
        return outcomes

    def _edits(self, tasks: Sequence[Task]) -> list[list[Outcome]]:
        """Hand in each edit on the menu of a reviser's first draft."""
        if not isinstance(self.policy, ReviserPolicy):
            return [[] for _ in tasks]
        drafts = self.policy.drafts(self.engine.context, tasks)
        versions = [drafts.versions[task] for task in tasks]
        menus = [drafts.menus[version].edits if version in drafts.menus else [] for version in versions]
        attempts = [[Attempt.start(version) for _ in edits] for version, edits in zip(versions, menus, strict=True)]
        choices = [(version, edit) for version, edits in zip(versions, menus, strict=True) for edit in edits]
        once = self.engine.with_decoding(tries=1).context
        run_attempts(once, [attempt for group in attempts for attempt in group], lambda _: choices)
        return self._roll_out(None, self.engine, tasks, [[attempt.proposal for attempt in group] for group in attempts])

    def _baselines(self, tasks: Sequence[Task], decodings: Sequence[Choice]) -> dict[str, list[list[Outcome]]]:
        """Where the tasks bring drafts, those are the baseline. Any other arm is priced as the reviser is."""
        if not self.has_drafts:
            plain = self._plain(tasks, decodings)
            self._record_cost("rollout", self._seconds["none"], len(tasks))
            return plain
        for cost in ("rollout", "more_steps"):
            self._record_cost(cost, self._seconds["menu"] + self._seconds["rule"], len(tasks))
        drafts = [[draft] for draft in self.engine.drafts_as_they_are(tasks)]
        return {"none": self._roll_out("none", self.engine, tasks, drafts)}

    @contextmanager
    def _timing(self, cost: str, rows: int) -> Iterator[None]:
        start = perf_counter()
        yield
        self._record_cost(cost, perf_counter() - start, rows)


class SampledHeadroom(Headroom):
    """What the fixed rules and the best choices of a reviser or a composer earn."""

    def __init__(self, tasks: Sequence[Task], trials: Sequence[Trial], kind: str) -> None:
        self.kind = kind
        super().__init__(tasks, trials)

    def policy_ways(self) -> list[Way]:
        rules = rank_by("rules", self.trials, "reward")
        scores = {rule: [trial["rules"][rule][0] for trial in self.trials] for rule in rules}
        best = "the best edit, rule or sample" if self.kind == REVISER else "the best rule or sample"
        return [
            *(Way(f"rule/{rule}", f"the rule {rule}", scores[rule]) for rule in rules),
            Way("rule", "the best fixed rule, with no training", scores[rules[0]], best_of=len(rules)),
            Way("menu", best, [highest(trial["menu"]) for trial in self.trials], self.kind),
        ]

    def signals(self, group_size: int, temperature: float) -> dict[str, Row]:
        """The samples were drawn at the recipe's temperature, and a group is drawn evenly from them."""
        rewards = ([reward for _, reward in trial["samples"]] for trial in self.trials)
        shares = [signal(own, [1] * len(own), group_size) for own in rewards]
        return {self.kind: estimate(shares, self.problems, SHARE)}
