"""`generate` from files, standard input and JSON Lines."""

import json
from dataclasses import asdict

import pytest
from typer.testing import CliRunner

from anchordlm import Anchor, Decoding, Hole, InputError, denoise, load_backbone, load_policy
from anchordlm.cli import app
from anchordlm.workflows.generate import Generator

ROWS = [
    {"id": 7, "prompt": "def add"},
    {"prompt": "a<hole>b", "length": 3},
    {"prefix": "for x", "suffix": " in xs", "anchors": [{"text": "q", "position": -1}]},
    {"messages": [{"role": "user", "content": "while"}]},
    {"prompt": "def add"},
]
PROMPTS = ["def add", Hole("a", "b", 3), Hole("for x", " in xs"), ROWS[3]["messages"], "def add"]


@pytest.fixture
def generate(backbone):
    def run(*arguments, **options):
        words = ["generate", *map(str, arguments), "length=6", "steps=2", "temperature=1", "--backbone", backbone.name]
        return CliRunner().invoke(app, words, catch_exceptions=False, **options).stdout

    return run


@pytest.fixture
def rows(tmp_path):
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    return tmp_path / "in.jsonl"


def test_a_prompt_comes_from_a_file_or_standard_input(generate, tmp_path):
    text = "def f():\n<hole>\n\fpass\n"
    (tmp_path / "a.py").write_text(text, encoding="utf-8-sig", newline="\r\n")
    filled = generate(text)
    assert generate("--file", tmp_path / "a.py") == generate("-", input=text) == filled
    assert generate("--file", tmp_path / "a.py", "--complete") == text.replace("<hole>", filled[:-1])
    assert generate("-", input="def add\n") == generate("def add")


def test_a_completed_file_keeps_its_line_breaks_and_settings_may_follow_a_pipe(backbone):
    words = ["generate", "length=6", "steps=2", "--complete", "--backbone", backbone.name]
    printed = CliRunner().invoke(app, words, input=b"a\r\n<hole>\r\nb", catch_exceptions=False).stdout_bytes
    assert printed.startswith(b"a\r\n") and printed.endswith(b"\r\nb")
    with pytest.raises(InputError, match="Standard input isn't UTF-8"):
        CliRunner().invoke(app, words, input=b"\xe9", catch_exceptions=False)


def test_code_that_begins_like_a_setting_is_a_prompt(generate):
    assert generate("cache={}\n<hole>") == generate("-", input="cache={}\n<hole>")


def test_a_template_opens_and_closes_the_reply(generate):
    text = generate("x", "--anchor", "0:[", "--anchor", "-1:]")
    assert text.startswith("[") and text.endswith("]\n")


def test_lines_come_in_order_and_equal_the_librarys(generate, rows, backbone):
    anchors = [[Anchor(**anchor) for anchor in row.get("anchors", ())] for row in ROWS]
    wanted = denoise(backbone, PROMPTS, Decoding(length=6, steps=2, temperature=1.0), anchors, seed=3)
    lines = list(map(json.loads, generate("--input", rows, "--seed", 3, "--batch-size", 2, "--complete").splitlines()))
    assert [(line["text"], line["anchors"]) for line in lines] == [
        (one.text, [*map(asdict, one.anchors)]) for one in wanted
    ]
    assert (
        lines[0]["id"] == 7 and lines[1]["completed"] == f"a{wanted[1].text}b" and lines[0]["text"] != lines[4]["text"]
    )


def test_a_file_of_lines_resumes_and_is_never_another_jobs(generate, rows, tmp_path, monkeypatch):
    out, arguments = tmp_path / "out.jsonl", ("--input", rows, "--batch-size", 2, "--out")
    generate(*arguments, out)
    whole = out.read_bytes()
    out.write_bytes(b"".join(whole.splitlines(keepends=True)[:4])[:-9])
    starts, real = [], Generator.run
    monkeypatch.setattr(Generator, "run", lambda self, batch, first: starts.append(first) or real(self, batch, first))
    for _ in range(2):
        generate(*arguments, out)
    assert out.read_bytes() == whole and starts == [2, 4]
    for target, more in ((out, ["--seed", 1]), (rows, [])):
        before = target.read_bytes()
        with pytest.raises(InputError, match="holds something else"):
            generate(*arguments, target, *more)
        assert target.read_bytes() == before


def test_a_policy_steers_each_line(finished_run, tmp_path):
    (tmp_path / "in.txt").write_text("f: sum\nf: count\n")
    printed = (
        CliRunner().invoke(app, ["generate", "--input", str(tmp_path / "in.txt"), "--policy", str(finished_run)]).stdout
    )
    policy, prompts = load_policy(finished_run), ["f: sum", "f: count"]
    backbone = load_backbone(policy.backbone)
    wanted = denoise(backbone, prompts, policy.decoding, policy.propose(backbone, prompts))
    assert [json.loads(line)["text"] for line in printed.splitlines()] == [rollout.text for rollout in wanted]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"promt": "a"}, "The fields are promt"),
        ({"prompt": "a " * 999}, "exceed"),
        ({"prompt": "a", "anchors": [1]}, "must look like"),
        ({"prompt": "a\ud800<hole>"}, "surrogate"),
        ({"prompt": "a<hole>", "length": [4, 2]}, "shortest, longest"),
    ],
)
def test_a_bad_line_is_named_before_any_weights_load(generate, rows, no_weights, row, message):
    rows.write_text(rows.read_text() + "\n" + json.dumps(row))
    with pytest.raises(InputError, match=f"line 6: .*{message}"):
        generate("--input", rows)
