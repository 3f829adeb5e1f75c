import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from anchordlm import Decoding, Hole, InputError, denoise, load_backbone, load_results
from anchordlm.cli import app, display

ROOT = Path(__file__).parents[2]


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def python(code, folder, **environment):
    clean = {
        key: value for key, value in os.environ.items() if key not in ("HF_HUB_DISABLE_TELEMETRY", "LOCAL_KERNELS")
    }
    return subprocess.run(
        [sys.executable, "-c", code], cwd=folder, env=clean | environment, capture_output=True, text=True
    )


def test_help_rewards_and_recipes_need_no_torch_and_telemetry_is_off(tmp_path):
    code = """
import sys, anchordlm, anchordlm.cli, anchordlm.rewards
anchordlm.load_recipe("quickstart")
anchordlm.cli.app(["--help"], standalone_mode=False)
assert not {"torch", "transformers"} & set(sys.modules)
from huggingface_hub import constants
assert constants.HF_HUB_DISABLE_TELEMETRY
"""
    result = python(code, tmp_path)
    assert result.returncode == 0, result.stderr
    assert all(command in result.stdout for command in ("quickstart", "train-backbone", "generate", "check"))


def test_bitsandbytes_is_silent_and_offline_on_a_cpu_with_avx512_bf16(tmp_path):
    pytest.importorskip("bitsandbytes")
    code = """
import ctypes, socket, anchordlm
asked, lookup = [], ctypes.CDLL.__getitem__
ctypes.CDLL.__getitem__ = lambda self, name: (lambda: True) if name == "has_avx512bf16_cpu" else lookup(self, name)
socket.getaddrinfo = lambda *arguments, **_: asked.append(arguments) or []
from bitsandbytes.backends.cpu import ops
assert ops.gemm_4bit_forward_kernel is None and not asked, asked
"""
    result = python(code, tmp_path)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("given", "spins"), [({}, "1000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "active"}, "None")]
)
def test_idle_threads_sleep_soon_unless_the_user_has_chosen(tmp_path, monkeypatch, given, spins):
    for name in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY"):
        monkeypatch.delenv(name, raising=False)
    code = """
import atexit, os, sys, anchordlm.cli
atexit.register(lambda: print(os.environ.get("GOMP_SPINCOUNT"), "torch" in sys.modules))
sys.argv = ["anchordlm", "--help"]
anchordlm.cli.main()
"""
    assert python(code, tmp_path, **given).stdout.splitlines()[-1] == f"{spins} False"


def test_generate_imports_no_library_for_training_or_plots(tmp_path, model_folder):
    code = f"""
import gc, sys, anchordlm.cli
arguments = ["generate", "a<hole>", "length=1", "--backbone", "{model_folder("modernbert")}"]
anchordlm.cli.app(arguments, standalone_mode=False)
assert gc.isenabled() and not {{"datasets", "trl", "matplotlib"}} & set(sys.modules)
"""
    result = python(code, tmp_path)
    assert result.returncode == 0, result.stderr


def test_a_mistake_is_one_line_on_standard_error(tmp_path):
    command = [sys.executable, "-m", "anchordlm", "quickstart", "grpo.stpes=1", "--out", "run"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr == "Error: Unknown key 'grpo.stpes'. Did you mean 'steps'?\n"


def test_a_typo_is_reported_before_torch_is_imported(tmp_path):
    typos = {
        "quickstart env.trian=5": "train",
        "train mbpp_infill_cpu env.hole_per_problem=1": "holes_per_problem",
        "train-backbone quickstart rewards.0.name=sucess": "success",
        "compare compare_cpu envs.0.sorce=mbpp": "source",
    }
    code = f"""
import sys, anchordlm.cli
for command in {list(typos)}:
    try:
        anchordlm.cli.app([*command.split(), "--out", "run"], standalone_mode=False)
    except anchordlm.InputError as error:
        print(error, "torch" in sys.modules)
"""
    for meant, line in zip(typos.values(), python(code, tmp_path).stdout.splitlines(), strict=True):
        assert f"Did you mean '{meant}'" in line and line.endswith(" False")


def test_generate_takes_a_dtype(model_folder, caplog):
    with caplog.at_level("INFO", "anchordlm"):
        run("generate", "a<hole>b", "length=2", "--backbone", model_folder("bert"), "--dtype", "bfloat16")
    assert " in bfloat16." in caplog.text


def test_generate_chooses_a_length_on_request(model_folder):
    arguments = ["length=7", "steps=2", "--backbone", model_folder("bert"), "--any-length"]
    (rollout,) = denoise(load_backbone(model_folder("bert")), [Hole("a", "b", "auto")], Decoding(length=7, steps=2))
    assert len(rollout.token_ids) < 7 and run("generate", "a<hole>b", *arguments).stdout == rollout.text + "\n"
    with pytest.raises(InputError, match="is for a hole"):
        run("generate", "a", *arguments)


def test_generate_with_a_typed_anchor_and_with_a_policy(model_folder, finished_run):
    result = run(
        "generate", "a<hole>b", "length=6", "steps=2", "--backbone", model_folder("bert"), "--anchor", "0:[b]:"
    )
    assert result.stdout.startswith("[b]:")
    assert "[b]:░░" in result.stderr and "step 2 of 2" in result.stderr
    assert "The policy proposes: " in run("generate", "f: sum", "--policy", finished_run / "policy").stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--anchor", "while"], "POSITION:TEXT"), (["--anchor", "99:q"], "0 to 63"), (["step=1"], "steps")],
)
def test_generate_checks_its_input_first(finished_run, backbone, no_weights, arguments, message):
    with pytest.raises(InputError, match=message):
        run("generate", "x", "--backbone", backbone.name, *arguments)


def test_check_lists_references_that_fail(debug_recipe, tmp_path, no_weights, jsonl):
    tasks = jsonl(ROOT / "examples/own_tasks/tasks.jsonl")
    arguments = ("check", debug_recipe, f"env={{name: code, data: {tmp_path}/t.json}}")
    (tmp_path / "t.json").write_text(json.dumps(tasks))
    result = run(*arguments)
    assert (result.exit_code, "12 of 12 references pass" in result.stdout) == (0, True)
    tasks[1]["reference"] = "def total(numbers):\n    return sum(numbers)"
    (tmp_path / "t.json").write_text(json.dumps(tasks))
    result = run(*arguments)
    assert (result.exit_code, "total: constraint broken" in result.stdout) == (1, True)


def test_a_users_text_stays_text_in_the_terminal(finished_run, tmp_path, capsys):
    results = load_results(finished_run)
    results.rows[1].arm, results.rows[1].description = "[/x]", "[/red]\x1b[2J"
    display.show_results(results, tmp_path)
    assert "[/red]\\x1b[2J" in capsys.readouterr().out


def test_check_lists_tasks_that_doing_nothing_passes(debug_recipe, tmp_path, no_weights):
    tasks = [
        {"task_id": name, "prompt": name, "tests": [test]}
        for name, test in (("lax", "assert not f(1)"), ("firm", "assert f(1)"))
    ]
    (tmp_path / "t.json").write_text(json.dumps(tasks))
    result = run("check", debug_recipe, f"env={{name: code, data: {tmp_path}/t.json}}")
    assert result.exit_code == 1
    assert "passes 1 of 2 tasks.\n  lax: passed by doing nothing\n" in result.stdout
