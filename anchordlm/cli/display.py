"""What `train`, `train-backbone`, `compare` and `measure` print."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from anchordlm.cli.output import new_table, plain
from anchordlm.core.chat import transcript
from anchordlm.evaluation.arm import BASELINE, POLICY
from anchordlm.evaluation.results import ConstraintRate, Results, RewardEstimate, Row
from anchordlm.report import tables
from anchordlm.report.formatting import cell_text, clip, interval_text, number, reward_text, score_text, task_count
from anchordlm.report.rollouts import revision_note, status_and_detail
from anchordlm.report.run_setup import TrainingRun
from anchordlm.report.summary import earlier_releases, findings
from anchordlm.report.training_findings import reward_changes
from anchordlm.report.view import ResultsView
from anchordlm.utils.storage import ROLLOUTS, read_lines
from anchordlm.utils.validation import as_overrides

_SAMPLES = 3
_LONGEST_PROPOSAL = 200  # characters


def show_results(results: Results, folder: Path) -> None:
    """Print a few rollouts and the tables of a training run, or of a seed group."""
    console, view = Console(highlight=False), ResultsView.of(results, rollouts=folder / ROLLOUTS)
    _show_samples(console, view.baseline_name, read_lines(folder / ROLLOUTS))
    if view.rounds:
        rounds = _for_terminal(tables.rounds([TrainingRun("", folder, view)]))
        console.print("Success on validation tasks, and the backbone's perplexity bound:", rounds)
    seeds = f"{'seed' if len(view.seeds) == 1 else 'seeds'} {', '.join(map(str, view.seeds))}"
    console.print(f"{view.rows[0].tasks} held-out {view.split} tasks, {seeds}:")
    console.print(_scores_table(view))
    for line in _legend(view):
        console.print(plain(line))
    if view.training_seeds:
        console.print(
            "\nThe intervals and tests are for the mean of these trained policies, not for another training run."
        )
        console.print("Over training seeds:", _seeds_table(view))
    if view.trained_with_rewards:
        console.print(plain(f"Graded again. The policy was trained with {', '.join(view.trained_with_rewards)}."))
    for sentence in filter(None, [*reward_changes(view), *earlier_releases(view), view.validation.conclusion]):
        console.print(plain(sentence))
    _show_rewards(console, view)
    if view.unseen_constraints and view.has_verdicts:
        console.print("Success by the kind of constraint:", _constraints_table(view))
    for row in view.rows:
        if (share := row.anchor_answer_rate) and not view.revises(row):
            console.print(plain(f"{row.arm}: an anchor holds the final answer in {share:.1%} of rollouts."))
    policy = "Each seed's run" if view.training_seeds else "The policy"
    console.print(plain(f"{policy}, report.html, results.json and rollouts.jsonl are in {folder}."), soft_wrap=True)


def show_comparison(results: Results, folder: Path) -> None:
    console, view = Console(highlight=False), ResultsView.of(results, rollouts=folder / ROLLOUTS)
    wide = console if console.is_terminal else Console(highlight=False, width=200)
    for table in (tables.results(view), tables.sweeps(view), tables.unjudged(view)):
        if table.rows:
            wide.print(_for_terminal(table))
    if view.swept_rows:
        wide.print(f"In a sweep, change is against {view.baseline_name} at the recipe's own setting.")
    _show_rewards(wide, view)
    lines = [*findings(view), *earlier_releases(view), *(f"{each.backbone}: {each.error}" for each in view.failures)]
    if view.unjudged:
        lines.append(
            f"Run the harness on each file in {folder / 'predictions'}. Then repeat this command with "
            "envs.N.results=FOLDER, for the folder that it ran in."
        )
    for line in (*lines, f"The report is {folder / 'report.html'}."):
        console.print(plain(line), soft_wrap=True)


def _show_rewards(console: Console, view: ResultsView) -> None:
    """Print a column for each reward, unless the main table already shows the only one."""

    def cell(name: str, row: Row) -> Text:
        reward = row.rewards.get(name, RewardEstimate())
        notes = [" to ".join(map(reward_text, reward.interval))] if reward.interval else []
        if row.baseline and reward.p_adjusted is not None:
            notes.append(f"p = {reward.p_adjusted:.2g}")
        if reward.tasks not in (None, row.tasks):
            notes.append(f"{task_count(row, reward.tasks)} tasks")
        return Text.assemble(reward_text(reward.mean), *((f"\n{note}", "dim") for note in notes))

    names = view.reward_names
    if not names or (len(names) == 1 and not view.has_verdicts):
        return
    table = _table_by_arm(view, {name: partial(cell, name) for name in names})
    test = f"its paired test against {view.baseline_name} (Holm)"
    console.print(f"\nEach reward's mean, its 95% interval, and {test}:", table)


def show_measures(measures: dict[str, Any], opening: str = "On") -> None:
    """Print the contents of measures.json."""
    lines = {"parameters": f"{measures['parameters']:,}"}
    if "perplexity" in measures:
        bound = number(measures["perplexity"], ".5g") or "no value"
        lines["perplexity bound"] = f"{bound} over {measures['tokens']:,} tokens"
    if measures.get("perplexity_interval"):
        lines["  its 95% interval"] = " to ".join(number(end, ".4g") for end in measures["perplexity_interval"])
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
    print(f"{opening} held-out {measures['split']} data:")
    for name, value in lines.items():
        print(f"  {name:<23}{value}")


def _for_terminal(source: tables.Table) -> Table:
    table = new_table([])
    for heading, is_number in zip(source.headings, source.numeric, strict=True):
        table.add_column(plain(heading), justify="right" if is_number else "left", overflow="fold")
    for row in source.rows:
        table.add_row(*map(plain, row))
    return table


def _table_by_arm(view: ResultsView, columns: Mapping[str, Callable[[Row], str | Text]]) -> Table:
    """Make a table with a line for each row, and the policy's in bold. `columns` gives each heading's cells."""
    table = new_table(["arm"], columns, overflow="fold")
    for row in view.unswept_rows:
        cells = (cell(row) for cell in columns.values())
        table.add_row(plain(view.label(row)), *cells, style="bold" if row.arm_class.is_policy else None)
    return table


def _scores_table(view: ResultsView) -> Table:
    columns: dict[str, Callable[[Row], str]] = {}
    if any(row.scored_tasks < row.tasks or row.unscored for row in view.rows):
        columns["tasks"] = lambda row: str(row.scored_tasks)
    if view.has_verdicts:
        columns["tests"] = lambda row: number(row.pass_rate, ".1%")
    columns |= {
        "success" if view.has_verdicts else "reward": score_text,
        "95% CI": lambda row: interval_text(row).replace(" to ", "-") if row.has_verdict else interval_text(row),
        "p (Holm)": lambda row: number(row.p_adjusted, ".2g"),
    }
    if not view.only_revises:
        columns["anchored"] = lambda row: number(row.anchored_rate, ".0%")
        columns["share"] = lambda row: number(row.anchor_share, ".0%")
    columns["passes"] = lambda row: number(row.forward_passes, ".1f")
    if view.has_tries:
        columns["tries"] = view.tries_text
    return _table_by_arm(view, columns)


def _legend(view: ResultsView) -> Iterator[str]:
    score = "success: the tests pass and every constraint holds" if view.has_verdicts else "reward: the weighted total"
    yield f"{score}. passes: forward passes."
    if view.has_tries:
        yield "tries: runs of a task's example tests, on average."
    yield f"p: the paired test against {view.baseline_name}, after Holm's correction."
    if unscored := ", ".join(f"{row.unscored} in {row.arm}" for row in view.rows if row.unscored):
        yield f"tasks: those that have a value in every arm. Rollouts with no value: {unscored}."
    if not view.only_revises:
        yield "share: of the output's characters, those that anchors supplied."
    for row in view.rows:
        if row.chosen:
            yield f"{row.arm}: chosen on validation tasks, {as_overrides(row.chosen)}{row.chosen_where}."


def _seeds_table(view: ResultsView) -> Table:
    def score(seed: int, row: Row) -> str:
        return cell_text(row, row.by_seed.get(str(seed)))

    columns: dict[str, Callable[[Row], str]] = {
        "mean": lambda row: cell_text(row, row.score),
        "standard deviation": lambda row: cell_text(row, row.seed_sd),
    }
    return _table_by_arm(view, columns | {f"seed {seed}": partial(score, seed) for seed in view.training_seeds})


def _constraints_table(view: ResultsView) -> Table:
    def success(kind: str, row: Row) -> str:
        return number(row.by_constraint.get(kind, ConstraintRate()).success_rate, ".1%")

    columns = {}
    for kind, rate in view.rows[0].by_constraint.items():
        note = ", unseen in training" if kind in view.unseen_constraints else ""
        columns[f"{kind} ({rate.tasks}{note})"] = partial(success, kind)
    return _table_by_arm(view, columns)


def _show_samples(console: Console, baseline: str, records: Sequence[dict[str, Any]]) -> None:
    """Print the first few tasks, not the best ones, with the baseline and with the policy."""
    by_arm = defaultdict(list)
    for record in records:
        by_arm[record["arm"]].append(record)
    for before, after in zip(by_arm[BASELINE][:_SAMPLES], by_arm[POLICY], strict=False):
        prompt = before["prompt"]
        console.print(plain(before["task_id"], "bold"))
        if isinstance(prompt, dict):
            console.print(plain(f"{prompt['prefix']}<hole>{prompt['suffix']}".rstrip()))
        else:
            console.print(plain(transcript(prompt)))
        table = Table(box=box.SQUARE, expand=True)
        for heading, record in (
            (baseline, before),
            (f"policy: {clip(after['proposal'].strip(), _LONGEST_PROPOSAL)}", after),
        ):
            (status, _), colour = status_and_detail(record), "green" if record["success"] else "red"
            outcome = plain(status, colour if record["status"] else "")
            if note := revision_note(record):
                outcome.append(f" ({note})", "dim")
            table.add_column(plain(heading + "\n") + outcome, ratio=1, overflow="fold")
        table.add_row(plain(before["text"]), plain(after["text"]))
        console.print(table)
        console.print()
