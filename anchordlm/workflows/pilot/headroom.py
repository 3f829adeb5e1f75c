"""Trials -> how much there is to win, and how many groups would carry a signal."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from anchordlm.core.task import Task
from anchordlm.evaluation.statistics import SHARE, Limits, estimate_limits, interval
from anchordlm.policy.features import FEATURES
from anchordlm.policy.menu import Menu
from anchordlm.policy.scorer import RULES, Scorer
from anchordlm.policy.settings import ScorerSettings
from anchordlm.rollouts.ranking import known_mean, ranking, scored
from anchordlm.training.settings import Grpo
from anchordlm.utils.errors import InputError
from anchordlm.workflows.pilot.trials import Trial

Row = dict[str, Any]
Values = Sequence[float | None]  # None is no value: a grader fault, or a reward that gave none
_REHEARSED_STEPS = 100  # later steps are taken to draw as the last of these does


def ranked_decodings(trials: Sequence[Trial]) -> list[str]:
    """Rank the decodings that every task was tried with, best first. The recipe's own is `none`, and wins a tie."""
    names = [name for name in trials[0]["plain"] if name != "more_steps" and all(name in t["plain"] for t in trials)]
    candidates = {name: _candidate([trial["plain"][name] for trial in trials]) for name in names}
    return sorted(names, key=lambda name: ranking("score", "reward")(candidates[name]), reverse=True)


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


class Headroom:
    def __init__(
        self, tasks: Sequence[Task], trials: Sequence[Trial], menus: Sequence[Menu], settings: ScorerSettings
    ) -> None:
        self.trials, self.menus, self.settings = trials, menus, settings
        self.problems = [task.problem or task.task_id for task in tasks]
        self.is_graded, self.tuned = tasks[0].is_graded, ranked_decodings(trials)[0]
        scorer = Scorer.fit(menus, settings)
        logits = {rule: [scorer.rule_logits(menu, rule) for menu in menus] for rule in RULES}
        self.picks = {rule: [int(row.argmax()) for row in rows] for rule, rows in logits.items()}
        self.rule = max(RULES, key=lambda rule: ranking("reward")(_candidate(self._picked(rule))))
        self.logits = logits[self.rule]  # those of a scorer as GRPO would find it
        self.ways = self._ways()
        self.shared = [at for at in range(len(tasks)) if all(way.scores[at] is not None for way in self.ways)]
        if not self.shared:
            raise InputError(
                f"None of the {len(tasks)} tasks tried has a value in every row of the table. Run it again for more "
                "tasks, or have the rewards give a number for every text."
            )

    @property
    def span(self) -> float:
        """The range of the scores, which for success is 1."""
        outcomes = (
            each for trial in self.trials for each in (*trial["plain"].values(), *trial["menu"], *trial["spans"])
        )
        scores = [score for score, _ in outcomes if score is not None]
        return 1.0 if self.is_graded else max(scores) - min(scores)

    def rows(self) -> list[Row]:
        """Return each way's mean and its gain over tuned decoding, on the tasks that have a value in every row."""
        problems = np.array(self.problems)[self.shared]
        table = np.array([[way.scores[at] for at in self.shared] for way in self.ways])
        overall = SHARE if self.is_graded else estimate_limits(table.T.ravel(), problems.repeat(len(table)))
        widest = 1.0 if overall == SHARE else self.span
        tuned, rows = [way.name for way in self.ways].index("tuned"), []
        for way, scores in zip(self.ways, table, strict=True):
            limits = SHARE if self.is_graded else estimate_limits(scores, problems) or overall
            gain_limits, choices = overall and (-widest, widest), (way.best_of, self.ways[tuned].best_of)
            rows.append(
                {"name": way.name, "kind": way.kind, "description": way.description}
                | _estimate(scores, problems, limits, (way.best_of, 1))
                | {"gain": _estimate(scores - table[tuned], problems, gain_limits, choices)}
            )
        return rows

    def _ways(self) -> list[Way]:
        decodings = len(self.trials[0]["plain"]) - 1  # all but more_steps
        ways = [
            Way("none", "no anchor", self._plain("none")),
            Way("tuned", "no anchor, the best decoding at the same steps", self._plain(self.tuned), best_of=decodings),
            Way("more_steps", "no anchor, one token a step", self._plain("more_steps")),
        ]
        for column, source in enumerate(self.settings.menu, len(FEATURES)):
            offered = [menu.features[:, column].nonzero().flatten().tolist() for menu in self.menus]
            if any(any(indices) for indices in offered):  # the first choice is no anchor
                name = source.name.rpartition(":")[2]
                ways.append(Way(f"menu/{name}", f"the best of the source {name}", self._best(offered)))
        by_rule = [score for score, _ in self._picked(self.rule)]
        spans = [_highest([trial["plain"]["none"], *trial["spans"]]) for trial in self.trials]
        return [
            *ways,
            Way("rule", "a fixed rule over the menu, with no training", by_rule, best_of=len(RULES)),
            Way("menu", "the best of the whole menu", [_highest(trial["menu"]) for trial in self.trials], "scorer"),
            Way("spans", "the best span of the backbone's own best answer", spans, "writer"),
        ]

    def signals(self, group_size: int, temperature: float) -> dict[str, Row]:
        """By kind of policy, at the start of GRPO. A writer is taken to draw evenly among its spans and no anchor."""
        scorer = [
            signal([reward for _, reward in trial["menu"]], chances, group_size)
            for trial, chances in zip(self.trials, self.chances(temperature), strict=True)
        ]
        rewards = ([reward for _, reward in (trial["plain"]["none"], *trial["spans"])] for trial in self.trials)
        writer = [signal(its, [1] * len(its), group_size) for its in rewards]
        return {"scorer": _estimate(scorer, self.problems, SHARE), "writer": _estimate(writer, self.problems, SHARE)}

    def chances(self, temperature: float) -> list[list[float]]:
        return [torch.softmax(row / temperature, 0).tolist() for row in self.logits]

    def chances_in_training(self, grpo: Grpo) -> list[list[float]]:
        """Averaged over GRPO's steps, since a scorer soon settles on a few choices.

        Every choice's reward is known, so a scorer is trained on these menus by the exact gradient of its reward.
        """
        scorer, steps = Scorer.fit(self.menus, self.settings), max(1, grpo.steps)
        scorer.start.fill_(RULES.index(self.rule))
        optimizer = torch.optim.Adam(scorer.parameters(), grpo.learning_rate)
        by_task = (_with_no_advantage([reward for _, reward in trial["menu"]]) for trial in self.trials)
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

    @property
    def choices_of_rules(self) -> float:
        """How many different choices the fixed rules make on one menu."""
        return fmean(len(set(picks)) for picks in zip(*self.picks.values(), strict=True))

    def _plain(self, name: str) -> Values:
        return [trial["plain"][name][0] for trial in self.trials]

    def _picked(self, rule: str) -> list[Values]:
        return [trial["menu"][pick] for trial, pick in zip(self.trials, self.picks[rule], strict=True)]

    def _best(self, offered: Sequence[Iterable[int]]) -> Values:
        pairs = zip(self.trials, offered, strict=True)
        return [_highest(trial["menu"][at] for at in (0, *indices)) for trial, indices in pairs]


def _highest(outcomes: Iterable[Values]) -> float | None:
    return max((score for score, _ in outcomes if score is not None), default=None)


def _with_no_advantage(rewards: Values) -> list[float]:
    """Give a choice with no value the mean of the others, since GRPO neither favours nor shuns it."""
    mean = known_mean(rewards) or 0.0
    return [mean if reward is None else reward for reward in rewards]


def _estimate(values: ArrayLike, problems: ArrayLike, limits: Limits | None, best_of: tuple[int, int] = (1, 1)) -> Row:
    return {"mean": float(np.asarray(values).mean()), "interval": interval(values, problems, limits, best_of=best_of)}
