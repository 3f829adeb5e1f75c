"""A run whose reward hangs can be stopped, and resumes."""

import signal
import subprocess
import sys
import time

import pytest

from anchordlm import load_recipe, train_backbone
from anchordlm.training.checkpoints import Termination

HANGING = """
import pathlib, sys, time

def letters(task, anchors, text):
    here = pathlib.Path(__file__).parent
    while (here / "hang").exists() and (here / "run/checkpoints/reinforce/checkpoint-2/complete").exists():
        try:
            print("hanging", file=sys.stderr, flush=True)
            time.sleep(60)
        except BaseException:
            pass
    return len(set(text)) / 10
"""


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_a_second_signal_stops_a_reward_that_hangs(model_folder, tmp_path, caplog, stop, status):
    (tmp_path / "hanging.py").write_text(HANGING)
    (tmp_path / "prompts.txt").write_text("".join(f"for x in {number}\n" for number in range(10)))
    (tmp_path / "recipe.yaml").write_text(
        f"""
        device: cpu
        env: {{name: text, data: prompts.txt}}
        backbone: {{model: {model_folder("modernbert")}}}
        decoding: {{length: 4}}
        reinforce: {{steps: 4, batch_size: 2, group_size: 2, iterations: 1, save_every: 2}}
        rewards: ["hanging.py:letters"]
        """
    )
    (tmp_path / "hang").touch()
    command = [sys.executable, "-m", "anchordlm", "train-backbone", "recipe.yaml", "--out", "run"]
    with subprocess.Popen(
        command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, preexec_fn=_as_in_a_terminal
    ) as run:
        try:
            assert any("hanging" in line for line in run.stderr)
            run.send_signal(stop)
            time.sleep(1)
            assert run.poll() is None
            run.send_signal(stop)
            assert run.wait(60) == status
        finally:
            run.kill()
    (tmp_path / "hang").unlink()
    with caplog.at_level("INFO", "anchordlm"):
        assert train_backbone(load_recipe(tmp_path / "recipe.yaml"), tmp_path / "run").is_dir()
    assert "Resuming reinforce from step 2" in caplog.text


def _as_in_a_terminal():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a job in the background inherits it ignored


def test_a_signal_that_a_launcher_passes_on_counts_once(monkeypatch):
    monkeypatch.setattr("time.monotonic", lambda: 5.0)
    monkeypatch.setattr("os._exit", lambda _: pytest.fail("it stopped at once"))
    with pytest.raises(SystemExit, match="143"), Termination("grpo", 1).listening():
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
