"""A reader who types in the blocks of a page, with every recipe made tiny and every command run in this process."""

import ast
import doctest
import os
import re
import runpy
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from textwrap import dedent
from typing import NamedTuple
from unittest.mock import patch

import yaml
from typer.testing import CliRunner

import anchordlm
from anchordlm.cli import app

from .sizes import DATA_FILES, flatten, shrinking

ROOT = Path(__file__).parents[2]
TAKE_A_RECIPE = ("check", "compare", "measure", "pilot", "train", "train-backbone")
# Bash expands the words and runs its built-in commands. It hands any other command to us, and waits until that is done.
BASH_PRELUDE = r"""
exec 3>&1 >/dev/null
command_not_found_handle() { printf '%s\0' "$PWD" "$@" >&3; printf '\1\n' >&3; read -r; }
source() { command_not_found_handle source "$@"; }
for name in cat cp mkdir; do eval "$name() { command -p $name \"\$@\"; }"; done
for name in scripts/{quickstart,test,benchmark,check_against}; do
  eval "$name() { command_not_found_handle $name \"\$@\"; }"
done
set -e
"""
# A YAML block that isn't a whole recipe is laid over one of these.
BASE_RECIPE = {
    "env": {"name": "generated"},
    "backbone": {"model": "answerdotai/ModernBERT-base"},
    "policy": {"kind": "scorer"},
    "decoding": {"length": 16},
}
BASE_COMPARISON = {
    "envs": ["generated"],
    "backbones": ["answerdotai/ModernBERT-base"],
    "arms": ["none"],
    "decoding": {"length": 16},
    "probes": None,
}


class Block(NamedTuple):
    language: str
    text: str
    line: int

    @property
    def file_name(self):
        """The name in a first line such as `# recipe.yaml`."""
        named = re.match(r"# (\S+\.(?:py|yaml))\n", self.text)
        return named and named[1]


def blocks_of(text):
    return [
        Block(match[2], dedent(match[3]), text.count("\n", 0, match.start()) + 1)
        for match in re.finditer(r"(?ms)^( *)```(\S*)\n(.*?)^\1```", text)
    ]


def docstring_blocks():
    """Return the examples in the source's docstrings, which the reference shows."""
    blocks = []
    for file in sorted(file for folder in ("anchordlm", "envs", "rewards") for file in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and (text := ast.get_docstring(node)):
                typed = "".join(example.source for example in doctest.DocTestParser().get_examples(text))
                blocks += [Block("python", typed, getattr(node, "lineno", 1))] if typed else blocks_of(text)
    return blocks


def my_reward(task, anchors, text):
    return len(text)


class Reader:
    """`finished` maps a kind of run to a folder that holds one, and is shared between readers."""

    def __init__(self, publish, finished, is_listed):
        self.publish, self.finished, self.is_listed = publish, finished, is_listed
        self.names = {"my_reward": my_reward}  # which blocks take for granted
        self.uncalled = set()

    def define(self, text, file):
        """Append Python to a file. Each of its functions stays in `uncalled` until something calls it."""
        tree = ast.parse(text)
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef):
                self.uncalled.add(mark := f"{file}:{node.name}:{node.lineno}")
                node.body.insert(0, ast.parse(f"__import__('sys').uncalled.discard({mark!r})").body[0])
        with Path(file).open("a") as opened:
            print(ast.unparse(tree), file=opened)

    def python(self, text):
        def tiny(run, load):
            return lambda recipe, out: run(load(recipe, shrinking(recipe)), out)

        runs = {
            "train": tiny(anchordlm.train, anchordlm.load_recipe),
            "train_backbone": tiny(anchordlm.train_backbone, anchordlm.load_recipe),
            "compare": tiny(anchordlm.compare, anchordlm.load_comparison),
        }
        with patch.multiple(anchordlm, **runs):
            exec(text, self.names)

    def yaml(self, text, name):
        keys = yaml.safe_load(text)
        if isinstance(keys, list):
            keys = {"backbones": keys}
        is_comparison = {"envs", "backbones"} & keys.keys()
        base = BASE_COMPARISON if is_comparison else BASE_RECIPE
        Path(f"{name}.yaml").write_text(yaml.safe_dump(keys if "extends" in keys else base | keys))
        words = ["compare" if is_comparison else "train", f"{name}.yaml", "--out", f"runs/{name}"]
        if self.is_listed(text):
            validate(words)
        else:
            self.anchordlm(words)

    def bash(self, script):
        command = [shutil.which("bash"), "-c", BASH_PRELUDE + script]
        env = {"PATH": "/no-programs", "CHECKOUT": str(ROOT)}
        with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as shell:
            try:
                self._serve(shell)
            except BaseException:
                shell.kill()
                raise
        assert shell.returncode == 0

    def _serve(self, shell):
        received = ""
        for line in shell.stdout:
            received += line
            if received.endswith("\0\1\n"):
                folder, *words, _ = received.split("\0")
                os.chdir(folder)
                self.command(words)
                received = ""
                print(file=shell.stdin, flush=True)

    def command(self, words):
        match words:
            case ["scripts/benchmark" | "scripts/check_against" as script, *arguments]:
                validate_script(Path(script).name, arguments)
            case _ if self.is_listed(" ".join(words)):
                if "train" in words:
                    validate(words[words.index("train") :])
            case ["anchordlm", *arguments]:
                self.anchordlm(arguments)
            case ["torchrun" | "accelerate", *arguments]:  # as one process
                self.anchordlm(arguments[arguments.index("anchordlm") + 1 :])
            case ["scripts/quickstart"]:
                self.anchordlm(["quickstart", "--out", "runs/quickstart"])
            case ["hf", "upload", name, folder]:
                self.publish(name, folder)
            case ["python", "-m", "anchordlm.harness", *arguments]:
                run_lm_eval(arguments)
            case ["python", "examples/trl_grpo.py", out]:
                run_script("examples/trl_grpo.py", out, "answerdotai/ModernBERT-base", "distilbert/distilgpt2", "1")
            case ["python", script]:
                run_script(script)
            case _:
                raise AssertionError(f"Teach Reader to run `{' '.join(words)}`, or list it in NOT_RUN.")

    def anchordlm(self, words):
        out = Path(words[words.index("--out") + 1]) if "--out" in words else None
        kind = None
        if recipe := validate(words):
            typed = " ".join(words) + (Path(words[1]).read_text() if Path(words[1]).is_file() else "")
            words = [*words, *shrinking(recipe, names_arms="arms" in typed)]
            kind = kind_of_run(words)
        elif "--env" in words or words[0] == "probe":
            env = words[words.index("--env") + 1] if "--env" in words else "humaneval"
            if env in DATA_FILES and "--data" not in words:
                words = [*words, "--data", DATA_FILES[env]]
        words = [*words, *{"verify": ["length=16", "steps=2"], "probe": ["--targets", "2"]}.get(words[0], [])]
        if words[0] == "pilot":
            words += ["--minutes", "0.001"]
        is_new_run = kind and out and not out.exists()
        if is_new_run and kind in self.finished:
            shutil.copytree(self.finished[kind], out)
            return
        result = CliRunner().invoke(app, words, catch_exceptions=False)
        finds_a_fault = words[0] == "verify" and "FAULT" in result.stdout  # as it should, in random weights
        assert result.exit_code == int(finds_a_fault), f"anchordlm {' '.join(words)}\n{result.output}"
        if is_new_run:  # a copy, since a later command may extend the run
            self.finished[kind] = shutil.copytree(out, out.resolve().with_name(f"{out.name}.first"))


def validate(words):
    """Check a command's options, and return the recipe that it names, if any, at its full size."""
    parsed = CliRunner().invoke(app, [*words, "--help"])
    assert parsed.exit_code == 0, parsed.output
    return recipe_of(words)


def validate_script(name, arguments):
    """Check the options of a benchmark or a check, and load any recipe that it names."""
    with patch.object(sys, "path", [str(ROOT / "scripts"), *sys.path]):
        options = import_module("dispatch").parse(name, arguments)
    if "recipe" in options:
        anchordlm.load_recipe(options.recipe, options.overrides)


def recipe_of(words):
    if words[0] not in (*TAKE_A_RECIPE, "quickstart"):
        return None
    load = anchordlm.load_comparison if words[0] == "compare" else anchordlm.load_recipe
    return load(words[0] if words[0] == "quickstart" else words[1], [word for word in words if "=" in word])


def kind_of_run(words):
    """Return a key that two commands share if their tiny recipes differ only in numbers above 0, seed or folder."""
    keys = flatten(recipe_of(words).model_dump()) | {"seed": 0}
    settings = {key: bool(value) if isinstance(value, int | float) else value for key, value in keys.items()}
    return words[0].replace("quickstart", "train"), str(settings).replace(str(Path.cwd()), "")


def run_script(path, *arguments):
    """Run a file as `python FILE` does. It is `__main__` meanwhile, so that a recipe can name its functions."""
    with patch.object(sys, "argv", [path, *arguments]):
        runpy.run_path(str(Path(path).resolve()), run_name="__main__")


def run_lm_eval(arguments):
    """Run the harness's command on the tasks in my_tasks alone, since indexing its own takes seconds."""
    from lm_eval import tasks

    Path("my_tasks").mkdir(exist_ok=True)
    task = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "gsm8k/test.jsonl"}}}
    task |= {"test_split": "test", "doc_to_text": "question", "doc_to_target": "answer"}
    task |= {"output_type": "generate_until", "metric_list": [{"metric": "exact_match"}]}
    for name in ("gsm8k", "my_task"):
        Path(f"my_tasks/{name}.yaml").write_text(yaml.safe_dump({"task": name, **task}))
    manager = tasks.TaskManager(include_path="my_tasks", include_defaults=False)
    with (
        patch.object(tasks, "TaskManager", lambda **_: manager),
        patch.object(sys, "argv", ["lm_eval", *arguments, "--device", "cpu", "--limit", "1"]),
    ):
        runpy.run_module("anchordlm.harness", run_name="__main__")
