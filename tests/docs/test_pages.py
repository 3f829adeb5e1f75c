"""Every command, recipe and Python block in README.md and docs/ runs, as it is written there, at a tiny size.

A new block needs no change here unless it takes something for granted (BEFORE), defines a plug-in that its page doesn't
go on to use (AFTER), or can't run on a CPU without a network (NOT_RUN). Only public names are used.
"""

import re
import sys
from pathlib import Path

import pytest

from .reader import ROOT, Reader, blocks_of

PAGES = {page.name: blocks_of(page) for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
PROSE = ("", "text", "latex")

# What is not run, by a pattern in the command or YAML block. Any recipe in it is still loaded, and its options parsed.
NOT_RUN = {
    r"grpo\.vllm": "vLLM needs a GPU.",
    r"engine: endpoint": "It needs a server.",
    r"sbatch ": "It needs Slurm.",
    r"swebench\.harness": "It is another project's command, and needs Docker.",
    r"pip install|-m venv|source \.venv": "It needs a package index. test_install.py installs the package without one.",
    r"scripts/(test|benchmark|check_against)": "It is for contributors, and takes minutes or hours. See tests/scripts.",
}

QUICKSTART = "anchordlm quickstart --out runs/quickstart\n"
SCORER = "echo '{env: {name: generated}, backbone: {model: models/masked}, decoding: {length: 16}, policy: {}}' >"
# What a page takes for granted. Its JSON blocks are in 1.jsonl, 2.jsonl and so on.
BEFORE = {
    "architecture.md": QUICKSTART,
    "backbone_results.md": "anchordlm train-backbone ancoder_cpu --out runs/ablation/ancoder/seed-0",
    "compare.md": QUICKSTART,
    "diffusion_gemma.md": """
        anchordlm train gemma_cpu --out runs/tiny
        hf upload google/diffusiongemma-26B-A4B-it runs/tiny/backbone""",
    "environments.md": """
        cat 2.jsonl >> prompts.jsonl
        echo 'def score(task, anchors, text): return len(text) * len(task.metadata["mood"])' > my_rewards.py""",
    "lm_eval.md": QUICKSTART,
    "metrics.md": QUICKSTART,
    "pilot.md": f"{SCORER} RECIPE",
    "recipes.md": f"{QUICKSTART} {SCORER} recipe.yaml; anchordlm train recipe.yaml --out runs/first",
    "repositories.md": "echo '{envs: [swebench], backbones: [MODEL], arms: [none], probes: null}' > recipe.yaml",
    "rewards.md": f"{SCORER} RECIPE",
    "using.md": """
        anchordlm train infill_rl_cpu --out runs/variety
        anchordlm export runs/variety --out earlier; hf upload my-org/my-policy earlier
        cp -r models/masked models/moved; echo '{"prompt": "A<hole>."}' > prompts.jsonl""",
    "verify.md": QUICKSTART,
}
# Commands that use a page's plug-ins and data. A plug-in whose block names no file is in mine.py, or my_rewards.py.
AFTER = {
    "backbones.md": "anchordlm generate 'def f' --backbone models/mine --family mine.py:MINE length=4 steps=2",
    "environments.md": f"""
        {SCORER} own.yaml; anchordlm train own.yaml 'env={{name: mine.py:adders, count: 22}}' --out runs/adders
        echo '{{"task_id": "total", "completion": "total = sum"}}' > replies.jsonl
        anchordlm score replies.jsonl --env code --data 1.jsonl
        echo '{{"task_id": 0, "completion": "4"}}' > replies.jsonl
        anchordlm score replies.jsonl --env math --data 3.jsonl""",
    "extending.md": f"""
        {SCORER} own.yaml
        anchordlm train own.yaml 'policy={{kind: my_kind.py:Opening, model: models/llama}}' --out runs/kind \\
            'evaluation.arms=[policy, my_arms.py:OpenWithDef, my_arms.py:Doubled]' decoding.steps=2
        anchordlm train own.yaml policy.kind=my_policy.py:Opener --out runs/opener
        anchordlm train own.yaml 'policy.scorer.menu=[my_sources.py:keywords]' --out runs/menu
        anchordlm train-backbone own.yaml policy=null reinforce.estimator=my_estimator.py:halves --out runs/halves""",
    "finetuning.md": """
        anchordlm train-backbone ancoder_cpu finetune.labels=mine.py:numbers measures=null --out runs/numbers""",
    "using.md": "anchordlm generate --input 1.jsonl --backbone MODEL length=4",
    "rewards.md": "anchordlm check RECIPE 'rewards=[success, my_rewards.py:calm]'",
}
# What a page says that its commands print, and the files that they leave.
PRINTED = {"tutorial.md": [r"(\d+) of \1 references pass", r'def double\(number\):\n    """Twice']}
WRITTEN = {
    "tutorial.md": {
        "runs/pilot/pilot.json": "advice",
        "runs/lines/report.html": "guess_alone",
        "colleague/filled.jsonl": r'"id": "count".*\n.*"id": "title".*\n$',
    },
    "recipes.md": {"runs/quickstart/results-1.json": "rows", "runs/three/seed-2/results.json": "rows"},
}


def is_listed(text):
    return any(re.search(pattern, text) for pattern in NOT_RUN)


def is_a_file(block):
    defines = block.language == "python" and re.search(r"(?m)^(def |class |[A-Z]+ = )", block.text)
    return block.file_name or defines or block.language == "json"


def save_files(page, reader):
    """Save a page's files first, since a recipe may name a plug-in that is shown further down."""
    data_files = 0
    for block in filter(is_a_file, PAGES[page]):
        if block.language == "python":
            reader.define(block.text, block.file_name or ("my_rewards.py" if page == "rewards.md" else "mine.py"))
        elif block.language == "json":
            data_files += 1
            Path(f"{data_files}.jsonl").write_text(block.text)
        else:
            Path(block.file_name).write_text(block.text)


@pytest.fixture(scope="session")
def finished_runs():
    return {}


@pytest.mark.parametrize("page", [page for page in PAGES if any(each.language not in PROSE for each in PAGES[page])])
def test_the_page_runs(page, folder, stand_in_hub, finished_runs, monkeypatch):
    reader = Reader(stand_in_hub, finished_runs, is_listed)
    monkeypatch.setattr(sys, "uncalled", reader.uncalled, raising=False)
    save_files(page, reader)
    reader.bash(BEFORE.get(page, ""))
    for block in PAGES[page]:
        if is_a_file(block) or block.language in PROSE:
            continue
        print(f"{page}, line {block.line}")  # a failure shows the last of these
        if block.language == "yaml":
            reader.yaml(block.text, f"line_{block.line}")
        elif block.language == "python":
            reader.python(block.text)
        else:
            assert block.language == "bash", "Teach Reader to run this language, or list it in PROSE."
            reader.bash(block.text)
    reader.bash(AFTER.get(page, ""))

    assert not reader.uncalled, "Add a command that uses these to AFTER."
    for pattern in PRINTED.get(page, ()):
        assert re.search(pattern, reader.printed)
    for name, pattern in WRITTEN.get(page, {}).items():
        assert re.search(pattern, (folder / name).read_text())


@pytest.mark.parametrize("pattern", NOT_RUN)
def test_the_docs_still_hold_what_is_listed_as_not_run(pattern):
    assert any(re.search(pattern, block.text) for blocks in PAGES.values() for block in blocks)


def test_each_script_that_a_block_names_exists():
    named = {name for blocks in PAGES.values() for each in blocks for name in re.findall(r"scripts/[\w.]+", each.text)}
    assert named and [name for name in named if not (ROOT / name).exists()] == []
