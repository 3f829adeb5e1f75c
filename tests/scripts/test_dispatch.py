import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts"


@pytest.mark.parametrize(("command", "package"), [("benchmark", "benchmarks"), ("check_against", "peers")])
def test_the_help_lists_every_module_that_can_be_run(command, package, script, tmp_path):
    environment = os.environ | {"PYTHON": sys.executable}
    output = subprocess.check_output([SCRIPTS / command, "--help"], text=True, cwd=tmp_path, env=environment)
    modules = [script(f"{package}.{path.stem}") for path in (SCRIPTS / package).glob("[a-z]*.py")]
    runnable = [module for module in modules if hasattr(module, "run")]
    assert runnable
    for module in runnable:
        assert re.search(rf"{Path(module.__file__).stem} +{re.escape(module.__doc__.splitlines()[0])}", output)


@pytest.mark.parametrize("arguments", [[], ["nothing"], ["gemma", "--rounds", "0"]])
def test_a_mistake_in_the_options_shows_the_usage(arguments, script, capsys):
    with pytest.raises(SystemExit, match="2"):
        script("dispatch").main("benchmark", arguments)
    assert "usage: scripts/benchmark" in capsys.readouterr().err


def test_a_recipe_that_a_suite_cannot_use_is_one_line(script, debug_recipe, capsys):
    assert script("dispatch").main("benchmark", ["estimators", str(debug_recipe)]) == 2
    assert capsys.readouterr().err.startswith("Error: The recipe needs a `reinforce` section")
