import re
import subprocess
import sys
from pathlib import Path


def test_the_benchmark_runs_at_a_tiny_shape(tmp_path):
    script = Path(__file__).parents[2] / "scripts/benchmark_sampler.py"
    command = [sys.executable, script, "tiny", "--repeats=1", "--device=cpu"]
    output = subprocess.run(command, capture_output=True, text=True, check=True, cwd=tmp_path).stdout
    timed = re.findall(r"^  (.*?) +[\d.]+ s ", output, re.MULTILINE)
    assert {"trunk", "ours, temperature 1", "ours, dual cache", "10 times the batch", "10 times the tasks"} <= set(
        timed
    )
