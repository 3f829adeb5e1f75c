"""Write report.html and the files of its tables."""

import json
from base64 import b64encode
from collections import defaultdict
from hashlib import sha256
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from anchordlm.report import probe_plots, result_plots, tables, training_plots, viewer
from anchordlm.report.exports import FORMATS
from anchordlm.report.records import ALPHA, Results, distinct, joined, normalise
from anchordlm.report.rollouts import fill_overlap, tally
from anchordlm.report.summary import findings
from anchordlm.report.wording import MEASURES, clip, counted
from anchordlm.utils.errors import InputError
from anchordlm.utils.storage import read_versioned, write_text
from anchordlm.utils.text import visible


def write_report(folder: Path) -> Path:
    """Write DIR/report.html and DIR/tables from the run in `folder`, and return the page's path."""
    results = _load(folder)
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
    builders += [tables.pairs, tables.failures, tables.rounds, tables.backbones, tables.env_sweeps, tables.unjudged]
    built = [*(build(results) for build in builders), tables.anchors(results, tallies)]
    figures = {
        "compute": result_plots.compute(results),
        "sweeps": list(result_plots.sweeps(results)),
        "env_sweeps": list(result_plots.env_sweeps(results)),
        "overlap": result_plots.overlap(results),
        "failures": result_plots.failures(results),
        "curves": training_plots.curves(folder),
        "rounds": training_plots.rounds(results),
        "landings": result_plots.landings(results, tallies),
        "ar_ness": probe_plots.ar_ness(results),
        "sink": probe_plots.sink(results),
        "flow": probe_plots.flow(results),
        "reward_maps": probe_plots.reward_maps(results),
    }
    page = _render(
        title=visible(folder.resolve().name),
        scope=_scope(results),
        findings=findings(results),
        results=results,
        arms={row.arm: row.description for row in results.rows if row.description},
        measures={name: MEASURES[name] for name in results.measures if name in MEASURES},
        sources=distinct(row.published.source for row in results.rows if row.published and row.published.source),
        tables={table.name: table for table in built if table.rows},
        figures=figures,
        sample=viewer.sample(folder / "rollouts.jsonl", results, tallies),
        facts=_facts(results),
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
    templates.globals |= {"formats": FORMATS, "alpha": ALPHA, "most_panels": result_plots.MOST_PANELS}
    assets = files("anchordlm.report") / "assets"
    style, script = ((assets / name).read_text(encoding="utf-8") for name in ("page.css", "viewer.js"))
    script_hash = _base64(sha256(script.encode()).digest())
    return templates.get_template("page.html").render(context, style=style, script=script, script_hash=script_hash)


def _base64(data: bytes) -> str:
    return b64encode(data).decode()


def _scope(results: Results) -> str:
    backbones = results.backbones
    swept = {row.env: row.env_sweep.env for row in results.rows if row.env_sweep}
    return joined(
        [
            backbones[0] if len(backbones) == 1 else counted(len(backbones), "backbone"),
            ", ".join(filter(None, distinct(swept.get(env, env) for env in results.envs))),
            results.split and f"{results.split} split",
            counted(len(results.seeds), "seed") if results.seeds else "",
        ]
    )


def _facts(results: Results) -> list[tuple[str, str]]:
    """How it was run. What differs from row to row is given once for each value, with the backbones that had it."""
    facts = [
        ("Seeds", ", ".join(map(str, results.seeds))),
        ("Split", results.split),
        ("Sandbox", results.isolation),
        ("Processes", str(results.processes or "")),
        ("Backbone options", _settings(results.backbone_options)),
    ]
    for title, field in (("Decoding", "decoding"), ("Prompt template", "prompt_template")):
        users = defaultdict(list)
        for row in results.base:
            if row.arm == "none":
                names = results.names(row)
                users[_settings(getattr(row, field))].append(joined([names["backbone"], names["env"]]))
        facts += [(f"{title}: {', '.join(who)}" if len(users) > 1 else title, text) for text, who in users.items()]
    facts += [(f"{failure.backbone} failed", failure.error or "No error was recorded.") for failure in results.failures]
    return [(title, clip(text, 4000)) for title, text in facts if text]


def _settings(value: Any) -> str:
    if not isinstance(value, dict):
        return str(value)
    return ", ".join(f"{key}={json.dumps(each, ensure_ascii=False)}" for key, each in value.items() if each is not None)
