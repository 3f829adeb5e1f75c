"""Measure the headroom: try validation tasks in every way that a policy or a better decoding could, and compare.

A row that takes each task's best choice is a ceiling, because it includes luck that no policy can learn. `tuned` and
`rule` are chosen on the tasks that score them, so their intervals have Bonferroni's correction. A group carries a
*signal* when its rewards differ.
"""

import math
import random
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from anchordlm.core.canvas import Rollout
from anchordlm.core.task import Task, noise_seed
from anchordlm.denoising import diffusion_of
from anchordlm.evaluation.arms import ONE_TOKEN_A_STEP
from anchordlm.evaluation.statistics import SHARE, Limits, estimate_limits, interval
from anchordlm.evaluation.tuned_arms import Choice, with_choice
from anchordlm.policy.menu import FEATURES, Menu
from anchordlm.policy.proposals import Proposal
from anchordlm.policy.scorer import RULES, ScorerPolicy
from anchordlm.rewards.grader import Grade
from anchordlm.rollouts.engine import RolloutEngine
from anchordlm.rollouts.ranking import if_judged, known_mean, ranking, scored
from anchordlm.training.settings import Grpo
from anchordlm.utils.digests import derive_seed
from anchordlm.utils.errors import InputError
from anchordlm.utils.logging import bar
from anchordlm.utils.storage import read_lines, write_lines
from anchordlm.utils.validation import as_overrides

# A line of trials.jsonl. It has one task's (score, reward) pairs under `plain` (no anchor, by decoding), `menu` and
# `spans`, and the task's share of the `seconds` and `rows` of each kind of work.
Trial = dict[str, Any]
Row = dict[str, Any]  # a row of pilot.json
Values = Sequence[float | None]  # None is no value: a grader fault, or a reward that gave none
_MAX_BATCH = 64
_NARROW_AFTER, _KEPT_DECODINGS = 20, 3  # after this many tasks, only the best few decodings are still tried
_REHEARSED_STEPS = 100  # later GRPO steps are taken to draw as the last of these does


class Outcome(NamedTuple):
    score: float | None  # its success or, where it has no verdict, its reward; None if it has no value
    reward: float | None
    flops: int
    text: str


class TrialRunner(ABC):
    """Tries tasks in batches, and times each kind of work."""

    def __init__(self, engine: RolloutEngine) -> None:
        self.engine, self.seed, self.done = engine, engine.seed, list[Trial]()

    def run_until(self, deadline: float, tasks: Sequence[Task], path: Path) -> list[Trial]:
        """Try as many tasks as there is time for, and at least one, after those that are saved in `path`."""
        done = self.done = read_lines(path) if path.exists() else []
        size = 1
        decodings = diffusion_of(self.engine.backbone.codec).decodings_to_try()
        with bar("pilot", len(tasks), len(done)) as progress:
            while size and (batch := tasks[len(done) : len(done) + size]):
                if len(done) >= _NARROW_AFTER:
                    best = _ranked_decodings(done)[:_KEPT_DECODINGS]
                    decodings = [changes for changes in decodings if as_overrides(changes) in best]
                start = perf_counter()
                done += self._run(batch, decodings)
                write_lines(path, done)
                progress.update(len(batch))
                affordable = (deadline - perf_counter()) / (perf_counter() - start) * len(batch)
                size = max(0, min(2 * size, _MAX_BATCH, int(affordable), max(1, int(affordable / 2))))
        return done

    def _run(self, tasks: Sequence[Task], decodings: Sequence[Choice]) -> list[Trial]:
        self._seconds: dict[str, float] = defaultdict(float)
        self._rows = Counter[str]()
        outcomes = self.outcomes(tasks, decodings)
        seconds = {name: seconds / len(tasks) for name, seconds in self._seconds.items()}
        costs = {"seconds": seconds, "rows": {name: rows / len(tasks) for name, rows in self._rows.items()}}
        return [{"task_id": task.task_id} | trial | costs for task, trial in zip(tasks, outcomes, strict=True)]

    @abstractmethod
    def outcomes(self, tasks: Sequence[Task], decodings: Sequence[Choice]) -> list[Trial]:
        """Try these tasks, and return their trials without the costs."""

    def _plain(self, tasks: Sequence[Task], decodings: Sequence[Choice]) -> dict[str, list[list[Outcome]]]:
        """Roll the tasks out with no anchor, in each decoding."""
        engine, unanchored = self.engine, [[Proposal("")]] * len(tasks)
        plain = {
            "none": self._roll_out("none", engine, tasks, unanchored),
            "more_steps": self._roll_out("more_steps", engine.with_decoding(**ONE_TOKEN_A_STEP), tasks, unanchored),
        }
        for changes in decodings:
            plain[as_overrides(changes)] = self._roll_out(None, with_choice(engine, changes), tasks, unanchored)
        return plain

    def _roll_out(
        self, cost: str | None, engine: RolloutEngine, tasks: Sequence[Task], choices: Sequence[Sequence[Proposal]]
    ) -> list[list[Outcome]]:
        """Roll out each task's choices with shared noise, as in a GRPO group, and record the time under `cost`."""
        rows, saved = [task for task, group in zip(tasks, choices, strict=True) for _ in group], engine.seconds_saved
        proposals = [proposal for group in choices for proposal in group]
        batch = engine.run(rows, [noise_seed(self.seed, task) for task in rows], lambda _: proposals)
        if cost:
            self._record_cost(cost, sum(batch.seconds.values()) + engine.seconds_saved - saved, len(rows))
        outcomes = map(_outcome, batch.rollouts, batch.grades)
        return [[next(outcomes) for _ in group] for group in choices]

    def _record_cost(self, cost: str, seconds: float, rows: int) -> None:
        self._seconds[cost] += seconds
        self._rows[cost] += rows


class MenuRunner(TrialRunner):
    """Tries tasks with the menus of `scorer`, and with `spans` spans of each task's best plain rollout."""

    def __init__(self, engine: RolloutEngine, scorer: ScorerPolicy, spans: int) -> None:
        super().__init__(engine)
        self.scorer, self.spans = scorer, spans

    def outcomes(self, tasks: Sequence[Task], decodings: Sequence[Choice]) -> list[Trial]:
        engine, start = self.engine, perf_counter()
        menus = self.scorer.cached_menus(engine.context, tasks)
        self._record_cost("menu", perf_counter() - start, len(tasks))
        choices = [menus[task].choices for task in tasks]
        on_menu = self._roll_out("rollout", engine, tasks, choices)
        start = perf_counter()
        self._roll_out(None, engine, tasks, choices)  # again, to time a cached rollout
        self._record_cost("cached", perf_counter() - start, sum(map(len, on_menu)))
        plain = self._plain(tasks, decodings)
        drafts = [max((way[row][0] for way in plain.values()), key=_draft_order) for row in range(len(tasks))]
        of_spans = self._roll_out("rollout", engine, tasks, list(map(self._spans, tasks, drafts)))
        return [
            {
                "plain": {name: way[row][0][:2] for name, way in plain.items()},
                "menu": [outcome[:2] for outcome in on_menu[row]],
                "spans": [outcome[:2] for outcome in of_spans[row]],
                "flops": {"none": plain["none"][row][0].flops, "menu": choices[row][0].flops},
            }
            for row in range(len(tasks))
        ]

    def _spans(self, task: Task, draft: Outcome) -> list[Proposal]:
        """Draw the spans that a writer's warm start would try with `source: rollouts`. It skips failed rollouts."""
        if task.has_verdict and not draft.score:
            return []
        rng = random.Random(derive_seed(self.seed, task.task_id))
        drawn = (tuple(self.engine.spans(task, draft.text, rng)) for _ in range(self.spans))
        return [self.engine.checked_proposal(task, anchors) for anchors in dict.fromkeys(drawn) if anchors]


def _outcome(rollout: Rollout, grade: Grade) -> Outcome:
    score = grade.reward if grade.success is None else if_judged(grade.status, float(grade.success))
    return Outcome(score, grade.reward, rollout.flops, rollout.text)


def _draft_order(outcome: Outcome) -> tuple[Any, ...]:
    """Return a key that orders outcomes by score and then reward, with a missing value as the lowest."""
    return tuple(-math.inf if part is None else part for part in outcome)


def _ranked_decodings(trials: Sequence[Trial]) -> list[str]:
    """Rank the decodings that every task was tried with, best first. The recipe's own is `none`, and wins a tie."""
    return [name for name in rank_by("plain", trials, "score", "reward") if name != "more_steps"]


def rank_by(part: str, trials: Sequence[Trial], *keys: str) -> list[str]:
    """Rank the names that every trial has in this part, best first. The earlier wins a tie."""
    names = [name for name in trials[0][part] if all(name in trial[part] for trial in trials)]
    candidates = {name: _candidate([trial[part][name] for trial in trials]) for name in names}
    return sorted(names, key=lambda name: ranking(*keys)(candidates[name]), reverse=True)


def _candidate(outcomes: Sequence[Values]) -> Row:
    return scored(score=[score for score, _ in outcomes], reward=[reward for _, reward in outcomes])


def signal(rewards: Values, chances: Sequence[float], group_size: int) -> float:
    """Return the chance that a group holds two different rewards, where each choice is drawn with its chance."""
    by_reward: dict[float | None, float] = defaultdict(float)
    for reward, chance in zip(rewards, chances, strict=True):
        by_reward[reward] += chance / sum(chances)
    unscored = by_reward.pop(None, 0.0)
    one_reward = sum((chance + unscored) ** group_size - unscored**group_size for chance in by_reward.values())
    return max(0.0, 1 - unscored**group_size - one_reward)


class Way(NamedTuple):
    """One way to answer the tasks, which is a row of the table."""

    name: str
    description: str
    scores: Values
    kind: str | None = None  # of the policy that could win it
    best_of: int = 1  # how many candidates it was picked from, on these same tasks


class Headroom(ABC):
    """The trials' statistics: how much there is to win, and how many groups would carry a signal."""

    def __init__(self, tasks: Sequence[Task], trials: Sequence[Trial]) -> None:
        self.trials = trials
        self.seconds = {  # the mean time to make one menu, and to make and grade one rollout of each kind
            name: sum(trial["seconds"][name] for trial in trials) / sum(trial["rows"][name] for trial in trials)
            for name in trials[0]["seconds"]
        }
        self.menu_flops = fmean(trial["flops"]["menu"] for trial in trials)
        self.problems = [task.problem or task.task_id for task in tasks]
        self.has_verdict, self.tuned = tasks[0].has_verdict, _ranked_decodings(trials)[0]
        self.ways = [*self._baselines(), *self.policy_ways()]
        # Rows are compared on the tasks that have a value in all of them.
        self.shared = [index for index in range(len(tasks)) if all(way.scores[index] is not None for way in self.ways)]
        if not self.shared:
            raise InputError(
                f"None of the {len(tasks)} tasks tried has a value in every row of the table. Run it again for more "
                "tasks, or have the rewards give a number for every text."
            )

    @property
    def score_range(self) -> float:
        """The range of the scores, which for success is 1."""
        if self.has_verdict:
            return 1.0
        by_task = ((*trial["plain"].values(), *trial["menu"], *trial.get("spans", ())) for trial in self.trials)
        scores = [score for outcomes in by_task for score, _ in outcomes if score is not None]
        return max(scores) - min(scores)

    def rows(self) -> list[Row]:
        """Return each way's mean and its gain over the baseline, on the tasks that have a value in every row."""
        problems = np.array(self.problems)[self.shared]
        table = np.array([[way.scores[index] for index in self.shared] for way in self.ways])
        overall = SHARE if self.has_verdict else estimate_limits(table.T.ravel(), problems.repeat(len(table)))
        widest = 1.0 if overall == SHARE else self.score_range
        tuned, rows = next((index for index, way in enumerate(self.ways) if way.name == "tuned"), 0), []
        for way, scores in zip(self.ways, table, strict=True):
            limits = SHARE if self.has_verdict else estimate_limits(scores, problems) or overall
            gain_limits, choices = overall and (-widest, widest), (way.best_of, self.ways[tuned].best_of)
            rows.append(
                {"name": way.name, "kind": way.kind, "description": way.description}
                | estimate(scores, problems, limits, (way.best_of, 1))
                | {"gain": estimate(scores - table[tuned], problems, gain_limits, choices)}
            )
        return rows

    def _baselines(self) -> list[Way]:
        """Gains are counted from `tuned`. Where the tasks bring drafts, there is only `none`."""

        def scores(name: str) -> Values:
            return [trial["plain"][name][0] for trial in self.trials]

        if not (decodings := len(self.trials[0]["plain"]) - 1):  # all but more_steps
            return [Way("none", "the draft as it is", scores("none"))]
        return [
            Way("none", "no anchor", scores("none")),
            Way("tuned", "no anchor, the best decoding at the same steps", scores(self.tuned), best_of=decodings),
            Way("more_steps", "no anchor, one token a step", scores("more_steps")),
        ]

    @abstractmethod
    def policy_ways(self) -> list[Way]:
        """Return the rows that follow the baselines. `rule` and `menu` are among them."""

    @abstractmethod
    def signals(self, group_size: int, temperature: float) -> dict[str, Row]:
        """Return each kind's share of groups with a signal as GRPO starts."""


class MenuHeadroom(Headroom):
    """What a scorer's menu and a writer's spans offer."""

    def __init__(
        self, tasks: Sequence[Task], trials: Sequence[Trial], menus: Sequence[Menu], policy: ScorerPolicy
    ) -> None:
        self.trials, self.menus, self.policy = trials, menus, policy
        self.solved_share = fmean(bool(trial["spans"]) for trial in trials)
        scorer = policy.new_network(menus)
        logits = {rule: [scorer.rule_logits(menu, rule) for menu in menus] for rule in RULES}
        self.picks = {rule: [int(row.argmax()) for row in rows] for rule, rows in logits.items()}
        self.choices_of_rules = fmean(len(set(picks)) for picks in zip(*self.picks.values(), strict=True))
        self.rule = max(RULES, key=lambda rule: ranking("reward")(_candidate(self._picked(rule))))
        self.logits = logits[self.rule]  # the scorer's logits at the start of GRPO
        super().__init__(tasks, trials)

    def policy_ways(self) -> list[Way]:
        ways = []
        for column, source in enumerate(self.policy.card.sources, len(FEATURES)):
            offered = [menu.features[:, column].nonzero().flatten().tolist() for menu in self.menus]
            if any(any(indices) for indices in offered):  # the first choice is no anchor
                name = source.name.rpartition(":")[2]
                ways.append(Way(f"menu/{name}", f"the best of the source {name}", self._best(offered)))
        by_rule = [score for score, _ in self._picked(self.rule)]
        spans = [highest([trial["plain"]["none"], *trial["spans"]]) for trial in self.trials]
        return [
            *ways,
            Way("rule", "a fixed rule over the menu, with no training", by_rule, best_of=len(RULES)),
            Way("menu", "the best of the whole menu", [highest(trial["menu"]) for trial in self.trials], "scorer"),
            Way("spans", "the best span of the backbone's own best answer", spans, "writer"),
        ]

    def signals(self, group_size: int, temperature: float) -> dict[str, Row]:
        """A scorer draws by its starting rule, and a writer draws a span or none evenly."""
        scorer = [
            signal([reward for _, reward in trial["menu"]], (logits / temperature).softmax(0).tolist(), group_size)
            for trial, logits in zip(self.trials, self.logits, strict=True)
        ]
        rewards = ([reward for _, reward in (trial["plain"]["none"], *trial["spans"])] for trial in self.trials)
        writer = [signal(group, [1] * len(group), group_size) for group in rewards]
        return {"scorer": estimate(scorer, self.problems, SHARE), "writer": estimate(writer, self.problems, SHARE)}

    def distinct_choices(self, grpo: Grpo, draws: float) -> float:
        """Return the expected number of different choices among this many of GRPO's draws from one menu."""
        menus = self._chances_in_training(grpo)
        return fmean(sum(1 - (1 - min(1, chance)) ** draws for chance in chances) for chances in menus)

    def _chances_in_training(self, grpo: Grpo) -> list[list[float]]:
        """Return each choice's chance, averaged over GRPO's steps, since a scorer soon settles on a few choices.

        Every choice's reward is known, so a scorer is trained on these menus by the exact gradient of its reward.
        """
        scorer, steps = self.policy.new_network(self.menus), max(1, grpo.steps)
        scorer.start.fill_(RULES.index(self.rule))
        optimizer = torch.optim.Adam(scorer.parameters(), grpo.learning_rate)
        by_task = (_with_gaps_filled([reward for _, reward in trial["menu"]]) for trial in self.trials)
        rewards = torch.tensor([reward for own in by_task for reward in own], dtype=torch.float32)
        seen = []
        for _ in range(min(steps, _REHEARSED_STEPS)):
            chances = torch.cat([(logits / grpo.temperature).softmax(0) for logits in scorer(self.menus)])
            seen.append(chances.detach())
            optimizer.zero_grad()
            (-chances @ rewards).backward()
            optimizer.step()
        mean = (torch.stack(seen).sum(0) + (steps - len(seen)) * seen[-1]) / steps
        return [row.tolist() for row in mean.split([len(menu.choices) for menu in self.menus])]

    def _picked(self, rule: str) -> list[Values]:
        return [trial["menu"][pick] for trial, pick in zip(self.trials, self.picks[rule], strict=True)]

    def _best(self, offered: Sequence[Iterable[int]]) -> Values:
        """Return each task's best score among no anchor and these choices of its menu."""
        pairs = zip(self.trials, offered, strict=True)
        return [highest(trial["menu"][index] for index in (0, *indices)) for trial, indices in pairs]


def highest(outcomes: Iterable[Values]) -> float | None:
    return max((score for score, _ in outcomes if score is not None), default=None)


def _with_gaps_filled(rewards: Values) -> list[float]:
    """Give a choice with no value the mean of the others, since GRPO neither favours nor shuns it."""
    mean = known_mean(rewards) or 0.0
    return [mean if reward is None else reward for reward in rewards]


def estimate(values: ArrayLike, problems: ArrayLike, limits: Limits | None, best_of: tuple[int, int] = (1, 1)) -> Row:
    return {"mean": float(np.asarray(values).mean()), "interval": interval(values, problems, limits, best_of=best_of)}
