"""What `score` and `check` print."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

from rich.console import Console

from anchordlm.cli.text import plain
from anchordlm.core.task import Splits
from anchordlm.rewards import Status
from anchordlm.rewards.grader import Grade
from anchordlm.rewards.idle import NO_ANSWER
from anchordlm.workflows.check import Audit
from anchordlm.workflows.score import Score, mean_measures, mean_pass_at_k, mean_success

_LISTED = 20
_USUAL_KS = (1, 10, 100)


def show_lines(scores: Iterable[Score]) -> None:
    for score in scores:
        line: dict[str, object] = {
            "task_id": score.sample.task_id,
            "passed": score.passed,
            "status": score.verdict.status,
        }
        line |= {"success": score.passed and score.constraints_met, "detail": score.verdict.detail}
        if not score.verdict.status.is_judged:
            line |= {"passed": None, "success": None}
        print(json.dumps(line | ({"measures": score.verdict.measures} if score.verdict.measures else {})))


def show_scores(scores: Iterable[Score], splits: Splits, wanted: Sequence[int]) -> None:
    console, groups = Console(highlight=False, soft_wrap=True), defaultdict(list)
    for score in scores:
        groups[score.sample.group].append(score)
    for group, members in groups.items():
        present = {member.sample.task.task_id for member in members}
        absent = sum(task.task_id not in present for task in splits.test)
        note = f"; {absent} of the {len(splits.test)} test tasks have none" if absent else ""
        name = f"{group}: " if group else ""
        console.print(plain(f"{name}{len(members)} samples of {len(present)} tasks{note}", "bold"))
        waiting = [score for score in members if score.verdict.status is Status.UNJUDGED]
        rates = mean_pass_at_k(members, wanted or _USUAL_KS)
        lines = {f"pass@{k}": f"{rate:.1%}" for k, rate in rates.items()}
        lines |= {f"pass@{k}": f"needs {k} samples of each task" for k in wanted if k not in rates and not waiting}
        lines |= {name: f"{mean:.1%}" for name, mean in mean_measures(members).items()}
        success = mean_success(members)
        if success is not None and not waiting and any(score.sample.task.constraints for score in members):
            lines["success"] = f"{success:.1%}"
        statuses = Counter(score.verdict.status for score in members)
        lines |= {status.replace("_", " "): str(statuses[status]) for status in Status if statuses[status]}
        width = max(14, *(len(name) + 1 for name in lines))
        for name, value in lines.items():
            console.print(plain(f"  {name:<{width}}{value:>7}"))
        if waiting:
            first = f"{waiting[0].sample.task_id}: {waiting[0].verdict.detail}"
            console.print(plain(f"There is no pass@k until every patch is judged. The first that isn't is {first}."))
        if faults := [score for score in members if score.verdict.status is Status.GRADER_FAULT]:
            judged = {score.sample.task.task_id for score in members if score.verdict.status.is_judged}
            left_out = f"Grader faults are left out of pass@k, which leaves {len(judged)} tasks."
            console.print(plain(f"{left_out} The first: {faults[0].verdict.detail}"))


def show_check(splits: Splits, audit: Audit) -> None:
    if not splits.all:
        print("The recipe and its data are valid.")
    elif audit.is_flat:
        print(f"The recipe has {len(splits.all)} tasks, but its reward can't tell a right answer from none.")
    else:
        print(f"The recipe is valid, with {len(splits.all)} tasks.")
    if splits.all and not splits.train and not splits.all[0].project:  # that env has said why
        print("None is a training task. To train, name another env, and this one in evaluation.env.")
    if splits.all:
        show_audit(audit)


def show_audit(audit: Audit) -> None:
    console = Console(highlight=False, soft_wrap=True)

    def section(heading: str, lines: Sequence[str]) -> None:
        console.print(heading)
        for line in lines[:_LISTED]:
            console.print(plain("  " + " ".join(line.split())))
        if len(lines) > _LISTED:
            console.print(f"  and {len(lines) - _LISTED} more")

    total = len(audit.references) - len(audit.unjudged)
    if audit.unjudged:
        console.print(
            f"{len(audit.unjudged)} references are NOT CHECKED, since only SWE-bench's harness can judge them."
        )
        if not total:
            return
    if audit.do_nothing and all(grade.status is None for grade in audit.do_nothing.values()):
        console.print("These tasks have no verdict, so the rewards are their whole judgement.")
        console.print(plain(f"To do nothing is to answer {NO_ANSWER!r}"))
    else:
        section(
            f"{total - len(audit.failing)} of {total} references pass their tests and meet their constraints.",
            [f"{name}: {_cause(grade)}" for name, grade in audit.failing.items()],
        )
        section(
            f"A do-nothing answer passes {len(audit.too_easy)} of {len(audit.do_nothing)} tasks.",
            [f"{name}: passed by doing nothing" for name in audit.too_easy],
        )
    if audit.flat:
        console.print(plain(str(audit.flat)))
    if audit.unrewarded and not audit.is_flat:
        section(f"On {len(audit.unrewarded)} more, it earns as much reward as the reference.", audit.unrewarded)
    sides = (audit.references.values(), audit.do_nothing.values())
    for name in dict.fromkeys(name for grades in sides for grade in grades for name in grade.rewards):
        good, idle = (_mean([grade.rewards.get(name) for grade in grades]) for grades in sides)
        of_references = f"{good} for references, " if audit.references else ""
        console.print(plain(f"Mean reward {name}: {of_references}{idle} for doing nothing."))


def _cause(grade: Grade) -> str:
    return "constraint broken" if grade.passed else f"{grade.status} ({grade.detail})".removesuffix(" ()")


def _mean(values: Sequence[float | None]) -> str:
    known = [value for value in values if value is not None]
    return f"{fmean(known):.3g}" if known else "none"


def show_memory(memory: dict[str, int]) -> None:
    if memory:
        parts = ", ".join(f"{name} {size / 2**30:.1f}" for name, size in memory.items())
        print(f"Estimated memory on each GPU: {sum(memory.values()) / 2**30:.1f} GiB ({parts}).")
