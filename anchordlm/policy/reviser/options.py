"""What an attempt may do next: the open edits of its drafts' menus, and what its earlier choices say of each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import log1p
from typing import Any

import torch
from torch import Tensor

from anchordlm.policy.reviser.attempts import Attempt, Choice, Share, Version
from anchordlm.policy.reviser.menu import EditMenu, menu_from_record, outcome

Score = Callable[[Tensor], Tensor]  # [edit, input] -> each edit's logit


@dataclass(frozen=True, eq=False)
class Options:
    """What an attempt may do next: the edits of some menus, but for those that it has already made."""

    menus: Sequence[tuple[Version, EditMenu]]
    inputs: list[Tensor]  # for each menu, [edit, input]
    open: Tensor  # the indices of the edits that may be chosen, among those of all the menus

    def log_probs(self, score: Score, temperature: float = 1.0) -> Tensor:
        """Return the log-probability of each open edit. Every menu has the same weight before any is closed."""
        by_menu = [(score(inputs) / temperature).log_softmax(0) for inputs in self.inputs]
        return torch.cat(by_menu)[self.open].log_softmax(0)

    def choice(self, index: int) -> Choice:
        return [(version, edit) for version, menu in self.menus for edit in menu.edits][self.open[index]]


@dataclass
class Menus:
    """The menus of one batch of attempts. An attempt pays for a menu when it first sees it."""

    build: Callable[[Sequence[Version]], list[dict[str, Any]]]
    share: Share
    known: dict[Version, EditMenu]
    paid: set[tuple[Attempt, Version]] = field(default_factory=set)

    def options(self, attempts: Sequence[Attempt]) -> list[Options]:
        missing = list(dict.fromkeys(attempt.best for attempt in attempts if attempt.best not in self.known))
        for version, record in zip(missing, self.share(self.build, missing), strict=True):
            self.known[version] = menu_from_record(version.text, record)
        by_history: dict[object, Options] = {}  # the attempts of a group share their options until they part ways
        for attempt in attempts:
            if (attempt, attempt.best) not in self.paid:
                self.paid.add((attempt, attempt.best))
                menu = self.known[attempt.best]
                attempt.pay(menu.passes, menu.flops, menu.seconds)
            if (history := (attempt.best, *attempt.choices)) not in by_history:
                by_history[history] = self._options(attempt)
        return [by_history[attempt.best, *attempt.choices] for attempt in attempts]

    def _options(self, attempt: Attempt) -> Options:
        """Passing one more example may be luck, so the edits of earlier drafts stay open beside the best one's."""
        versions = attempt.versions if attempt.best.tried.results else [attempt.best]
        menus = [(version, self.known[version]) for version in versions]
        made = {outcome(version.text, edit) for version, edit in attempt.choices}
        made |= {hash(each.text) for each in versions}
        is_open = [
            version is attempt.best if result is None else result not in made
            for version, menu in menus
            for result in menu.outcomes
        ]
        inputs = [torch.cat([menu.features, _history(attempt, version, menu)], 1) for version, menu in menus]
        return Options(menus, inputs, torch.tensor(is_open).nonzero()[:, 0])


def _history(attempt: Attempt, version: Version, menu: EditMenu) -> Tensor:
    """Return the inputs of `HISTORY` for each edit of a menu."""
    starts, ends = menu.spans.T
    tried = [(edit.gaps[0].start, edit.gaps[-1].end) for of, edit in attempt.choices if of is version]
    overlaps = sum(((starts <= end) & (ends >= start) for start, end in tried), torch.zeros(len(starts)))
    last = attempt.choices[-1][1].gaps[0].start if attempt.choices else -1
    count = torch.full_like(overlaps, log1p(len(attempt.choices)))
    return torch.stack([count, overlaps.log1p(), (starts >= 0) & (starts < last)], 1)
