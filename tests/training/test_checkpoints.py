import signal
import time

import pytest

from anchordlm import load_recipe, train_backbone
from anchordlm.training.checkpoints import Termination, mark_complete, newest_step

HANGING = """
import pathlib, sys, time

def letters(task, anchors, text):
    here = pathlib.Path(__file__).parent
    while (here / "hang").exists() and (here / "run/checkpoints/reinforce/checkpoint-2/complete").exists():
        try:
            print("is hanging", file=sys.stderr, flush=True)
            time.sleep(60)
        except BaseException:
            pass
    return len(set(text)) / 10
"""


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_a_second_signal_stops_a_reward_that_hangs(model_folder, python, tmp_path, caplog, stop, status):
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
    job = python("-m", "anchordlm", "train-backbone", "recipe.yaml", "--out", "run", cwd=tmp_path)
    job.wait_for("is hanging")
    job.send_signal(stop)
    time.sleep(0.4)  # a second SIGTERM that came sooner would count as an echo of the first
    assert job.processes[0].is_alive()
    job.send_signal(stop)
    assert job.wait(60).returncode == status
    (tmp_path / "hang").unlink()
    with caplog.at_level("INFO", "anchordlm"):
        assert train_backbone(load_recipe(tmp_path / "recipe.yaml"), tmp_path / "run").is_dir()
    assert "Resuming reinforce from step 2" in caplog.text


def test_a_signal_that_a_launcher_passes_on_counts_once(monkeypatch):
    monkeypatch.setattr("time.monotonic", lambda: 5.0)
    monkeypatch.setattr("os._exit", lambda _: pytest.fail("it stopped at once"))
    with pytest.raises(SystemExit, match="143"), Termination("grpo", 1).listening():
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("lists_sizes", [True, False])
def test_a_checkpoint_with_a_file_that_was_cut_short_is_dropped(tmp_path, lists_sizes):
    for step in (2, 4):
        (tmp_path / f"checkpoint-{step}").mkdir()
        (tmp_path / f"checkpoint-{step}/trainer_state.json").write_text("{}")
        mark_complete(tmp_path, step)
        if not lists_sizes:  # as the first releases left it
            (tmp_path / f"checkpoint-{step}/complete").write_text("")
    assert newest_step(tmp_path) == 4
    (tmp_path / "checkpoint-4/trainer_state.json").write_text("{")
    assert newest_step(tmp_path) == 2 and not (tmp_path / "checkpoint-4").exists()
