"""What a scheduler and a cluster's modules do to a run."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from anchordlm import compare, load_comparison
from anchordlm.rewards.sandbox.isolation import FULL_LEVELS, isolation, start_server
from anchordlm.rewards.sandbox.protocol import Job, Statements, Status, loads

SBATCH = Path(__file__).parents[2] / "scripts/slurm.sbatch"
STAND_INS = {
    "scontrol": 'if [ "$1" = show ]; then echo node; else echo "$@" >> log; fi',
    "scancel": 'echo "$@" >> log; kill -TERM "$(cat step)"',
    "srun": """echo "$1 $2" >> log; echo $$ > step
[ -z "$ENDS_WITH" ] || exit "$ENDS_WITH"
trap 'sleep 0.2; echo saved >> log; exit 143' TERM
sleep 0.2; kill -USR1 $PPID
for _ in $(seq 200); do sleep 0.1; done""",
}


@pytest.mark.parametrize(("ends_with", "more"), [("0", []), ("2", []), ("", ["--signal=TERM 7", "saved", "requeue 7"])])
def test_the_slurm_script_requeues_only_once_its_time_is_up(tmp_path, ends_with, more):
    for name, body in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "node", "SLURM_NNODES": "1", "SLURM_CPUS_PER_TASK": "32"}
    environment = job | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "ENDS_WITH": ends_with}
    assert subprocess.run(["bash", SBATCH], cwd=tmp_path, env=environment, timeout=60).returncode == int(ends_with or 0)
    assert (tmp_path / "log").read_text().splitlines() == ["--cpus-per-task 32", *more]


def test_the_sandbox_has_the_libraries_of_a_module_and_no_other_folder(tmp_path, monkeypatch):
    (tmp_path / "lib").mkdir()
    for name in ("lib/libfoo.so", "notes"):
        (tmp_path / name).write_text("text")
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{tmp_path}/lib::.:{tmp_path}")
    program = "import os\ndef path(): return os.environ['LD_LIBRARY_PATH']\n"
    program += "def opens(name):\n    try: return bool(open(name).read())\n    except OSError: return False"
    tests = (f"assert path() == '{tmp_path}/lib'", f"assert opens('{tmp_path}/lib/libfoo.so')")
    tests += (f"assert opens('{tmp_path}/notes') == {isolation() not in FULL_LEVELS}",)
    worker = start_server(isolation())
    status, detail, *_ = loads(worker.ask(Job(Statements(program, "", "", tests, ()), 5, 1024).flatten()))
    worker.stop()
    assert status == Status.PASSED, detail


def test_a_task_that_is_too_long_fails_alone(finished_run, model_folder, tmp_path, jsonl, caplog):
    prompts = [f"f: sum {number}" for number in range(10)]
    records = [
        {"task_id": str(n), "prompt": text, "tests": "assert f()", "split": "test"}
        for n, text in enumerate([*prompts, "a b " * 40_000])
    ]
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, records)))
    recipe = {
        "envs": [{"name": "code", "data": str(tmp_path / "tasks.jsonl")}],
        "backbones": [
            {"model": str(finished_run / "backbone")},
            {"model": model_folder("llama"), "engine": "transformers"},
        ],
        "policies": [str(finished_run / "policy")],
        "arms": ["none", "policy", "shuffled"],
        "decoding": {"length": 44, "steps": 2},
    }
    results = compare(load_comparison(recipe), tmp_path / "out")
    assert [(row["tasks"], row["no_replies"]) for row in results["rows"]] == [(11, {"too long for the context": 1})] * 4
    assert "and fail: 10." in caplog.text and (tmp_path / "out/report.html").exists()
    assert compare(load_comparison(recipe), tmp_path / "out")["rows"] == results["rows"]
