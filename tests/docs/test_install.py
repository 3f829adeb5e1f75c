"""Installed from a wheel or from a git URL, the package is whole, and its commands run away from the checkout."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from anchordlm import load_recipe

from .sizes import shrinking

ROOT = Path(__file__).parents[2]
INSTALLED_AS = {"anchordlm": "", "configs": "configs", "envs": "envs", "examples": "examples", "rewards": "rewards"}
OFFLINE = ["-q", "--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check"]
# This runs the installed command, and then lists the files of the package's modules.
LISTING_MODULES = """
import atexit, json, pathlib, runpy, sys
files = lambda: [module.__file__ for name, module in sys.modules.items() if name.split(".")[0] == "anchordlm"]
atexit.register(lambda: pathlib.Path("modules.json").write_text(json.dumps(files())))
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *arguments, *OFFLINE], check=True)


def as_wheel(checkout):
    pip("wheel", "--wheel-dir", checkout.with_name("wheels"), checkout)
    (wheel,) = checkout.with_name("wheels").iterdir()
    return wheel


def as_git_url(checkout):
    if not shutil.which("git"):
        pytest.skip("needs git")
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Add all"]):
        subprocess.run(["git", *settings, *command], cwd=checkout, check=True)
    return f"git+{checkout.as_uri()}"


@pytest.mark.parametrize("publish", [as_wheel, as_git_url])
def test_pip_installs_every_file_and_init_train_and_revise_run(publish, models, tmp_path):
    checkout, site, work = tmp_path / "checkout", tmp_path / "site", tmp_path / "work"
    expected = set()
    for name, place in INSTALLED_AS.items():
        shutil.copytree(ROOT / name, checkout / name, ignore=shutil.ignore_patterns("__pycache__", ".pytest_cache"))
        expected |= {place / path for path in files_in(checkout / name)}
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, checkout)
    pip("install", "--no-compile", "--target", site, publish(checkout))
    assert files_in(site / "anchordlm") == expected
    shutil.rmtree(checkout)
    work.mkdir()

    def anchordlm(*arguments):
        command = [sys.executable, "-c", LISTING_MODULES, site / "bin/anchordlm", *arguments]
        env = os.environ | {"PYTHONPATH": str(site), "HF_HUB_OFFLINE": "1"}
        printed = subprocess.check_output(command, cwd=work, env=env, text=True)
        modules = json.loads((work / "modules.json").read_text())
        assert modules and all(Path(file).is_relative_to(site) for file in modules)
        return printed

    command = shlex.split(anchordlm("init", "project").splitlines()[-1])[1:]
    stand_ins = [f"backbone.model={models / 'masked'}", f"policy.model={models / 'gpt2'}"]
    anchordlm(*command, *stand_ins, *shrinking(load_recipe(work / "project/recipe.yaml")))
    assert (work / "project/run/policy/anchordlm.json").is_file() and (work / "project/run/report.html").is_file()

    # A deletion mends this function, so random weights will do.
    (work / "calc.py").write_text("def double(x):\n    x = 0\n    return 2 * x\n")
    (work / "test_calc.py").write_text("from calc import double\ndef test_two(): assert double(2) == 4\n")
    options = ["--backbone", models / "masked", "--causal-lm", "none", "--tries", "60"]
    assert "-    x = 0" in anchordlm("revise", "calc.py", "--tests", "test_calc.py", *options)
