"""`train` and `compare` write report.html, and `anchordlm report DIR` writes it again from the folder's files.

It is one page that works offline and explains its own terms. It holds prompts, answers, failing tests, paths and the
recipe, so read it before you share a private run. Settings with names such as `api_key` or `token` are hidden.

Its viewer replays a rollout step by step beside the baseline's. The arrow keys change the step and the task, and Space
plays. The search finds rollouts that hold all your words, or a phrase in double quotes. The page's address keeps your
place, so you can share it. A large run's viewer holds a sample of about 8 MB, but tables and figures use every rollout.

Each figure can be saved as SVG or PNG. Each table is also written to `DIR/tables` as Markdown, CSV and LaTeX, with
rates as percentages. The LaTeX needs `booktabs`, and scripts other than Latin need XeLaTeX or LuaLaTeX. In a CSV, text
that could be read as a formula gets a leading `'`. Tables round their figures, and results.json keeps full precision.
"""

from base64 import b64encode
from collections.abc import Sequence
from functools import cache
from hashlib import sha256
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from anchordlm.evaluation.results import ALPHA, Results, load_results
from anchordlm.policy.settings import plain_words
from anchordlm.report import result_plots, run_setup, tables, training_plots
from anchordlm.report.formatting import cell_text, counted, distinct, joined
from anchordlm.report.rollouts import RolloutIndex, index_rollouts, sample_rollouts
from anchordlm.report.run_setup import Setup, TrainingRun
from anchordlm.report.summary import earlier_releases, findings
from anchordlm.report.table_formats import FORMATS, split_columns
from anchordlm.report.training_findings import grpo_effects, reward_changes, run_findings, run_setbacks
from anchordlm.report.view import ResultsView, env_title
from anchordlm.utils.logging import visible
from anchordlm.utils.storage import PROBES, REPORT, RESULTS, ROLLOUTS, read_versioned, write_text

_STYLES = ("themes.css", "page.css", "viewer.css", "phone.css", "print.css")
_PRINT_WIDTH = 126  # characters of a table that fit an A4 page
_MEASURES = {
    "BLEU": "the BLEU similarity of the answer to the function that was described",
    "nearest": "no other function is as near to the answer by BLEU; a pass also needs the BLEU in its heading",
    "edit similarity": "how close the first line of code is to the true one",
}


def write_report(folder: Path) -> Path:
    """Write report.html and tables/ in the folder of a run or a comparison, and return the page's path."""
    view = _load(folder)
    runs = run_setup.training_runs(folder, view)
    setup = run_setup.read_setup(folder, runs)
    index = index_rollouts(folder / ROLLOUTS, view)
    all_tables = tables.all_tables(view, runs, index)
    setbacks = [text for run in runs if run.seed for text in run_setbacks(run.results, run.seed)]
    of_runs = [text for run in runs for text in run_findings(run.results, run.seed)]
    page = _render(
        title=visible(folder.resolve().name),
        scope=_scope(view, setup),
        findings=[*findings(view, setbacks), *earlier_releases(view)],
        view=view,
        arms=list(run_setup.arm_entries(view)),
        task_sets=list(run_setup.task_sets(view, setup, index)),
        policy_sentence=visible(plain_words(setup.policy["kind"], setup.policy["model"])) if setup.policy else "",
        training_findings=[*grpo_effects(view), *of_runs, *reward_changes(view)],
        sweep_rows=[tables.rebased(view, row) for row in view.swept_rows],
        measures={name: _MEASURES[name] for name in view.measure_names if name in _MEASURES},
        sources=distinct(row.published.source for row in view.rows if row.published and row.published.source),
        tables={table.name: table for table in all_tables if table.rows},
        figures=_figures(view, runs, index),
        sample=sample_rollouts(folder / ROLLOUTS, view, index),
        facts=run_setup.facts(view, setup),
    )
    for table in all_tables:
        for _, suffix, write in FORMATS:
            path = folder / "tables" / f"{table.name}.{suffix}"
            if table.rows:
                write_text(path, write(table))
            else:
                path.unlink(missing_ok=True)
    write_text(folder / REPORT, page)
    return folder / REPORT


def _load(folder: Path) -> ResultsView:
    """Load a folder's results and probes. Probes alone are enough for a report."""
    if not (folder / PROBES).is_file():
        return ResultsView.of(load_results(folder / RESULTS), rollouts=folder / ROLLOUTS)
    results = load_results(folder) if (folder / RESULTS).is_file() else Results()
    return ResultsView.of(results, read_versioned(folder / PROBES, "results").get("probes"), folder / ROLLOUTS)


def _figures(view: ResultsView, runs: Sequence[TrainingRun], index: RolloutIndex) -> dict[str, Any]:
    return {
        "compute": result_plots.compute(view),
        "sweeps": list(result_plots.sweeps(view)),
        "env_sweeps": list(result_plots.env_sweeps(view)),
        "overlap": result_plots.overlap(view),
        "failures": result_plots.failures(view),
        "curves": training_plots.curves(runs, view),
        "rounds": training_plots.rounds(runs),
        "landings": result_plots.landings(view, index),
        "ar_ness": result_plots.ar_ness(view),
        "sink": result_plots.sink(view),
        "flow": result_plots.flow(view),
        "reward_maps": result_plots.reward_maps(view),
    }


@cache
def _templates() -> Environment:
    """Return the one environment of this process, which compiles each template once."""
    templates = Environment(
        loader=PackageLoader("anchordlm.report", "assets"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["data_url"] = lambda text: f"data:text/plain;charset=utf-8;base64,{_base64(text.encode())}"
    templates.filters["print_parts"] = lambda table: [part.table for part in split_columns(table, _PRINT_WIDTH)]
    templates.globals.update(formats=FORMATS, alpha=ALPHA, most_panels=result_plots.MOST_PANELS, cell_text=cell_text)
    return templates


def _render(**context: Any) -> str:
    style = _assets(*_STYLES)
    script = _assets("figures.js", *(["panes.js", "cases.js", "viewer.js"] if context["sample"] else []))
    script_hash = _base64(sha256(script.encode()).digest())
    return _templates().get_template("page.html").render(context, style=style, script=script, script_hash=script_hash)


def _assets(*names: str) -> str:
    return "\n".join((files("anchordlm.report") / "assets" / name).read_text(encoding="utf-8") for name in names)


def _base64(data: bytes) -> str:
    return b64encode(data).decode()


def _scope(view: ResultsView, setup: Setup) -> str:
    """Return the line above the headline, which says what was evaluated."""
    backbones = view.backbones
    titles = {row.env: env_title(row) for row in view.rows}
    seeds, noun = (view.training_seeds, "training seed") if view.training_seeds else (view.seeds, "seed")
    return joined(
        [
            backbones[0] if len(backbones) == 1 else counted(len(backbones), "backbone"),
            ", ".join(filter(None, distinct(titles.get(env, env) or setup.env_name(env) for env in view.envs))),
            view.split and f"{view.split} split",
            counted(len(seeds), noun) if seeds else "",
            view.date,
        ]
    )
