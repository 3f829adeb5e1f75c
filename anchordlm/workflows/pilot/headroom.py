"""Trials -> how much there is to win, and how many groups would carry a signal."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

import torch

from anchordlm.core.task import Task
from anchordlm.evaluation.statistics import bootstrap
from anchordlm.policy.features import FEATURES
from anchordlm.policy.menu import Menu
from anchordlm.policy.scorer import RULES, Scorer
from anchordlm.policy.settings import ScorerSettings
from anchordlm.training.settings import Grpo
from anchordlm.workflows.pilot.trials import Trial

Row = dict[str, Any]
_REHEARSED_STEPS = 100  # later steps are taken to draw as the last of these does


def ranked_decodings(trials: Sequence[Trial]) -> list[str]:
    """Of those that every task was tried with, the best first. The recipe's own is `none`, and wins a tie."""
    names = [name for name in trials[0]["plain"] if name != "more_steps" and all(name in t["plain"] for t in trials)]
    return sorted(names, key=lambda name: [-sum(trial["plain"][name][part] for trial in trials) for part in (0, 1)])


def signal(rewards: Sequence[float], chances: Sequence[float], group_size: int) -> float:
    """The chance that a group's rewards are not all equal, where each choice is drawn with its chance."""
    by_reward: dict[float, float] = defaultdict(float)
    for reward, chance in zip(rewards, chances, strict=True):
        by_reward[reward] += chance / sum(chances)
    return max(0.0, 1 - sum(chance**group_size for chance in by_reward.values()))


class Headroom:
    def __init__(
        self, tasks: Sequence[Task], trials: Sequence[Trial], menus: Sequence[Menu], settings: ScorerSettings
    ) -> None:
        self.trials, self.menus, self.settings = trials, menus, settings
        self.problems = [task.problem or task.task_id for task in tasks]
        self.tuned = ranked_decodings(trials)[0]
        scorer = Scorer.fit(menus, settings)
        logits = {rule: [scorer.rule_logits(menu, rule) for menu in menus] for rule in RULES}
        self.picks = {rule: [int(row.argmax()) for row in rows] for rule, rows in logits.items()}
        self.rule = max(RULES, key=lambda rule: sum(outcome[1] for outcome in self._picked(rule)))
        self.logits = logits[self.rule]  # those of a scorer as GRPO would find it

    def rows(self) -> list[Row]:
        """Each has the kind of policy that could win it, if any, and its gain over tuned decoding."""
        rows = [
            self._row("none", None, "no anchor", self._plain("none")),
            self._row("tuned", None, "no anchor, the best decoding at the same steps", self._plain(self.tuned)),
            self._row("more_steps", None, "no anchor, one token a step", self._plain("more_steps")),
        ]
        for column, source in enumerate(self.settings.menu, len(FEATURES)):
            offered = [menu.features[:, column].nonzero().flatten().tolist() for menu in self.menus]
            if any(any(indices) for indices in offered):  # the first choice is no anchor
                name = source.name.rpartition(":")[2]
                rows.append(self._row(f"menu/{name}", None, f"the best of the source {name}", self._best(offered)))
        whole = self._best([range(len(menu.choices)) for menu in self.menus])
        spans = [max(score for score, _ in (trial["plain"]["none"], *trial["spans"])) for trial in self.trials]
        return [
            *rows,
            self._row(
                "rule", None, "a fixed rule over the menu, with no training", [o[0] for o in self._picked(self.rule)]
            ),
            self._row("menu", "scorer", "the best of the whole menu", whole),
            self._row("spans", "writer", "the best span of the backbone's own best answer", spans),
        ]

    def signals(self, group_size: int, temperature: float) -> dict[str, Row]:
        """By kind of policy, at the start of GRPO. A writer is taken to draw evenly among its spans and no anchor."""
        scorer = [
            signal([reward for _, reward in trial["menu"]], chances, group_size)
            for trial, chances in zip(self.trials, self.chances(temperature), strict=True)
        ]
        rewards = ([reward for _, reward in (trial["plain"]["none"], *trial["spans"])] for trial in self.trials)
        writer = [signal(its, [1] * len(its), group_size) for its in rewards]
        return {"scorer": self._estimate(scorer), "writer": self._estimate(writer)}

    def chances(self, temperature: float) -> list[list[float]]:
        return [torch.softmax(row / temperature, 0).tolist() for row in self.logits]

    def chances_in_training(self, grpo: Grpo) -> list[list[float]]:
        """Averaged over GRPO's steps, since a scorer soon settles on a few choices.

        Every choice's reward is known, so a scorer is trained on these menus by the exact gradient of its reward.
        """
        scorer, steps = Scorer.fit(self.menus, self.settings), max(1, grpo.steps)
        scorer.start.fill_(RULES.index(self.rule))
        optimizer = torch.optim.Adam(scorer.parameters(), grpo.learning_rate)
        rewards = torch.tensor([reward for trial in self.trials for _, reward in trial["menu"]], dtype=torch.float32)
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

    def _plain(self, name: str) -> list[float]:
        return [trial["plain"][name][0] for trial in self.trials]

    def _picked(self, rule: str) -> list[list[float]]:
        return [trial["menu"][pick] for trial, pick in zip(self.trials, self.picks[rule], strict=True)]

    def _best(self, offered: Sequence[Iterable[int]]) -> list[float]:
        return [max(trial["menu"][at][0] for at in (0, *its)) for trial, its in zip(self.trials, offered, strict=True)]

    def _estimate(self, values: Sequence[float]) -> Row:
        return {"mean": fmean(values), "interval": bootstrap(values, self.problems)}

    def _row(self, name: str, kind: str | None, description: str, scores: Sequence[float]) -> Row:
        gains = [ours - theirs for ours, theirs in zip(scores, self._plain(self.tuned), strict=True)]
        return {
            "name": name,
            "kind": kind,
            "description": description,
            **self._estimate(scores),
            "gain": self._estimate(gains),
        }
