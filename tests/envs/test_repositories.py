"""No real record of RepoQA or RepoBench is at hand. These have their layout, and hold the standard library's code."""

import ast
import bisect
import fnmatch
import gzip
import inspect
import json
import shlex

import datasets
import pytest
from typer.testing import CliRunner

from anchordlm import InputError, load_env, rewards
from anchordlm.cli import app
from anchordlm.envs.repositories import line_counter
from anchordlm.rewards.verifiers import Needle, NextLine, bleu, edit_similarity

CONTENT = {f"{module.__name__}.py": inspect.getsource(module) for module in (fnmatch, shlex, bisect)}
NEEDLES = [
    {"name": node.name, "path": path, "start_line": node.lineno - 1, "end_line": node.end_lineno, "description": "It."}
    for path, text in CONTENT.items()
    for node in ast.parse(text).body
    if getattr(node, "name", "") in ("fnmatchcase", "quote", "join", "insort_left")
]
DEPENDENCY = {"fnmatch.py": ["bisect.py"], "bisect.py": ["shlex.py", "fnmatch.py"], "shlex.py": []}
REPOQA = {"python": [{"repo": "python/cpython", "content": CONTENT, "dependency": DEPENDENCY, "needles": NEEDLES}]}
BEFORE, _, _ = CONTENT["shlex.py"].partition("        return \"''\"\n")
LINE = {
    "repo_name": "python/cpython",
    "file_path": "shlex.py",
    "context": [{"identifier": "bisect", "path": "bisect.py", "snippet": CONTENT["bisect.py"]}],
    "import_statement": "import re",
    "cropped_code": "\n".join(BEFORE.split("\n")[-5:]),
    "next_line": "        return \"''\"",
    "level": "2k",
}


def write(path, value, **style):
    path.write_text(json.dumps(value, **style))
    return str(path)


def verdict(task, text):
    return rewards.verdicts([task], [text])[0]


@pytest.mark.parametrize(
    ("text", "expected"),  # from RepoQA's own metric, at its commit ae876de
    [
        ("def add(a, b):\n    total = a + b\n    return total + 0", 0.8070557274927982),
        ("def add(a, b): return a + b", 0.21985263467716795),
        ("total return", 0.0014711896855595027),
        ("return", 0.00012340980408667956),
        ("def def def def a", 0.019971049098160238),
        ("nothing", 0),
        ("", 0),
    ],
)
def test_bleu_is_repoqas(text, expected):
    assert bleu(text, "def add(a, b):\n    total = a + b\n    return total") == pytest.approx(expected)


def test_edit_similarity_is_repobenchs():
    expected = {  # from RepoBench's own metric, at its commit 630c865
        ("    return a - b", "    return a + b"): 0.94,
        ("return a + b", "    return a + b"): 0.86,
        ("x = foo(bar, 1)", "y = bar(foo)"): 0.52,
        ("tide", "diet"): 0.5,
        ("diet", "tide"): 0.25,
    }
    assert {pair: edit_similarity(*pair) for pair in expected} == expected


@pytest.mark.parametrize("counted", [False, True])
def test_every_length_has_the_same_needles_and_fills_its_budget(tmp_path, model_folder, counted):
    data, tokenizer = write(tmp_path / "qa.json", REPOQA), model_folder("bert") if counted else None
    count, shorter = line_counter(tokenizer), {}
    longest = max(map(count, "\n".join(CONTENT.values()).split("\n")))
    for context in (16, 1000, 3000):
        tasks = load_env("repoqa", data=data, context=context, tokenizer=tokenizer).test
        assert [task.task_id for task in tasks] == [f"python::python/cpython::{each['name']}" for each in NEEDLES]
        for task in tasks:
            code = task.prompt.partition("\n\n")[2].partition("\n\nDescription:")[0]
            needle, size = task.verifier.needles[task.verifier.name], sum(map(count, code.split("\n")))
            assert code == needle if context == 16 else context - 2 * longest < size <= context
            assert shorter.get(task.task_id, needle) in code and rewards.success(task, [], task.reference) == 1
            shorter[task.task_id] = code


def test_files_follow_their_imports_and_a_needle_lies_at_its_depth(tmp_path):
    data = write(tmp_path / "qa.json", REPOQA)
    whole = load_env("repoqa", data=data, context=10**6).test[0].prompt
    assert [line[8:] for line in whole.split("\n") if line[:8] == "# Path: "] == ["shlex.py", "bisect.py", "fnmatch.py"]
    for index, task in enumerate(load_env("repoqa", data=data, context=1200).test):
        needle = task.verifier.needles[task.verifier.name]
        middle = (task.prompt.index(needle) + len(needle) / 2) / len(task.prompt)
        assert middle == pytest.approx((index + 0.5) / 4, abs=0.06)


def test_a_needle_must_be_nearest_and_reach_the_threshold(tmp_path):
    data = write(tmp_path / "qa.json", REPOQA)
    strict, loose = (load_env("repoqa", data=data, threshold=value).test for value in (0.8, 0.1))
    most = "\n".join(strict[0].reference.split("\n")[1:4])
    found = verdict(strict[0], most)
    assert found.measures == {"BLEU": found.share, "nearest": 1, "pass at 0.8": 0} and 0.1 < found.share < 0.8
    assert "under the threshold of 0.8" in found.detail and verdict(loose[0], most).status == "passed"
    assert "nearer to join" in verdict(loose[0], loose[1].reference).detail


@pytest.mark.parametrize(
    ("language", "before", "function"),
    [
        ("python", "import os", "def f():\n    '''\n    ```\n    '''"),
        ("cpp", "int A::g() { return 0; }", "int f() { return 1; }"),
        ("java", "import a.B;", "int f() { return 1; }"),
        ("go", "func (a A) g() {}", "func f() int { return 1 }"),
        ("typescript", "import { a } from 'b'", "async function f({ a }: T): { b: 1 } {\n  return { b: '}' }\n}"),
        ("rust", "use a::b;", "fn f() -> i32 { 1 }"),
    ],
)
def test_the_first_function_of_a_reply_is_judged(language, before, function):
    reply = f"It is \ud800:\n```\nx\n```\n```{language}\n{before}\n{function}\n```\nDone."
    assert Needle("f", {}, language, 0.8).answer(reply) == function


def test_repoqa_loads_however_it_is_saved(tmp_path):
    (tmp_path / "qa.json.gz").write_bytes(gzip.compress(json.dumps(REPOQA).encode("utf-8-sig")))
    paths = [str(tmp_path / "qa.json.gz"), write(tmp_path / "b.json", {"Python": REPOQA["python"]}, indent=2)]
    first, second = ([(task.task_id, task.prompt) for task in load_env("repoqa", data=path).test] for path in paths)
    assert first == second and len(first) == 4


@pytest.mark.parametrize(
    ("env", "record", "options", "message"),
    [
        ("repoqa", LINE, {}, "isn't RepoQA's object"),
        ("repoqa", REPOQA, {"languages": ["go"]}, "has no go repository"),
        ("repoqa", REPOQA, {"data": None}, "repoqa_release"),
        ("repoqa", {"go": [{"repo": "a", "content": {}}]}, {}, "No repository .* has needles"),
        ("repoqa", {"go": [REPOQA["python"][0] | {"needles": NEEDLES * 2}]}, {}, "repository 1: Two needles"),
        ("repoqa", {"go": [REPOQA["python"][0] | {"needles": [NEEDLES[0] | {"end_line": 9999}]}]}, {}, "no lines"),
        ("repobench", REPOQA, {}, "isn't a RepoBench record"),
        ("repobench", LINE, {"levels": ["8k"]}, "env.levels"),
        ("repobench", LINE | {"next_line": " "}, {}, "next_line is blank"),
        ("repobench", LINE, {"tokenizer": __file__}, "Can't load the tokenizer"),
    ],
)
def test_bad_data_is_refused_by_name(tmp_path, env, record, options, message):
    with pytest.raises(InputError, match=message):
        load_env(env, **{"data": write(tmp_path / "data.json", record)} | options)


def test_repobench_cuts_the_other_files_first_and_keeps_the_last_line(tmp_path, monkeypatch):
    hub = {"in_file": datasets.Dataset.from_list([LINE]), "cross_file_first": None}
    monkeypatch.setattr(
        datasets, "load_dataset", lambda name, _, verification_mode: {"tianyang/repobench_python_v1.1": hub}[name]
    )
    whole, some, least = (
        load_env("repobench", subset="in_file", instruct=False, context=size).test[0].prompt for size in (9999, 200, 16)
    )
    own = f"# Path: shlex.py\nimport re\n{LINE['cropped_code']}"
    assert whole == f"# Repo Name: python/cpython\n# Path: bisect.py\n{CONTENT['bisect.py']}\n\n{own}"
    assert some.endswith(own) and whole.startswith(some.removesuffix(own)) and 600 < len(some) <= 800
    assert own.endswith(least) and 0 < len(least) <= 64
    older = {"file_path": "A.java", "context": "int b;\n", "import_statement": "", "code": "int a;", "next_line": "}"}
    (task,) = load_env("repobench", data=write(tmp_path / "a.json", older)).test
    assert task.prompt.startswith("```java\nint b;\n// Path: A.java\n\nint a;\n```")


def test_the_next_line_is_the_first_that_is_no_comment():
    assert NextLine("python", False).answer('\n# a\n"""\nb\n"""\n\n  c = 1\nd') == "  c = 1"
    assert NextLine("java", True).answer("Here:\n```java\n/* a\n b */\n// c\n  int d;\ne") == "  int d;"
    assert NextLine("python", False).answer("\n# only\n") == "# only"


@pytest.mark.parametrize(
    "form",
    [" ```python\n{}\n```", "It is: ```python\n{}\n```\n", "```python\n{}```", "{}\n```\n", "```py:a.py\n{}", "{}"],
)
@pytest.mark.parametrize("line", ["    x = 1", '    fence = "```"'])
def test_the_next_line_is_found_wherever_its_fence_stands(form, line):
    assert NextLine("python", True).answer(form.format(line)) == line


def test_score_gives_exact_match_and_edit_similarity(tmp_path):
    data = write(tmp_path / "data.json", [LINE | {"next_line": "    return a + b"}] * 2)
    texts = [(0, "return a + b"), (1, "    return a - b"), (1, "")]
    samples = write(tmp_path / "samples.json", [{"task_id": name, "completion": text} for name, text in texts])
    command = ["score", samples, "--env", "repobench", "--data", data]
    summary = " ".join(CliRunner().invoke(app, command).output.split())
    assert "pass@1 50.0% exact match 50.0% edit similarity 66.5%" in summary  # (86 + (94 + 0) / 2) / 2
    first = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout.splitlines()[0])
    assert first["measures"] == {"exact match": 1, "edit similarity": 0.86}
