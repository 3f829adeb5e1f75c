"""A pilot's figures -> what to do. The thresholds are our own, and docs/pilot.md states them."""

import math
from typing import Any, NamedTuple

from anchordlm.evaluation.statistics import FEWEST_PROBLEMS
from anchordlm.report.wording import points, reward_text
from anchordlm.workflows.pilot.headroom import Row

_SOLVED = 0.9  # of the tasks; above this, little is left for a policy
_WORTH = 0.05  # the least gain that is worth a run, as a share of the scores' range
_WEAK_SIGNAL = 0.1
_ROUNDING = 1e-9  # a chance below this is 0
_HOW = {
    "scorer": "a scorer (policy.kind=scorer)",
    "writer": "a writer (policy.kind=writer and a policy.model; with no references, warm_start.source=rollouts)",
}


class Advice(NamedTuple):
    verdict: str  # train, tune_decoding, already_succeeds, anchors_wont_help or unclear
    kind: str | None  # of the policy to train
    sentences: list[str]


def advise(found: dict[str, Any], span: float) -> Advice:
    """Give the verdict on what pilot.json is to hold. `span` is the range of the scores, which for success is 1."""
    rows: dict[str, Row] = {row["name"]: row for row in found["rows"]}
    none, tuned, more, is_success = rows["none"], rows["tuned"], rows["more_steps"], found["metric"] == "success"

    def said(value: float) -> str:
        """Round as the table does."""
        return f"{points(value)}%" if is_success else reward_text(value)

    def is_worthwhile(gain: float) -> bool:
        return gain > 0 and gain >= _WORTH * span

    settings = " ".join(f"decoding.{change}" for change in found["tuned_decoding"].split(", "))
    tuning = f"With no training, {settings} goes from {said(none['mean'])} to {said(tuned['mean'])}."
    asides = [tuning] if is_worthwhile(tuned["mean"] - none["mean"]) else []
    if is_worthwhile(more["gain"]["mean"]):
        asides.append(
            f"One token a step reaches {said(more['mean'])}, at {found['more_steps_cost']:.1f} times the time."
        )
    has_more = found["tasks"] < found["validation_tasks"]
    how = "Run it again for more tasks, or give it more --minutes." if has_more else "Add validation tasks."
    if found["problems"] < FEWEST_PROBLEMS:
        return Advice("unclear", None, [f"It is too early to tell, from fewer than {FEWEST_PROBLEMS} problems.", how])
    if is_success and none["mean"] >= _SOLVED:
        cause = f"The backbone already succeeds on {said(none['mean'])} of these tasks, so a policy has little to win."
        return Advice("already_succeeds", None, [f"Don't train. {cause}", "Try harder tasks, or fewer steps."])
    if is_success and tuned["mean"] >= _SOLVED:
        return Advice("tune_decoding", None, ["Don't train: tune the decoding, which leaves little to win.", tuning])
    # A scorer is given its candidates, and a writer must learn to write them, so it needs a clear lead.
    best = rows["spans"] if is_worthwhile(rows["spans"]["mean"] - rows["menu"]["mean"]) else rows["menu"]
    (low, high), kind = best["gain"]["interval"] or (-math.inf, math.inf), best["kind"]
    baseline = "no anchor" if tuned["mean"] == none["mean"] else "no anchor and the best decoding"
    room = (
        f"{best['description'].capitalize()} gives {said(best['mean'])}, against {said(tuned['mean'])} with {baseline}."
    )
    if is_worthwhile(best["gain"]["mean"]) and low > 0:
        sentences = [f"Train {_HOW[kind]}.", f"{room} A trained policy wins a part of that gap.", *asides]
        if kind == "scorer" and is_worthwhile(rows["rule"]["gain"]["mean"]):
            sentences.append(f"A fixed rule over the menu gets {said(rows['rule']['mean'])} with grpo.steps=0.")
        if found["signal"][kind]["mean"] < _WEAK_SIGNAL:
            sentences.append("Few groups would carry a signal, so try a larger grpo.group_size, or a graded reward.")
        return Advice("train", kind, sentences)
    is_flat = not any(row["mean"] for row in rows.values()) if is_success else not span
    if is_flat and not has_more and any(signal["mean"] > _ROUNDING for signal in found["signal"].values()):
        cause = "Nothing succeeded at all, but the rewards differ, so GRPO would learn from those alone."
        return Advice(
            "unclear", None, [f"It is too early to tell. {cause}", "Try a stronger backbone or easier tasks."]
        )
    if is_flat and not has_more:
        cause = "nothing succeeded at all" if is_success else "every rollout had the same reward"
        fix = "Try a stronger backbone, easier tasks or a graded reward such as share_passed."
        return Advice("anchors_wont_help", None, [f"Don't train: {cause}, so GRPO would have no signal.", fix])
    if is_worthwhile(high):
        return Advice("unclear", None, [f"It is too early to tell. {room}", how, *asides])
    return Advice(
        "tune_decoding" if tuning in asides else "anchors_wont_help",
        None,
        [f"Don't train: these anchors won't help. {room}", *asides],
    )
