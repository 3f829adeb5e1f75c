"""The answer in plain words. It claims a difference only where the corrected test finds one."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from anchordlm.report.rankings import standings
from anchordlm.report.records import Row, distinct, joined
from anchordlm.report.results import Results, normalise
from anchordlm.report.training_findings import grpo_summary, reward_changes, run_findings, warm_starts
from anchordlm.report.wording import counted, one_line, p_text, reward_text, significance
from anchordlm.rewards.grader import TOTAL

_MATCHED = 0.95
_SPELLED_OUT = 3  # more comparisons than this are counted, and only the extremes are named
_TOLD = ("oracle", "true_length")  # arms that read the reference


def answer(results: dict[str, Any]) -> list[str]:
    """The findings of a results.json, the main one first."""
    return findings(normalise(results))


def findings(results: Results, of_seeds: Sequence[str] = ()) -> list[str]:
    """The findings, the main one first. `of_seeds` are those of a group's single runs, which pooled results lack."""
    tested = [row for row in results.rows if row.baseline]
    steered = [row for row in results.base if row.arm == "policy" and row.baseline]
    others = [row for row in results.base if row.arm != "none" and row.baseline]
    swept = [row for row in tested if row.setting and row.arm == "none"]
    swept_steered = [row for row in tested if row.setting and row.arm == "policy"]
    sentences = [
        *_comparisons(results, steered, "anchor policies"),
        " ".join(_comparisons(results, swept_steered, "anchor policies")),
        *reward_changes(results),
        *_seeds(steered),
        *_rivals(results, steered),
        *grpo_summary(results),
        *run_findings(results),
        *of_seeds,
        *_anchor_share(steered),
        *_oracle(results, steered),
        *_rewards(results, steered),
        *standings(results),
        *_trends(results),
        *_comparisons(results, [] if steered else others, "the other arms"),
        " ".join(_comparisons(results, swept, "other decoding settings")),
        *_units(results),
        *_left_out(results),
        *_cautions(results),
    ]
    return [one_line(sentence) for sentence in sentences if sentence]


def _seeds(steered: Sequence[Row]) -> Iterator[str]:
    for row in steered:
        scores = [score for score in row.by_seed.values() if score is not None]
        if len(scores) > 1:
            low, high = row.in_words(min(scores)), row.in_words(max(scores))
            spread = "" if row.seed_sd is None else f", with a standard deviation of {row.difference(row.seed_sd)}"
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
    opening = f"In {len(rows)} comparisons"
    if results.swept_keys and rows[0].arm != "none":
        opening += " at the swept settings" if rows[0].setting else f" at {results.setting_in_words(rows)}"
    verdicts = Counter(row.verdict for row in rows)
    if verdicts[""] == len(rows):
        yield f"{opening}, {subject} make no difference that is significant after correction."
        return
    metrics = " or ".join(distinct(row.metric_in_words for row in rows))
    yield (
        f"{opening}, {subject} raise {metrics} in {verdicts['better'] or 'none'} and lower it in "
        f"{verdicts['worse'] or 'none'}"
        + (f"; in {verdicts['']} the difference is not significant after correction." if verdicts[""] else ".")
    )
    for verdict, name in (("better", "gain"), ("worse", "loss")):
        if matching := [row for row in rows if row.verdict == verdict]:
            largest = max(matching, key=lambda row: abs(row.change or 0))
            yield f"The largest {name}: {_comparison(results, largest)}{_tuned(results, largest)}"


def _tuned(results: Results, row: Row) -> str:
    """The stronger baseline, to stand beside a policy's result."""
    if row.arm != "policy":
        return ""
    for tuned in results.base:
        if tuned.arm == "none_tuned" and tuned.baseline is row.baseline and tuned.policy in ("", row.policy):
            p = tuned.against_policy.get("p_adjusted")
            test = f" ({p_text(p)} against the policy)" if p is not None else ""
            return f" With no anchor and decoding tuned within the policy's compute, it is {tuned.in_words()}{test}."
    return ""


def _comparison(results: Results, row: Row) -> str:
    assert row.baseline
    names = results.names(row)
    place = " and ".join(filter(None, [names["backbone"], names["env"]]))
    conditions = [f"on {place}"] if place else []
    if row.arm == "none":
        subject, against = f"decoding with {row.setting}", f"at {results.setting_in_words([row.baseline])}"
    else:
        subject = f"the policy {names['policy']}".strip() if row.arm == "policy" else f"the arm {row.arm}"
        against = "with no anchor"
        if setting := results.setting_in_words([row]):
            conditions.append(f"at {setting}")
    if conditions:
        subject = f"{' '.join(conditions)}, {subject}"
    if row.change is None:
        return f"{subject} can't be compared, since no task has a value on both sides."
    before, after, tasks, metric = row.baseline.in_words(), row.in_words(), row.tasks_in_words(), row.metric_in_words
    if row.verdict:
        verb = "raises" if row.verdict == "better" else "hurts: it lowers"
        if row.arm == "none":
            before += f" {against}"
        test = f"{row.difference(row.change, '+')}, {p_text(row.p_adjusted)}"
        return f"{subject} {verb} {metric} from {before} to {after} on {tasks} ({test})."
    if row.change == 0:
        return f"{subject} ties: {metric} is {after} on {tasks}, as it is {against}."
    return f"{subject} scores {after} on {tasks}, against {before} {against}. {significance(row.p_adjusted)}"


def _anchor_share(steered: Sequence[Row]) -> Iterator[str]:
    """Say how much of the answer the policy wrote itself, since that part is no work of the backbone's."""
    if shares := sorted(row.anchor_share for row in steered if row.anchor_share is not None):
        span = " to ".join(distinct(f"{share:.0%}" for share in (shares[0], shares[-1])))
        yield f"The policy's anchors supply {span} of the answers' text, by characters. The backbone writes the rest."


def _oracle(results: Results, steered: Sequence[Row]) -> Iterator[str]:
    """Explain an oracle that scores below the policy, since its name suggests an upper bound."""
    oracles = [row for row in results.base if row.arm == "oracle"]
    below = [one for one in oracles for row in steered if one.baseline is row.baseline and one.score < row.score]
    if not below:
        return
    if len(steered) == 1:
        opening = f"The arm oracle scores {below[0].in_words()}, below the policy"
    else:
        opening = f"The arm oracle scores below the policy in {len(below)} of {len(steered)} comparisons"
    yield (
        f"{opening}. It is no upper bound: it pins a random span of one known right answer, whether or not that span "
        "helps the backbone."
    )


def _rewards(results: Results, steered: Sequence[Row]) -> Iterator[str]:
    """Where success is the headline, say what the policy did to the reward that it was trained on."""
    if not results.rewards or len(steered) > _SPELLED_OUT:
        return
    for row in steered:
        if row.has_verdict and row.baseline and TOTAL in row.rewards:
            total, before = row.rewards[TOTAL], row.baseline.rewards[TOTAL].mean
            if math.isnan(total.mean - before):
                continue
            place = f" for {results.label(row)}" if len(steered) > 1 else ""
            tasks = "" if total.tasks in (None, row.tasks) else f", on {row.task_count(total.tasks)} tasks"
            yield (
                f"The total reward{place} is {reward_text(total.mean)} with the policy, and {reward_text(before)} "
                f"with no anchor{tasks}. {significance(total.p_adjusted)}"
            )


def _rivals(results: Results, steered: Sequence[Row]) -> Iterator[str]:
    """Controls that do as well as a policy that helps, and so cast doubt on why it helps."""
    helped = [row for row in steered if row.verdict == "better"]
    spoken_of = ["none", "policy", *_TOLD, *(start.arm for start, _ in warm_starts(results))]
    for arm in distinct(row.arm for row in results.base if row.arm not in spoken_of):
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
            ours, theirs = (round(each.forward_passes or 0, 1) for each in (row, rival))
            cost = f", with {theirs:g} forward passes against {ours:g}" if ours and theirs and ours != theirs else ""
            yield f"{control} scores at least as high as the policy: {rival.in_words()}{cost}."
        elif level:
            yield f"{control} scores at least as high as the policy in {len(level)} of its {len(met)} gains."


def _trends(results: Results) -> Iterator[str]:
    """With no anchor, from the first value of a swept env to the last that the backbone ran."""
    for (env, option), rows in results.env_sweeps.items():
        for backbone in results.backbones:
            line = [(row, row.env_sweep) for row in rows if row.env_sweep and row.backbone == backbone]
            if len(line := [point for point in line if point[0].arm == "none"]) > 1:
                (first, start), (last, end) = line[0], line[-1]
                test = f" {significance(end.p_adjusted)}" if first.score != last.score else ""
                yield (
                    f"On {env}, {backbone} scores {first.in_words()} with {option} {start.value}, and "
                    f"{last.in_words()} with {end.value}.{test}"
                )


def _units(results: Results) -> Iterator[str]:
    if results.has_several_seeds:
        seeds = " or ".join(map(str, sorted({row.seeds for row in results.rows})))
        yield (
            f"Each task has {seeds} rollouts, one for each seed. Scores are means over rollouts, while the intervals "
            "and p-values count each task once."
        )


def _left_out(results: Results) -> Iterator[str]:
    """Say how many tasks the rows are compared on where some rollouts have no value, and in which rows those are."""
    if empty := [row for row in results.rows if row.unscored == row.tasks * row.seeds]:
        yield f"No rollout has a value in {_few([results.label(row) for row in empty])}, so there is no score."
    for env in results.envs:
        rows = [row for row in results.rows if row.env == env and 0 < row.unscored < row.tasks * row.seeds]
        if lacking := sorted(rows, key=lambda row: -row.unscored):
            counts = _few([f"{row.unscored:,} in {results.label(row)}" for row in lacking])
            yield (
                f"Some rollouts have no value ({counts}). Those with the same task and seed are left out of every "
                f"row, so all rows are compared on the same {lacking[0].tasks_in_words()}."
            )


def _few(rows: Sequence[str]) -> str:
    named = ", ".join(rows[:_SPELLED_OUT])
    return f"{named} and {counted(len(rows) - _SPELLED_OUT, 'more row')}" if len(rows) > _SPELLED_OUT else named


def earlier_releases(results: Results) -> Iterator[str]:
    """Say what can't be vouched for in a table, or in a model, that an earlier release made."""
    if models := one_line(", ".join(results.overlap_unchecked)):
        yield (
            f"Caution: an earlier release trained {models} and kept no record of the data, so these tasks could not "
            "be checked against it."
        )
    if not results.leaves_out_faults:
        yield (
            "Caution: an earlier release made this table. On few tasks or near 0% its intervals can be too narrow, and "
            "where a reward has no value its rows can be means over different tasks."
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
        yield f"The policy's anchor itself holds the final answer in up to {max(shares):.1%} of rollouts."
    spent = {(row.backbone, row.env, row.policy): row.flops for row in results.base if row.arm == "policy"}
    for row in results.base:
        theirs = spent.get((row.backbone, row.env, row.policy))
        if row.arm == "none_matched" and row.flops and theirs and row.flops < _MATCHED * theirs:
            yield f"{results.label(row)} can spend only {row.flops / theirs:.0%} of the policy's FLOPs."
    if faults := sum(row.statuses.get("grader_fault", 0) for row in results.rows):
        fate = "left out of every row" if results.leaves_out_faults else "counted here as not passed"
        yield f"The grader failed on {counted(faults, 'rollout')}, {fate}. Rerun to try again."
    for row in results.rows:
        for cause, count in row.no_replies.items():
            fix = " Raise decoding.length." if cause.endswith("length") else ""
            yield f"{joined([row.backbone, row.env])} gave no text for {counted(count, 'rollout')} ({cause}).{fix}"
    if results.failures:
        yield f"Failures cost {', '.join(distinct(failure.backbone for failure in results.failures))} some or all rows."
