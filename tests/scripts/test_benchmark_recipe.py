import re
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parents[1]


def test_a_gpu_recipes_steps_are_timed_at_a_tiny_shape(tmp_path, model_folder):
    changes = [f"backbone.model={TESTS}/conformance/llada", f"policy.model={model_folder('llama')}", "device=cpu"]
    changes += ["env={name: generated, train: 2, test: 2}", "decoding={length: 8, steps: 2}", "grpo.batch_size=8"]
    changes += ["grpo.accumulation=1"]
    command = [sys.executable, TESTS.parent / "scripts/benchmark_recipe.py", "llada15_code", *changes]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert re.search(r"a later step: [\d.]+ s \(propose .*\n  estimated memory", result.stdout), result.stderr
