"""The tutorial's commands, as they are written. Tiny models stand in the hub's cache under the real ones' names."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/tutorial.md").read_text()


def test_the_tutorial_runs(tmp_path, hub, model_folder, jsonl):
    hub("answerdotai/ModernBERT-base", model_folder("modernbert"))
    hub("HuggingFaceTB/SmolLM2-135M-Instruct", model_folder("llama"))
    checkout, work = tmp_path / "checkout", tmp_path / "work"
    for name in ("anchordlm", "configs", "envs", "rewards", "examples"):
        shutil.copytree(ROOT / name, checkout / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, checkout)
    work.mkdir()
    for text, name in re.findall(r"```yaml\n(# (\S+)\n.*?)```", PAGE, re.DOTALL):
        (work / name).write_text(text)
    # The new environment installs anchordlm itself, and borrows the dependencies of this one.
    borrowed = {"PYTHONPATH": sysconfig.get_path("purelib"), "PIP_NO_BUILD_ISOLATION": "0"}
    borrowed |= dict.fromkeys(["PIP_NO_DEPS", "PIP_NO_INDEX", "PIP_IGNORE_INSTALLED", "HF_HUB_OFFLINE"], "1")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | borrowed | {"CHECKOUT": str(checkout), "HF_HUB_CACHE": str(tmp_path / "hub"), "PATH": path}
    commands = re.findall(r"```bash\n(.*?)```", PAGE, re.DOTALL)
    script = "".join([*commands, "python -c 'import anchordlm; print(anchordlm.__file__)'"])
    done = subprocess.run(["bash", "-ec", script], cwd=work, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.splitlines()[-1].startswith(str(work / "colleague/.venv"))
    assert "62 of 62 references pass" in done.stdout and 'def double(number):\n    """Twice' in done.stdout
    assert (work / "runs/pilot/pilot.json").exists() and (work / "runs/lines/report.html").exists()
    assert [line["id"] for line in jsonl(work / "colleague/filled.jsonl")] == ["count", "title"]
