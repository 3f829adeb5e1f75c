"""The answer in plain words. It claims a difference only where the corrected test finds one."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from anchordlm.report.records import ALPHA, Results, Row, distinct, joined, normalise
from anchordlm.report.wording import counted, one_line, reward_text
from anchordlm.rewards.grader import TOTAL

_MATCHED = 0.95
_SPELLED_OUT = 3  # more comparisons than this are counted, and only the extremes are named
_TOLD = ("oracle", "true_length")  # arms that read the reference


def answer(results: dict[str, Any]) -> list[str]:
    """The findings of a results.json, the main one first."""
    return findings(normalise(results))


def findings(results: Results) -> list[str]:
    steered = [row for row in results.base if row.arm == "policy" and row.baseline]
    others = [row for row in results.base if row.arm != "none" and row.baseline]
    swept = [row for row in results.rows if row.setting and row.arm == "none" and row.baseline]
    sentences = [
        *_comparisons(results, steered, "anchor policies"),
        *_seeds(results, steered),
        *_rivals(results, steered),
        *(sentence for gain, sentence in grpo_gains(results) if gain > 0 and len(steered) <= _SPELLED_OUT),
        results.validation.get("conclusion", ""),
        *_rewards(results, steered),
        *(sentence for env in results.main_envs for sentence in _standing(results, env, bool(steered))),
        *(sentence for env in results.main_envs for sentence in _standing_with_policies(results, steered, env)),
        *_trends(results),
        *_comparisons(results, [] if steered else others, "the other arms"),
        " ".join(_comparisons(results, swept, "other decoding settings")),
        *_cautions(results),
    ]
    return [one_line(sentence) for sentence in sentences if sentence]


def grpo_gains(results: Results) -> Iterator[tuple[float, str]]:
    """What GRPO added to each warm start on the held-out tasks, as a number and in words."""
    trained = {(row.backbone, row.env, row.policy): row for row in results.base if row.arm == "policy"}
    for start in (row for row in results.base if row.arm == "warm_start"):
        row = trained.get((start.backbone, start.env, start.policy))
        if row and not math.isnan(gain := row.score - start.score):
            place = f" for {results.label(row)}" * (len(trained) > 1)
            test = f" {_test(start.against_policy.get('p_adjusted'))}" * (gain != 0)
            yield (
                gain,
                f"Reinforcement learning's own gain{place} is {_difference(row, gain, '+')}: {_metric(row)} is "
                f"{start.in_words()} after the warm start, and {row.in_words()} after GRPO.{test}",
            )


def _difference(row: Row, value: float | None, sign: str = "") -> str:
    return row.cell(value, sign) + " points" * row.has_verdict


def _seeds(results: Results, steered: Sequence[Row]) -> Iterator[str]:
    for row in steered:
        scores = [score for score in row.by_seed.values() if score is not None]
        if len(scores) > 1:
            low, high = (row.cell(score) + "%" * row.has_verdict for score in (min(scores), max(scores)))
            spread = f", with a standard deviation of {_difference(row, row.seed_sd)}" * (row.seed_sd is not None)
            yield (
                f"The policy's score is the mean of {len(scores)} training seeds, which score {low} to {high}"
                f"{spread}. The intervals and p-values are over tasks, not over seeds."
            )


def _comparisons(results: Results, rows: Sequence[Row], subject: str) -> Iterator[str]:
    if len(rows) <= _SPELLED_OUT:
        for row in rows:
            sentence = _comparison(results, row)
            yield sentence[0].upper() + sentence[1:] + _tuned(results, row)
        return
    verdicts = Counter(row.verdict for row in rows)
    if verdicts[""] == len(rows):
        yield f"In {len(rows)} comparisons, {subject} make no difference that is significant after correction."
        return
    metrics = " or ".join(distinct(_metric(row) for row in rows))
    yield (
        f"In {len(rows)} comparisons, {subject} raise {metrics} in {verdicts['better'] or 'none'} and lower it in "
        f"{verdicts['worse'] or 'none'}"
        + (f"; in {verdicts['']} the difference is not significant after correction." if verdicts[""] else ".")
    )
    for verdict, name in (("better", "gain"), ("worse", "loss")):
        if matching := [row for row in rows if row.verdict == verdict]:
            largest = max(matching, key=lambda row: abs(row.change or 0))
            yield f"The largest {name}: {_comparison(results, largest)}{_tuned(results, largest)}"


def _tuned(results: Results, row: Row) -> str:
    """The stronger baseline, to stand beside a policy's result."""
    for tuned in results.base if row.arm == "policy" else ():
        if tuned.arm == "none_tuned" and tuned.baseline is row.baseline and tuned.policy in ("", row.policy):
            p = tuned.against_policy.get("p_adjusted")
            test = f" ({_p(p)} against the policy)" if p is not None else ""
            return f" With no anchor and decoding tuned within the policy's compute, it is {tuned.in_words()}{test}."
    return ""


def _comparison(results: Results, row: Row) -> str:
    assert row.baseline
    names = results.names(row)
    if row.arm == "none":
        subject, against = f"decoding with {row.setting}", "with the recipe's settings"
    else:
        subject = "the policy" if row.arm == "policy" else f"the arm {row.arm}"
        subject += f" {names['policy']}" if row.arm == "policy" and names["policy"] else ""
        against = "with no anchor"
    place = " and ".join(filter(None, [names["backbone"], names["env"]]))
    subject = f"on {place}, {subject}" if place else subject
    before, after, tasks = row.baseline.in_words(), row.in_words(), counted(row.tasks, "task")
    if row.verdict:
        verb = "raises" if row.verdict == "better" else "hurts: it lowers"
        change = _difference(row, row.change, "+")
        return f"{subject} {verb} {_metric(row)} from {before} to {after} on {tasks} ({change}, {_p(row.p_adjusted)})."
    if row.change == 0:
        return f"{subject} ties: {_metric(row)} is {after} on {tasks}, as it is {against}."
    return f"{subject} scores {after} on {tasks}, against {before} {against}. {_test(row.p_adjusted)}"


def _metric(row: Row) -> str:
    return "success" if row.has_verdict else "the reward"


def _rewards(results: Results, steered: Sequence[Row]) -> Iterator[str]:
    """Where success is the headline, what the policy did to the reward that it was trained on."""
    for row in steered if results.rewards and len(steered) <= _SPELLED_OUT else ():
        if row.has_verdict and row.baseline and TOTAL in row.rewards:
            total, before = row.rewards[TOTAL], row.baseline.rewards[TOTAL].mean
            place = f" for {results.label(row)}" * (len(steered) > 1)
            yield (
                f"The total reward{place} is {reward_text(total.mean)} with the policy, and {reward_text(before)} "
                f"with no anchor. {_test(total.p_adjusted)}"
            )


def _rivals(results: Results, steered: Sequence[Row]) -> Iterator[str]:
    """Controls that do as well as a policy that helps, and so cast doubt on why it helps."""
    helped = [row for row in steered if row.verdict == "better"]
    for arm in distinct(row.arm for row in results.base if row.arm not in ("none", "policy", *_TOLD)):
        met = [
            (row, rival)
            for row in helped
            for rival in results.base
            if rival.arm == arm and rival.baseline is row.baseline
            if results.names(rival)["policy"] in ("", row.policy)
        ]
        level = [(row, rival) for row, rival in met if rival.score >= row.score]
        control = f"The control {arm}" + (f" ({level[0][1].description})" if level and level[0][1].description else "")
        if level and len(steered) == 1:
            row, rival = level[0]
            cost = ""
            if row.forward_passes and rival.forward_passes and row.forward_passes != rival.forward_passes:
                cost = f", with {rival.forward_passes:.4g} forward passes against {row.forward_passes:.4g}"
            yield f"{control} scores at least as high as the policy: {rival.in_words()}{cost}."
        elif level:
            yield f"{control} scores at least as high as the policy in {len(level)} of its {len(met)} gains."


def _standing(results: Results, env: str, has_policy: bool) -> Iterator[str]:
    rows = [row for row in results.base if row.arm == "none" and row.env == env and not math.isnan(row.score)]
    if len(rows) > has_policy:
        yield _ranking(results, rows, "With no anchor")


def _standing_with_policies(results: Results, steered: Sequence[Row], env: str) -> Iterator[str]:
    for policy in distinct(row.policy for row in steered):
        rows = [row for row in steered if (row.env, row.policy) == (env, policy) and not math.isnan(row.score)]
        if len(rows) > 1:
            yield _ranking(results, rows, f"With the policy {results.names(rows[0])['policy']}".strip())


def _ranking(results: Results, rows: Sequence[Row], condition: str) -> str:
    """Backbone against backbone, for rows that differ in nothing else."""
    best, *rest = sorted(rows, key=lambda row: -row.score)
    opening = f"{condition}{f' on {best.env}' if len(results.envs) > 1 else ''}, {best.backbone}"
    score = f"{best.in_words()} {'of' if best.has_verdict else 'on'} {counted(best.tasks, 'task')}"
    score += f" (95% interval {best.span()})" if best.score_interval else ""
    if not rest:
        return f"{opening} {'solves' if best.has_verdict else 'earns a mean reward of'} {score}."
    if rest[0].score == best.score:
        return f"{opening} and {rest[0].backbone} tie for the highest score: {score}."
    wanted = (best.env, "", best.arm, best.policy, {best.backbone, rest[0].backbone})
    tests = (p for p in results.pairs if (p.env, p.setting, p.arm, p.policy, {p.first, p.second}) == wanted)
    return (
        f"{opening} scores highest of {len(rows)} backbones: {score}. Next is {rest[0].backbone}, at "
        f"{rest[0].in_words()}. {_test(next((pair.p_adjusted for pair in tests), None))}"
    )


def _trends(results: Results) -> Iterator[str]:
    """With no anchor, from the first value of a swept env to the last that the backbone ran."""
    for (env, option), rows in results.env_sweeps.items():
        for backbone in results.backbones:
            line = [(row, row.env_sweep) for row in rows if row.env_sweep and row.backbone == backbone]
            if len(line := [point for point in line if point[0].arm == "none"]) > 1:
                (first, start), (last, end) = line[0], line[-1]
                yield (
                    f"On {env}, {backbone} scores {first.in_words()} with {option} {start.value}, and "
                    f"{last.in_words()} with {end.value}." + f" {_test(end.p_adjusted)}" * (first.score != last.score)
                )


def _cautions(results: Results) -> Iterator[str]:
    if results.trained_with_rewards:
        yield (
            f"Caution: the policy was trained with other rewards ({', '.join(results.trained_with_rewards)}), and its "
            "rollouts were then graded again with the rewards on this page."
        )
    if count := sum(row.unjudged for row in results.unjudged):
        rows = counted(len(results.unjudged), "row")
        yield f"The SWE-bench harness has yet to judge {counted(count, 'prediction')}, so there is no score for {rows}."
    if shares := [row.anchor_answer_rate for row in results.base if row.arm == "policy" and row.anchor_answer_rate]:
        yield f"The policy's anchor itself holds the final answer in up to {max(shares):.1%} of tasks."
    spent = {(row.backbone, row.env, row.policy): row.flops for row in results.base if row.arm == "policy"}
    for row in results.base:
        theirs = spent.get((row.backbone, row.env, row.policy))
        if row.arm == "none_matched" and row.flops and theirs and row.flops < _MATCHED * theirs:
            yield f"{results.label(row)} can spend only {row.flops / theirs:.0%} of the policy's FLOPs."
    if faults := sum(row.statuses.get("grader_fault", 0) for row in results.rows):
        yield f"The grader failed on {counted(faults, 'rollout')}, counted here as not passed. Rerun to try again."
    for row in results.rows:
        for cause, count in row.no_replies.items():
            fix = " Raise decoding.length." * cause.endswith("length")
            yield f"{joined([row.backbone, row.env])} gave no text for {counted(count, 'rollout')} ({cause}).{fix}"
    if results.failures:
        yield f"Failures cost {', '.join(distinct(failure.backbone for failure in results.failures))} some or all rows."


def _test(p: float | None) -> str:
    if p is None:
        return "The difference was not tested."
    return f"The difference is {'' if p < ALPHA else 'not '}significant after correction ({_p(p)})."


def _p(p: float | None) -> str:
    return f"p = {p:.2g}" if p and p >= 0.001 else "p < 0.001"
