"""Write report.html and the files of its tables."""

from base64 import b64encode
from hashlib import sha256
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from anchordlm.report import glossary, probe_plots, result_plots, tables, training_plots, viewer
from anchordlm.report.column_layout import parts
from anchordlm.report.exports import FORMATS
from anchordlm.report.records import distinct, joined
from anchordlm.report.results import Results, normalise
from anchordlm.report.rollouts import fill_overlap, tally
from anchordlm.report.run_setup import Setup, facts, read_setup
from anchordlm.report.summary import earlier_releases, findings
from anchordlm.report.training_findings import grpo_effects, reward_changes, run_findings, run_setbacks
from anchordlm.report.training_runs import TrainingRun, training_runs
from anchordlm.report.wording import ALPHA, MEASURES, counted
from anchordlm.utils.errors import InputError
from anchordlm.utils.storage import read_versioned, write_text
from anchordlm.utils.text import visible

_STYLES = ("themes.css", "page.css", "viewer.css", "phone.css", "print.css")
_PRINT_WIDTH = 56  # of an A4 page's tables, in the ems of column_layout


def write_report(folder: Path) -> Path:
    """Write DIR/report.html and DIR/tables from the run in `folder`, and return the page's path."""
    results = _load(folder)
    runs = training_runs(folder, results)
    setup = read_setup(folder, runs)
    tallies = tally(folder / "rollouts.jsonl", results)
    fill_overlap(results, tallies)
    builders = [
        tables.scores,
        tables.rewards,
        tables.rates,
        tables.costs,
        tables.sweeps,
        tables.transfer,
        tables.overlap,
    ]
    builders += [tables.pairs, tables.failures, tables.backbones, tables.env_sweeps, tables.unjudged]
    built = [*(build(results) for build in builders), tables.rounds(runs), tables.anchors(results, tallies)]
    figures = {
        "compute": result_plots.compute(results),
        "sweeps": list(result_plots.sweeps(results)),
        "env_sweeps": list(result_plots.env_sweeps(results)),
        "overlap": result_plots.overlap(results),
        "failures": result_plots.failures(results),
        "curves": training_plots.curves(runs, results),
        "rounds": training_plots.rounds(runs),
        "landings": result_plots.landings(results, tallies),
        "ar_ness": probe_plots.ar_ness(results),
        "sink": probe_plots.sink(results),
        "flow": probe_plots.flow(results),
        "reward_maps": probe_plots.reward_maps(results),
    }
    setbacks = [text for run in runs if run.seed for text in run_setbacks(run.results, run.seed)]
    page = _render(
        title=visible(folder.resolve().name),
        scope=_scope(results, setup),
        findings=[*findings(results, setbacks), *earlier_releases(results)],
        results=results,
        arms=glossary.arms(results),
        task_sets=glossary.task_sets(results, setup, tallies),
        policy_sentence=glossary.policy_sentence(setup),
        training_findings=_training_findings(results, runs),
        sweep_rows=tables.sweep_rows(results),
        measures={name: MEASURES[name] for name in results.measures if name in MEASURES},
        sources=distinct(row.published.source for row in results.rows if row.published and row.published.source),
        tables={table.name: table for table in built if table.rows},
        figures=figures,
        sample=viewer.sample(folder / "rollouts.jsonl", results, tallies),
        facts=facts(results, setup),
    )
    for table in built:
        for form in FORMATS:
            path = folder / "tables" / f"{table.name}.{form.suffix}"
            if table.rows:
                write_text(path, form.write(table))
            else:
                path.unlink(missing_ok=True)
    write_text(folder / "report.html", page)
    return folder / "report.html"


def _load(folder: Path) -> Results:
    results, probes = (
        read_versioned(path, "results") if path.is_file() else {}
        for path in (folder / "results.json", folder / "probes.json")
    )
    if not results and not probes:
        raise InputError(
            f"{folder} has no results.json. Name the --out folder of a finished train or compare; "
            "if the run was cut short, the same command resumes it."
        )
    return normalise(results | {"probes": probes.get("probes")})


def _render(**context: Any) -> str:
    templates = Environment(
        loader=PackageLoader("anchordlm.report", "assets"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["data_url"] = lambda text: f"data:text/plain;charset=utf-8;base64,{_base64(text.encode())}"
    templates.filters["print_parts"] = lambda table: [part.table for part in parts(table, _PRINT_WIDTH)]
    templates.globals |= {"formats": FORMATS, "alpha": ALPHA, "most_panels": result_plots.MOST_PANELS}
    style = _assets(*_STYLES)
    script = _assets("figures.js", *(["panes.js", "cases.js", "viewer.js"] if context["sample"] else []))
    script_hash = _base64(sha256(script.encode()).digest())
    return templates.get_template("page.html").render(context, style=style, script=script, script_hash=script_hash)


def _assets(*names: str) -> str:
    return "\n".join((files("anchordlm.report") / "assets" / name).read_text(encoding="utf-8") for name in names)


def _base64(data: bytes) -> str:
    return b64encode(data).decode()


def _scope(results: Results, setup: Setup) -> str:
    backbones = results.backbones
    swept = {row.env: row.env_sweep.env for row in results.rows if row.env_sweep}
    seeds, noun = (results.training_seeds, "training seed") if results.training_seeds else (results.seeds, "seed")
    return joined(
        [
            backbones[0] if len(backbones) == 1 else counted(len(backbones), "backbone"),
            ", ".join(filter(None, distinct(swept.get(env, env) or setup.env_name(env) for env in results.envs))),
            results.split and f"{results.split} split",
            counted(len(seeds), noun) if seeds else "",
            results.date,
        ]
    )


def _training_findings(results: Results, runs: list[TrainingRun]) -> list[str]:
    of_runs = (text for run in runs for text in run_findings(run.results, run.seed))
    return [*grpo_effects(results), *of_runs, *reward_changes(results)]
