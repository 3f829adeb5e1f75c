"""Every code block in README.md, docs/ and the docstrings runs, as it is written there, at a tiny size.

A new block needs no change here unless it takes something for granted (BEFORE), defines a plug-in that its page doesn't
go on to use (AFTER), or can't run on a CPU without a network (NOT_RUN). Only public names are used.
"""

import re
import sys
from pathlib import Path

import pytest

from .reader import ROOT, Block, Reader, blocks_of, docstring_blocks

PAGES = {page.name: blocks_of(page.read_text()) for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
# The reference's examples leave out their imports, and the objects that they are called on.
REFERENCE_SETUP = """
import torch
from anchordlm import *
from trl import GRPOConfig, GRPOTrainer
backbone = load_backbone("answerdotai/ModernBERT-base")
policy, tasks = Policy.from_model("openai-community/gpt2", backbone, Decoding(length=8)), ["The film was"]
"""
PAGES["reference"] = [Block("python", REFERENCE_SETUP, 0), *docstring_blocks()]
PROSE = ("", "text", "latex")

# What is not run, by a pattern in the command or YAML block. Any recipe in it is still loaded, and its options parsed.
NOT_RUN = {
    r"grpo\.vllm": "vLLM needs a GPU.",
    r"engine: endpoint": "It needs a server.",
    r"sbatch ": "It needs Slurm.",
    r"swebench\.harness": "It is another project's command, and needs Docker.",
    r"pip install": "It needs a package index. test_install.py installs the package without one.",
    r"scripts/(test|benchmark|check_against)": "It is for contributors, and takes minutes or hours. See tests/scripts.",
}

QUICKSTART = "anchordlm quickstart --out runs/quickstart\n"
SCORER = "echo '{env: {name: generated}, backbone: {model: models/masked}, decoding: {length: 16}, policy: {}}' >"
# What a page takes for granted. Its JSON blocks are in 1.jsonl, 2.jsonl and so on.
BEFORE = {
    "compare.md": QUICKSTART,
    "evaluating.md": QUICKSTART,
    "reference": f"{QUICKSTART} cp -r runs/quickstart runs/x",
    "rewards.md": f"{SCORER} recipe.yaml",
    "tasks.md": """
        cat 1.jsonl >> prompts.jsonl
        echo 'def reward(completions, mood, **kwargs): return list(map(len, completions))' > rewards.py
        read -r row < 3.jsonl; for n in {1..10}; do echo "${row/Photo/Photo $n}"; done > captions.jsonl""",
    "training.md": f"{SCORER} recipe.yaml; anchordlm train recipe.yaml --out runs/first",
    "using.md": """
        anchordlm init mine; anchordlm train mine/recipe.yaml --out mine/run
        echo '{"prompt": "A<hole>."}' > prompts.jsonl""",
}
# Commands that use a page's plug-ins and data.
AFTER = {
    "backbones.md": "anchordlm generate 'def f' --backbone models/mine --family mine.py:MINE length=4 steps=2",
    "extending.md": f"""
        {SCORER} own.yaml
        anchordlm train own.yaml 'policy={{kind: my_kind.py:Opening, model: models/llama}}' --out runs/kind \\
            'evaluation.arms=[policy, my_arms.py:OpenWithDef, my_arms.py:Doubled]' decoding.steps=2
        anchordlm train own.yaml policy.kind=my_policy.py:Opener --out runs/opener
        anchordlm train own.yaml 'policy.scorer.menu=[my_sources.py:keywords]' --out runs/menu
        anchordlm train-backbone own.yaml policy=null reinforce.estimator=my_estimator.py:halves --out runs/halves""",
    "finetuning.md": """
        anchordlm train-backbone ancoder_cpu finetune.labels=my_labels.py:numbers measures=null --out runs/numbers""",
    "reference": "anchordlm generate --input 1.jsonl --backbone MODEL length=4",
    "rewards.md": "anchordlm check recipe.yaml 'rewards=[success, trl_rewards.py:has_digit]'",
    "tasks.md": f"""
        {SCORER} own.yaml; anchordlm train own.yaml 'env={{name: my_env.py:adders, count: 22}}' --out runs/adders
        echo '{{"task_id": "total", "completion": "total = sum"}}' > replies.jsonl
        anchordlm score replies.jsonl --env code --data 2.jsonl""",
}
# The files that a page says its commands leave, with a pattern that each must hold.
WRITTEN = {
    "training.md": {
        "runs/pilot/pilot.json": "advice",
        "runs/quickstart/results-1.json": "rows",
        "runs/three/seed-2/results.json": "rows",
    },
    "tutorial.md": {"mine/run/report.html": "fixed", "mine/long_words/results.json": "rows"},
    "using.md": {"replies.jsonl": "anchors", "my-policy/README.md": "ModernBERT"},
}


def is_listed(text):
    return any(re.search(pattern, text) for pattern in NOT_RUN)


def is_a_file(block):
    return block.file_name or block.language == "json"


def save_files(page, reader):
    """Save a page's files first, since a recipe may name a plug-in that is shown further down."""
    data_files = 0
    for block in filter(is_a_file, PAGES[page]):
        if block.language == "python":
            reader.define(block.text, block.file_name)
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
    for name, pattern in WRITTEN.get(page, {}).items():
        assert re.search(pattern, (folder / name).read_text())


@pytest.mark.parametrize("pattern", NOT_RUN)
def test_the_docs_still_hold_what_is_listed_as_not_run(pattern):
    assert any(re.search(pattern, block.text) for blocks in PAGES.values() for block in blocks)


def test_the_manual_stays_short():
    pages = [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/**/*.md")]
    words = [len(page.read_text().split()) for page in pages]
    assert words[0] <= 700 and sum(words) <= 16_000


def test_each_script_that_a_block_names_exists():
    named = {name for blocks in PAGES.values() for each in blocks for name in re.findall(r"scripts/[\w.]+", each.text)}
    assert named and [name for name in named if not (ROOT / name).exists()] == []
