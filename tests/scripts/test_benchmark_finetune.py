import runpy
from pathlib import Path


def test_both_losses_are_timed(debug_recipe, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["benchmark_finetune.py", str(debug_recipe)])
    runpy.run_path(str(Path(__file__).parents[2] / "scripts/benchmark_finetune.py"), run_name="__main__")
    assert "anchored / plain" in capsys.readouterr().out
