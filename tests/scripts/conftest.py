from importlib import import_module
from pathlib import Path

import pytest


@pytest.fixture
def script(monkeypatch):
    """script("benchmarks.sampler") imports that module of scripts/."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    return import_module


@pytest.fixture
def benchmark(script, capsys):
    """Runs scripts/benchmark in this process, and returns what it printed."""

    def run(*arguments):
        assert script("dispatch").main("benchmark", list(map(str, arguments))) == 0
        return capsys.readouterr().out

    return run
