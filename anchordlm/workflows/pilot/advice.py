"""A pilot's figures -> what to do. The thresholds are our own, and docs/pilot.md states them."""

from typing import Any, NamedTuple

from anchordlm.workflows.pilot.headroom import Row

_SOLVED = 0.9  # of the tasks; above this, little is left for a policy
_WORTH = 0.05  # the least gain that is worth a run, as a share of the scores' range
_FEWEST_TASKS = 10
_WEAK_SIGNAL = 0.1
_HOW = {
    "scorer": "a scorer (policy.kind=scorer)",
    "writer": "a writer (policy.kind=writer and a policy.model; with no references, warm_start.source=rollouts)",
}


class Advice(NamedTuple):
    verdict: str  # train, tune_decoding, already_succeeds, anchors_wont_help or unclear
    kind: str | None  # of the policy to train
    sentences: list[str]


def advise(found: dict[str, Any], span: float) -> Advice:
    """`found` is what pilot.json is to hold. `span` is the range of the scores, which for success is 1."""
    rows: dict[str, Row] = {row["name"]: row for row in found["rows"]}
    none, tuned, more, is_success = rows["none"], rows["tuned"], rows["more_steps"], found["metric"] == "success"

    def said(value: float) -> str:
        return f"{value:.0%}" if is_success else f"{value:.3g}"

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
    if has_more and found["tasks"] < _FEWEST_TASKS:
        return Advice("unclear", None, ["It is too early to tell.", how])
    if is_success and none["mean"] >= _SOLVED:
        cause = f"The backbone already succeeds on {said(none['mean'])} of these tasks, so a policy has little to win."
        return Advice("already_succeeds", None, [f"Don't train. {cause}", "Try harder tasks, or fewer steps."])
    if is_success and tuned["mean"] >= _SOLVED:
        return Advice("tune_decoding", None, ["Don't train: tune the decoding, which leaves little to win.", tuning])
    # A scorer is given its candidates, and a writer must learn to write them, so it needs a clear lead.
    best = rows["spans"] if is_worthwhile(rows["spans"]["mean"] - rows["menu"]["mean"]) else rows["menu"]
    gain, kind = best["gain"], best["kind"]
    room = f"The best candidate of each task gives {said(best['mean'])}, against {said(tuned['mean'])} with no anchor."
    if is_worthwhile(gain["mean"]) and gain["interval"][0] > 0:
        sentences = [f"Train {_HOW[kind]}.", f"{room} A trained policy wins a part of that gap.", *asides]
        if kind == "scorer" and is_worthwhile(rows["rule"]["gain"]["mean"]):
            sentences.append(f"A fixed rule over the menu gets {said(rows['rule']['mean'])} with grpo.steps=0.")
        if found["signal"][kind]["mean"] < _WEAK_SIGNAL:
            sentences.append("Few groups would carry a signal, so try a larger grpo.group_size, or a graded reward.")
        return Advice("train", kind, sentences)
    if is_worthwhile(gain["interval"][1]) and (has_more or gain["mean"] > 0):
        return Advice("unclear", None, [f"It is too early to tell. {room}", how, *asides])
    if is_success and not max(row["mean"] for row in rows.values()):
        asides.append(
            "Nothing succeeded at all. Try a stronger backbone, easier tasks or a graded reward such as share_passed."
        )
    return Advice(
        "tune_decoding" if tuning in asides else "anchors_wont_help",
        None,
        [f"Don't train: these anchors won't help. {room}", *asides],
    )
