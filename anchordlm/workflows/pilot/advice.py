"""A pilot's figures -> what to do. The thresholds are our own, and docs/pilot.md states them."""

import math
from typing import Any, NamedTuple

from anchordlm.evaluation.statistics import FEWEST_PROBLEMS
from anchordlm.report.wording import points, reward_text
from anchordlm.workflows.pilot.headroom import Row

_SOLVED = 0.9  # of the tasks; above this, little is left for a policy
_WORTHWHILE = 0.05  # the least gain that is worth a run, as a share of the scores' range
_WEAK_SIGNAL = 0.1
_ROUNDING = 1e-9  # a chance below this is 0
_HOW_TO_TRAIN = {
    "menu": "a scorer (policy.kind=scorer)",
    "spans": "a writer (policy.kind=writer and a policy.model; with no references, warm_start.source=rollouts)",
}


class Advice(NamedTuple):
    verdict: str  # train, tune_decoding, already_succeeds, anchors_wont_help or unclear
    kind: str | None  # of the policy to train
    sentences: list[str]


class _Figures:
    """A pilot's rows by name, with each mean rounded as the table shows it."""

    def __init__(self, report: dict[str, Any], score_range: float) -> None:
        self.report, self.score_range, self.is_success = report, score_range, report["metric"] == "success"
        self.rows: dict[str, Row] = {row["name"]: row for row in report["rows"]}
        self.means = {name: row["mean"] for name, row in self.rows.items()}
        self.shown = {name: f"{points(x)}%" if self.is_success else reward_text(x) for name, x in self.means.items()}
        settings = " ".join(f"decoding.{change}" for change in report["tuned_decoding"].split(", "))
        self.tuning = f"With no training, {settings} goes from {self.shown['none']} to {self.shown['tuned']}."
        self.tuning_helps = self.is_worthwhile(self.means["tuned"] - self.means["none"])

    def is_worthwhile(self, gain: float) -> bool:
        return gain > 0 and gain >= _WORTHWHILE * self.score_range

    def beats_tuning(self, name: str) -> bool:
        return self.is_worthwhile(self.rows[name]["gain"]["mean"])

    def against_tuning(self, name: str) -> str:
        baseline = "no anchor" if self.means["tuned"] == self.means["none"] else "no anchor and the best decoding"
        subject = self.rows[name]["description"].capitalize()
        return f"{subject} gives {self.shown[name]}, against {self.shown['tuned']} with {baseline}."

    def other_options(self) -> list[str]:
        """Return a sentence for each change of the decoding that is worthwhile."""
        sentences = [self.tuning] if self.tuning_helps else []
        if self.beats_tuning("more_steps"):
            cost = self.report["more_steps_cost"]
            sentences.append(f"One token a step reaches {self.shown['more_steps']}, at {cost:.1f} times the time.")
        return sentences


def advise(report: dict[str, Any], score_range: float) -> Advice:
    """Turn pilot.json's figures into advice. The thresholds are our own, and docs/pilot.md states them."""
    figures, has_untried = _Figures(report, score_range), report["tasks"] < report["validation_tasks"]
    add_tasks = "Run it again for more tasks, or give it more --minutes." if has_untried else "Add validation tasks."
    if report["problems"] < FEWEST_PROBLEMS:
        verdict = f"It is too early to tell, from fewer than {FEWEST_PROBLEMS} problems."
        return Advice("unclear", None, [verdict, add_tasks])
    if figures.is_success and figures.means["none"] >= _SOLVED:
        rate = figures.shown["none"]
        cause = f"The backbone already succeeds on {rate} of these tasks, so a policy has little to win."
        return Advice("already_succeeds", None, [f"Don't train. {cause}", "Try harder tasks, or fewer steps."])
    if figures.is_success and figures.means["tuned"] >= _SOLVED:
        verdict = "Don't train: tune the decoding, which leaves little to win."
        return Advice("tune_decoding", None, [verdict, figures.tuning])
    # A scorer is given its candidates, and a writer must learn to write them, so a writer needs a clear lead.
    best = "spans" if figures.is_worthwhile(figures.means["spans"] - figures.means["menu"]) else "menu"
    low, high = figures.rows[best]["gain"]["interval"] or (-math.inf, math.inf)
    if figures.beats_tuning(best) and low > 0:
        return _advice_to_train(figures, best)
    is_flat = not any(figures.means.values()) if figures.is_success else not score_range
    if is_flat and not has_untried:
        return _advice_for_flat_scores(figures)
    gap, options = figures.against_tuning(best), figures.other_options()
    if figures.is_worthwhile(high):
        return Advice("unclear", None, [f"It is too early to tell. {gap}", add_tasks, *options])
    verdict = "tune_decoding" if figures.tuning_helps else "anchors_wont_help"
    return Advice(verdict, None, [f"Don't train: these anchors won't help. {gap}", *options])


def _advice_to_train(figures: _Figures, best: str) -> Advice:
    kind, gap = figures.rows[best]["kind"], f"{figures.against_tuning(best)} A trained policy wins a part of that gap."
    sentences = [f"Train {_HOW_TO_TRAIN[best]}.", gap, *figures.other_options()]
    if best == "menu" and figures.beats_tuning("rule"):
        sentences.append(f"A fixed rule over the menu gets {figures.shown['rule']} with grpo.steps=0.")
    if figures.report["signal"][kind]["mean"] < _WEAK_SIGNAL:
        sentences.append("Few groups would carry a signal, so try a larger grpo.group_size, or a graded reward.")
    return Advice("train", kind, sentences)


def _advice_for_flat_scores(figures: _Figures) -> Advice:
    if any(signal["mean"] > _ROUNDING for signal in figures.report["signal"].values()):
        cause = "Nothing succeeded at all, but the rewards differ, so GRPO would learn from those alone."
        fix = "Try a stronger backbone or easier tasks."
        return Advice("unclear", None, [f"It is too early to tell. {cause}", fix])
    cause = "nothing succeeded at all" if figures.is_success else "every rollout had the same reward"
    fix = "Try a stronger backbone, easier tasks or a graded reward such as share_passed."
    return Advice("anchors_wont_help", None, [f"Don't train: {cause}, so GRPO would have no signal.", fix])
