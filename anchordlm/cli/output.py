"""What `score`, `check`, `pilot`, `verify`, `probe` and `anchortree` print. Results tables are in display.py.

Workflows are imported only for their types, so that no command waits for another's imports.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from anchordlm.core.task import Splits
from anchordlm.report.formatting import points, reward_text, with_interval
from anchordlm.utils.errors import UnreachableError
from anchordlm.utils.logging import visible

if TYPE_CHECKING:
    from anchordlm.plan.comparison import ComparisonPlan
    from anchordlm.plan.reward_checks import Audit
    from anchordlm.workflows.check import Checked
    from anchordlm.workflows.score import Score, Summary
    from anchordlm.workflows.verify import Findings

_MAX_LISTED = 20
_SHOWN_REPLIES = 3
_LIGHTEST, _HEAVIEST = (255, 244, 204), (240, 110, 20)  # the colours of the anchor weights 0 and 1


def plain(text: str, style: str = "") -> Text:
    """Wrap a user's or a model's text so that it is never read as markup, and can't send escape codes."""
    return Text(visible(text), style=style)


def new_table(names: Iterable[str], figures: Iterable[str] = (), **style: Any) -> Table:
    """Start a table with columns of names, and then columns of figures in this style."""
    table = Table(*names, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in figures:
        table.add_column(plain(heading), justify="right", **style)
    return table


def _say(text: str, style: str = "") -> None:
    """Print plain text without wrapping it."""
    Console(highlight=False, soft_wrap=True).print(plain(text, style))


def show_score_line(score: Score) -> None:
    verdict = score.verdict
    line = {
        "task_id": score.sample.task_id,
        "passed": score.passed if verdict.status.is_judged else None,
        "status": verdict.status,
        "success": score.success if verdict.status.is_judged else None,
        "detail": verdict.detail,
    }
    print(json.dumps(line | ({"measures": verdict.measures} if verdict.measures else {})))


def show_summary(group: str, summary: Summary, splits: Splits, asked_ks: Sequence[int]) -> None:
    heading = f"{sum(summary.statuses.values())} samples of {len(summary.task_ids)} tasks"
    if absent := sum(task.task_id not in summary.task_ids for task in splits.test):
        heading += f"; {absent} of the {len(splits.test)} test tasks have none"
    _say(f"{group}: {heading}" if group else heading, "bold")
    lines = {f"pass@{k}": f"{rate:.1%}" for k, rate in summary.pass_at_k.items()}
    if not summary.unjudged:
        lines |= {f"pass@{k}": f"needs {k} samples of each task" for k in asked_ks if k not in summary.pass_at_k}
    lines |= {name: f"{mean:.1%}" for name, mean in summary.measures.items()}
    if summary.success is not None:
        lines["success"] = f"{summary.success:.1%}"
    lines |= {status.replace("_", " "): str(count) for status, count in summary.statuses.items()}
    width = max(14, *(len(name) + 1 for name in lines))
    for name, value in lines.items():
        _say(f"  {name:<{width}}{value:>7}")
    if summary.unjudged:
        first = f"{summary.unjudged[0].sample.task_id}: {summary.unjudged[0].verdict.detail}"
        _say(f"There is no pass@k until every patch is judged. The first that isn't is {first}.")
    if summary.grader_faults:
        first = summary.grader_faults[0].verdict.detail
        _say(f"Grader faults are left out of pass@k, which leaves {summary.judged_tasks} tasks. The first: {first}")


def show_check(checked: Checked, is_valid: bool) -> None:
    """Print the audit and the estimates. Of a recipe that isn't valid, only an audit that found faults is shown."""
    splits, audit = checked.splits, checked.audit
    if audit is None or not (is_valid or audit.has_faults):
        return
    if not splits.all:
        print("The recipe and its data are valid.")
    else:
        if audit.is_flat:
            print(f"The recipe has {len(splits.all)} tasks, but its reward can't tell a right answer from none.")
        elif is_valid:
            print(f"The recipe is valid, with {len(splits.all)} tasks.")
        if not splits.train and not splits.all[0].project:  # a project's env has already said why
            print("None is a training task. To train, name another env, and this one in evaluation.env.")
        if checked.left_ungraded:
            print(f"A sample of {len(audit.do_nothing)} generated tasks is graded. With --all, every one is.")
        _show_audit(audit)
    if memory := checked.memory:
        parts = ", ".join(f"{name} {size / 2**30:.1f}" for name, size in memory.items())
        print(f"Estimated memory on each GPU: {sum(memory.values()) / 2**30:.1f} GiB ({parts}).")
    if (hours := checked.hours) and hours.by_stage:
        parts = ", ".join(f"{stage} {_time_range(*ends)}" for stage, ends in hours.by_stage.items())
        print(f"Estimated time on {hours.hardware}: {_time_range(*hours.total)} ({parts}).")


def _time_range(least: float, most: float) -> str:
    """Write a range of hours in one unit, with no more digits than such an estimate has."""
    scale, unit = (1, "h") if most >= 2 else (60, "min") if most >= 1 / 30 else (3600, "s")
    low, high = (float(f"{end:.2g}" if end >= 1 else f"{end:.1g}") for end in (scale * least, scale * most))
    return f"{low:g} to {high:g} {unit}"


def show_comparison_check(plan: ComparisonPlan, audits: Sequence[Audit]) -> None:
    if not any(audit.is_flat for audit in audits):
        _say("The recipe is valid.")
    for env, audit in zip(plan.envs, audits, strict=True):
        _say(f"{env.title}: {len(env.tasks)} tasks", "bold")
        _show_audit(audit)
    for model in plan.models:
        if model.cells:
            _say(f"{model.config.title}: {len(model.cells)} rows.")
        for error in model.errors:
            verdict = "NOT CHECKED" if isinstance(error, UnreachableError) else "FAULT"
            _say(f"{model.config.title}: {verdict}. {error}")


def _show_audit(audit: Audit) -> None:
    from anchordlm.rewards.programs import NO_ANSWER

    checked = len(audit.references) - len(audit.unjudged)
    if audit.unjudged:
        _say(f"{len(audit.unjudged)} references are NOT CHECKED, since only SWE-bench's harness can judge them.")
        if not checked:
            return
    if audit.do_nothing and all(grade.status is None for grade in audit.do_nothing.values()):
        _say("These tasks have no right answer to check, so only your rewards judge a reply.")
        _say(f"Below, doing nothing means replying {NO_ANSWER!r} to every task.")
    else:
        _say(f"{checked - len(audit.failing)} of {checked} references pass their tests and meet their constraints.")
        failures = []
        for name, grade in audit.failing.items():
            cause = "constraint broken" if grade.passed else f"{grade.status} ({grade.detail})".removesuffix(" ()")
            failures.append(f"{name}: {cause}")
        _show_list(failures)
        _say(f"A do-nothing answer passes {len(audit.too_easy)} of {len(audit.do_nothing)} tasks.")
        _show_list([f"{name}: passed by doing nothing" for name in audit.too_easy])
    if audit.flat:
        _say(str(audit.flat))
    if audit.unrewarded and not audit.is_flat:
        _say(f"On {len(audit.unrewarded)} more, it earns as much reward as the reference.")
        _show_list(audit.unrewarded)
    _show_mean_rewards(audit)


def _show_list(lines: Sequence[str]) -> None:
    for line in lines[:_MAX_LISTED]:
        _say("  " + " ".join(line.split()))
    if len(lines) > _MAX_LISTED:
        _say(f"  and {len(lines) - _MAX_LISTED} more")


def _show_mean_rewards(audit: Audit) -> None:
    def mean(name: str, grades: dict[str, Any]) -> str:
        known = [grade.rewards[name] for grade in grades.values() if grade.rewards.get(name) is not None]
        return f"{fmean(known):.3g}" if known else "none"

    grades = [*audit.references.values(), *audit.do_nothing.values()]
    for name in dict.fromkeys(name for grade in grades for name in grade.rewards):
        of_references = f"{mean(name, audit.references)} for references, " if audit.references else ""
        _say(f"Mean of {name!r}: {of_references}{mean(name, audit.do_nothing)} for doing nothing.")


def show_pilot(report: dict[str, Any], folder: Path) -> None:
    """Print what pilot.json holds."""
    say = Console(highlight=False).print
    say(f"{report['tasks']} of {report['validation_tasks']} validation tasks, in {report['minutes']:.1f} minutes:")
    say(_pilot_table(report))
    if report["scored_tasks"] < report["tasks"]:
        say(f"The table covers the {report['scored_tasks']} tasks that have a value in every row.")
    say("gain: over the best decoding. A row that takes the best for each task is a ceiling, and includes luck.")
    shares = (
        f"{with_interval(share['mean'], share['interval'], '{:.0%}'.format)} for a {kind}"
        for kind, share in report["signal"].items()
    )
    say(f"\nGroups of {report['group_size']} whose rewards would differ: {', '.join(shares)}.")
    stages = ", ".join(f"{stage} {_duration(hours)}" for stage, hours in report["hours_by_stage"].items())
    say(f"The recipe's whole run would take about {_duration(report['hours'])} on {report['device']} ({stages}).")
    if report["stages_left_out"]:
        say(f"That leaves out {' and '.join(report['stages_left_out'])}: the backbone was tried as it is now.")
    if report["peak_memory"]:
        say(f"It needs about {report['peak_memory'] / 2**30:.1f} GiB of memory, which was the pilot's peak.")
    _say(f"The figures are in {folder / 'pilot.json'}.\n")
    first, *rest = report["advice"]["sentences"]
    say(plain(first, "bold"), *map(plain, rest), sep="\n")


def _pilot_table(report: dict[str, Any]) -> Table:
    metric, show = ("success %", points) if report["metric"] == "success" else ("reward", reward_text)
    table = new_table([""], [f"{metric} (95% CI)", "gain (95% CI)"], no_wrap=True)
    for row in report["rows"]:
        score = with_interval(row["mean"], row["interval"], show)
        gain = "" if row["name"] == "tuned" else with_interval(row["gain"]["mean"], row["gain"]["interval"], show)
        table.add_row(plain(row["description"]), score, gain, style="bold" if row["kind"] else None)
    return table


def _duration(hours: float) -> str:
    if hours >= 1.5:
        return f"{hours:.1f} h"
    return f"{60 * hours:.1f} min" if hours >= 1 / 60 else f"{3600 * hours:.0f} s"


def show_verify(setup: dict[str, str], findings: Findings, is_general_text: bool) -> None:
    """Print the findings as plain text, to be pasted into a bug report."""
    lines = [*(f"{name}: {value}" for name, value in setup.items()), ""]
    lines += [f"{check.verdict:8}{check.name:13}{check.detail}" for check in findings.checks]
    lines.append(f"\n{'mode':14}{'tokens/s':>9}{'passes':>8}{'peak GiB':>10}{'same replies':>14}")
    for mode in findings.modes:
        memory = f"{mode.peak_memory / 2**30:.1f}" if mode.peak_memory else ""
        costs = f"{mode.tokens_per_second:9,.0f}{mode.forward_passes:8.1f}{memory:>10}"
        lines.append(f"{mode.name:14}{costs}{mode.same_replies:14.0%}")
    lines += [f"\nprompt: {prompt!r:.300}\nreply:  {reply!r}" for prompt, reply in findings.replies[:_SHOWN_REPLIES]]
    print(visible("\n".join(lines)))
    if not findings.faults:
        print("\nNo fault was found.")
    elif is_general_text and "recovery" in findings.faults:
        print("\nIf this backbone knows only one kind of task, check it on that, as in --env generated.")
    elif findings.faults <= {"template", "replies end"}:
        print("\nIf this is a base model, check it with --no-chat. If not, report the lines above as a bug.")
    else:
        print("\nDon't trust this backbone's results. Try another --family, or report the lines above as a bug.")


def show_ancestry(curves: list[dict[str, Any]], targets: int, depth: int, picture: Path) -> None:
    """Print the probe's gains. `curves` holds `depth + 1` points for each level of noise and order."""
    table = Table("noise", "order", *map(str, range(1, depth + 1)), box=box.SIMPLE_HEAD, pad_edge=False)
    for start in range(0, len(curves), depth + 1):
        first, *rest = curves[start : start + depth + 1]
        table.add_row(str(first["noise"]), first["order"], *map(_gain_cell, rest))
    heading = f"Nats gained on {targets} targets by the number of words revealed, with 95% intervals over tasks:"
    Console(highlight=False).print(heading, table)
    _say(f"The plot is {picture}.")


def _gain_cell(point: dict[str, Any]) -> str:
    bounds = " to ".join(f"{bound:.2f}" for bound in point["gain_interval"] or ())
    return f"{point['gain']:+.2f}\n{bounds}".rstrip()


def show_weights(text: str, spans: Sequence[tuple[int, int, float]], searched: str) -> None:
    """Print `text` with each (start, end, weight) span coloured, or followed by its weight where there is no colour."""
    console, shown, position = Console(highlight=False, soft_wrap=True), Text(), 0
    has_colour = console.color_system and not console.no_color
    for start, end, weight in spans:
        if weight:
            shown.append_text(plain(text[position:start], "dim")).append_text(plain(text[start:end], _colour(weight)))
            if not has_colour:
                shown.append(f"[{weight:.2f}]")
            position = end
    for line in shown.append_text(plain(text[position:], "dim")).split():
        console.print(line)
    if not position:
        console.print(f"No keyword or identifier was found in {searched}, so every weight is 0.")
    elif has_colour:
        console.print(Text.assemble("\nweight 0 ", *((f" {fifth / 5} ", _colour(fifth / 5)) for fifth in range(1, 6))))


def _colour(weight: float) -> str:
    parts = (round(light + weight * (heavy - light)) for light, heavy in zip(_LIGHTEST, _HEAVIEST, strict=True))
    return "black on rgb({},{},{})".format(*parts)
