"""`pip install "$CHECKOUT"`, as in the tutorial, gives a whole package that runs away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
INSTALLED_AS = {"anchordlm": "", "configs": "configs", "envs": "envs", "rewards": "rewards"}


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


def test_pip_installs_every_file_and_a_command_that_runs(tmp_path):
    checkout, site = tmp_path / "checkout", tmp_path / "site"
    expected = set()
    for name, place in INSTALLED_AS.items():
        shutil.copytree(ROOT / name, checkout / name, ignore=shutil.ignore_patterns("__pycache__"))
        expected |= {place / path for path in files_in(checkout / name)}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, checkout)
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check", "--no-compile"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *offline, "--target", site, checkout], check=True)
    assert files_in(site / "anchordlm") == expected

    (tmp_path / "tasks.jsonl").write_text('{"prompt": "Write f.", "tests": ["assert f() == 1"], "split": "test"}\n')
    (tmp_path / "samples.jsonl").write_text('{"task_id": 0, "completion": "def f(): return 1"}\n')
    command = [site / "bin/anchordlm", "score", "samples.jsonl", "--env", "code", "--data", "tasks.jsonl", "--json"]
    env = os.environ | {"PYTHONPATH": str(site), "PYTHONDONTWRITEBYTECODE": ""}
    assert b'"passed": true' in subprocess.check_output(command, cwd=tmp_path, env=env)
    for package in ("cli", "envs", "rewards"):  # Python compiled them, so they ran, and not the checkout's
        assert list((site / "anchordlm" / package).glob("__pycache__/*.pyc"))
