"""What `train`, `train-backbone` and `measure` print."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from anchordlm.cli.text import plain
from anchordlm.core.chat import transcript
from anchordlm.report.records import RewardEstimate, Row
from anchordlm.report.results import Results, normalise
from anchordlm.report.summary import earlier_releases
from anchordlm.report.training_findings import reward_changes
from anchordlm.report.wording import number, reward_text
from anchordlm.utils.storage import read_lines
from anchordlm.utils.validation import as_overrides

_SAMPLES = 3


def show_results(results: dict[str, Any], folder: Path) -> None:
    console = Console(highlight=False)
    _show_samples(console, read_lines(folder / "rollouts.jsonl"))
    seeds = results.get("training_seeds") or [results["seed"]]
    if "rounds" in results:
        _show_rounds(console, results["rounds"])
    records = normalise(results)
    named = f"seed{'s' * (len(seeds) > 1)} {', '.join(map(str, seeds))}"
    console.print(f"{results['rows'][0]['tasks']} held-out {results['split']} tasks, {named}:")
    console.print(_arms_table(records))
    meaning = (
        "success: the tests pass and every constraint holds" if records.has_verdicts else "reward: the weighted total"
    )
    console.print(f"{meaning}. passes: forward passes.")
    console.print("p: the paired test against no anchor, after Holm's correction.")
    if unscored := ", ".join(f"{row.unscored} in {row.arm}" for row in records.rows if row.unscored):
        console.print(plain(f"tasks: those that have a value in every arm. Rollouts with no value: {unscored}."))
    console.print("share: of the output's characters, those that anchors supplied.")
    for tuned in (row for row in records.rows if row.chosen):
        console.print(plain(f"{tuned.arm}: chosen on validation tasks, {as_overrides(tuned.chosen)}."))
    if records.training_seeds:
        console.print(
            "\nThe intervals and tests are for the mean of these trained policies, not for another training run."
        )
        console.print("Over training seeds:", _seeds_table(records))
    if records.trained_with_rewards:
        console.print(plain(f"Graded again. The policy was trained with {', '.join(records.trained_with_rewards)}."))
    for sentence in (*reward_changes(records), *earlier_releases(records)):
        console.print(plain(sentence))
    if "validation" in results:
        console.print(results["validation"]["conclusion"])
    show_rewards(console, records)
    if results.get("unseen_constraints") and records.has_verdicts:
        _show_constraints(console, results)
    for row in results["rows"]:
        if row.get("anchor_answer_rate"):
            console.print(
                f"{row['arm']}: an anchor holds the final answer in {row['anchor_answer_rate']:.1%} of rollouts."
            )
    policy = "Each seed's run" if records.training_seeds else "The policy"
    console.print(plain(f"{policy}, report.html, results.json and rollouts.jsonl are in {folder}."), soft_wrap=True)


def _seeds_table(results: Results) -> Table:
    table = Table("arm", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in ("mean", "standard deviation", *(f"seed {seed}" for seed in results.training_seeds)):
        table.add_column(heading, justify="right")
    for row in results.rows:
        scores = (row.score, row.seed_sd, *(row.by_seed.get(str(seed)) for seed in results.training_seeds))
        table.add_row(plain(row.arm), *map(row.cell, scores), style="bold" if row.arm == "policy" else None)
    return table


def _arms_table(results: Results) -> Table:
    table = Table("arm", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    headline = ("tests", "success") if results.has_verdicts else ("reward",)
    has_gaps = any(row.scored_tasks < row.tasks or row.unscored for row in results.rows)
    for heading in (*(["tasks"] if has_gaps else []), *headline, "95% CI", "p (Holm)", "anchored", "share", "passes"):
        table.add_column(heading, justify="right")
    for row in results.rows:
        table.add_row(
            plain(row.arm),
            *([str(row.scored_tasks)] if has_gaps else []),
            *([number(row.pass_rate, ".1%")] if results.has_verdicts else []),
            row.in_words(),
            row.span().replace(" to ", "-") if row.has_verdict else row.span(),
            number(row.p_adjusted, ".2g"),
            number(row.anchored_rate, ".0%"),
            number(row.anchor_share, ".0%"),
            number(row.forward_passes, ".1f"),
            style="bold" if row.arm == "policy" else None,
        )
    return table


def show_rewards(console: Console, results: Results) -> None:
    """A column for each reward, unless the main table already says all."""
    if not results.rewards or (len(results.rewards) == 1 and not any(row.has_verdict for row in results.rows)):
        return
    table = Table("arm", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for name in results.rewards:
        table.add_column(plain(name), justify="right", overflow="fold")
    for row in results.base:
        cells = (_reward_cell(row, row.rewards.get(name, RewardEstimate())) for name in results.rewards)
        table.add_row(plain(results.label(row)), *cells, style="bold" if row.arm == "policy" else None)
    console.print("\nEach reward's mean, its 95% interval, and its paired test against no anchor (Holm):", table)


def _reward_cell(row: Row, reward: RewardEstimate) -> Text:
    notes = [" to ".join(map(reward_text, reward.interval))] if reward.interval else []
    if row.baseline and reward.p_adjusted is not None:
        notes.append(f"p = {reward.p_adjusted:.2g}")
    if reward.tasks not in (None, row.tasks):
        notes.append(f"{row.task_count(reward.tasks)} tasks")
    return Text.assemble(reward_text(reward.mean), *((f"\n{note}", "dim") for note in notes))


def show_measures(measures: dict[str, Any], opening: str = "On") -> None:
    lines = {"parameters": f"{measures['parameters']:,}"}
    if "perplexity" in measures:
        lines["perplexity bound"] = (
            f"{number(measures['perplexity'], '.5g') or 'no value'} over {measures['tokens']:,} tokens"
        )
    if measures.get("perplexity_interval"):
        lines["  its 95% interval"] = " to ".join(number(bound, ".4g") for bound in measures["perplexity_interval"])
    if "tasks" in measures:
        lines["valid syntax"] = f"{measures['syntax_rate']:.1%} over {measures['tasks']} tasks"
        lines |= {f"pass@{k}": f"{rate:.1%}" for k, rate in measures.get("pass_at_k", {}).items()}
    if "success_rate" in measures:
        lines["success"] = f"{measures['success_rate']:.1%}"
    if measures.get("ar_ness"):
        lines["AR-ness at 1"] = ", ".join(f"{kind} {by_k['1']:.2f}" for kind, by_k in measures["ar_ness"].items())
    for key in ("answer_entropy", "generative_perplexity", "entropy"):
        if measures.get(key) is not None and measures[f"real_{key}"] is not None:
            lines[key.replace("_", " ")] = f"{measures[key]:.4g}; held-out text has {measures[f'real_{key}']:.4g}"
    if measures.get("mauve") is not None:
        lines["MAUVE"] = f"{measures['mauve']:.3f}"
    print(
        f"{opening} held-out {measures['split']} data:",
        *(f"  {name:<23}{value}" for name, value in lines.items()),
        sep="\n",
    )


def _show_constraints(console: Console, results: dict[str, Any]) -> None:
    table, kinds = Table("arm", box=box.SIMPLE_HEAD, pad_edge=False), results["rows"][0]["by_constraint"]
    for kind, counts in kinds.items():
        note = ", unseen in training" if kind in results["unseen_constraints"] else ""
        table.add_column(f"{kind} ({counts['tasks']}{note})", justify="right")
    for row in results["rows"]:
        rates = (row["by_constraint"].get(kind, {}).get("success_rate") for kind in kinds)
        table.add_row(plain(row["arm"]), *(number(rate, ".1%") for rate in rates))
    console.print("Success by the kind of constraint:", table)


def _show_rounds(console: Console, points: list[dict[str, Any]]) -> None:
    table = Table("round", "after", box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in ("perplexity", "no anchor", "policy"):
        table.add_column(heading, justify="right")
    for point in points:
        perplexity = f"{point['perplexity']:.4g}" if point["perplexity"] else ""
        table.add_row(
            str(point["round"]),
            point["after"],
            perplexity,
            number(point["none"], ".1%"),
            number(point["policy"], ".1%"),
        )
    console.print("The backbone's perplexity bound, and success on validation tasks:", table)


def _show_samples(console: Console, records: list[dict[str, Any]]) -> None:
    """The first few tasks, not the best ones."""
    by_arm = defaultdict(list)
    for record in records:
        by_arm[record["arm"]].append(record)
    for before, after in zip(by_arm["none"][:_SAMPLES], by_arm["policy"], strict=False):
        prompt = before["prompt"]
        console.print(plain(before["task_id"], "bold"))
        console.print(
            plain(
                f"{prompt['prefix']}<hole>{prompt['suffix']}".rstrip()
                if isinstance(prompt, dict)
                else transcript(prompt)
            )
        )
        table = Table(box=box.SQUARE, expand=True)
        for heading, record in (("no anchor", before), (f"policy: {after['proposal'].strip()}", after)):
            table.add_column(plain(heading + "\n") + _outcome(record), ratio=1, overflow="fold")
        table.add_row(plain(before["text"]), plain(after["text"]))
        console.print(table)
        console.print()


def _outcome(record: dict[str, Any]) -> Text:
    if record["status"] is None:
        return plain(f"reward {reward_text(record['reward']) or 'has no value'}")
    verdict = "constraint broken" if record["passed"] and not record["success"] else record["status"]
    return plain(verdict.replace("_", " "), "green" if record["success"] else "red")
