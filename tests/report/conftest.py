"""Run folders for the report: made up, as its benchmark's are, or stored by an earlier release."""

import json
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from anchordlm.report.page import write_report

ROOT = Path(__file__).parents[2]
HOSTILE = ["</script><b>x", "=1+1", "$x_1$ & 50%", "_a|b", "\ud800\x00\x1b漢", "<img src=x onerror=alert(1)>"]


@pytest.fixture(scope="session")
def made_up():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "scripts/benchmark_report.py")))


@pytest.fixture(scope="session")
def hostile_run(made_up, tmp_path_factory):
    """Has every section, and its names and outputs look like markup."""
    folder = made_up.make_folder(
        tmp_path_factory.mktemp("hostile"),
        tasks=30,
        seeds=2,
        length=24,
        backbones=HOSTILE[:3],
        policies=HOSTILE[3:5],
        sweeps=[{"temperature": 1.0}, {"order": HOSTILE[2]}],
        words=HOSTILE,
    )
    results = json.loads((folder / "results.json").read_text())
    results["failures"] = [{"backbone": "gone", "error": HOSTILE[5]}]
    results["rounds"] = [{"round": 0, "after": "start", "none": 0.2}, {"round": 1, "after": "policy", "policy": 0.4}]
    results["rows"][0] |= {"published": {"rate": 0.5, "source": HOSTILE[5]}, "prompt_template": HOSTILE[0]}
    (folder / "results.json").write_text(json.dumps(results))
    (folder / "rounds/1").mkdir(parents=True)
    shutil.copy(folder / "metrics.jsonl", folder / "rounds/1")
    write_report(folder)
    return folder


@pytest.fixture
def stored_run(tmp_path):
    for name in ("results.json", "rollouts.jsonl"):
        shutil.copy(ROOT / "tests/stored/v1" / name, tmp_path)
    return tmp_path


@pytest.fixture(scope="session")
def row():
    def make(arm, rate, **more):
        return {"backbone": "b", "arm": arm, "tasks": 100, "success_rate": rate, **more}

    return make
