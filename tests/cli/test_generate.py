"""`generate` from files, standard input and JSON Lines."""

import json
from dataclasses import asdict, replace
from pathlib import Path

import pytest
from typer.testing import CliRunner

from anchordlm import Anchor, Decoding, Hole, InputError, Policy, denoise, load_backbone, load_policy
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
# The keys that release 0.1.0 gave the first four rows, with length=4 on the stored backbone.
KEYS_OF_A_RELEASE = ["4d1cf7c2d7e330f22a29", "6595e10075a4da2c1a25", "5d90922fa3d4d4cc9e6c", "7f60fd4852f7d92bf0dc"]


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
    assert generate("--file", tmp_path / "a.py", "--complete") == "\N{BOM}" + text.replace("<hole>", filled[:-1])
    assert generate("-", input="def add\n") == generate("def add")


def test_a_completed_file_keeps_its_line_breaks_and_settings_may_follow_a_pipe(backbone):
    words = ["generate", "length=6", "steps=2", "--complete", "--backbone", backbone.name]
    printed = CliRunner().invoke(app, words, input=b"a\r\n<hole>\r\nb", catch_exceptions=False).stdout_bytes
    assert printed.startswith(b"a\r\n") and printed.endswith(b"\r\nb")
    with pytest.raises(InputError, match="Standard input isn't UTF-8"):
        CliRunner().invoke(app, words, input=b"\xe9", catch_exceptions=False)


@pytest.mark.parametrize(
    ("before", "filling", "after"),
    [
        (b"\xef\xbb\xbfa\n", b"x\ny", b"\nb\n"),
        (b"a\r\nb\n", b"x\ny", b"\nc\r\n"),
        (b"a\nb\n", b"x\r\ny", b"\r\nc\n\r\r\n"),
        (b"a\r\n\x0c\x1b", b"x\r\ny", b""),
        ("\ufeffé\r漢\u2028".encode(), b"x\ny", "\ufeff\x85\r".encode()),
    ],
)
def test_completing_keeps_every_byte_outside_the_hole(backbone, tmp_path, monkeypatch, before, filling, after):
    run = Generator.run
    monkeypatch.setattr(Generator, "run", lambda *args: [(one, replace(two, text="x\ny")) for one, two in run(*args)])
    (tmp_path / "a.py").write_bytes(content := before + b"<hole>" + after)
    for source in (["--file", str(tmp_path / "a.py")], ["-"]):
        words = ["generate", *source, "length=2", "--complete", "--backbone", backbone.name]
        printed = CliRunner(charset="ascii").invoke(app, words, input=content, catch_exceptions=False)
        assert printed.stdout_bytes == before + filling + after


def test_a_prompt_that_looks_like_a_setting_has_an_option(generate):
    for typed in ("length=6", "steps=many"):
        with pytest.raises(InputError, match=f"--prompt '{typed}'"):
            CliRunner().invoke(app, ["generate", typed], catch_exceptions=False)
        assert generate("--prompt", typed) == generate("-", input=typed)
    with pytest.raises(InputError, match="only one of"):
        generate("a", "--prompt", "b")


def test_a_rows_system_prompt_and_constraints_reach_the_model(generate, tmp_path):
    chat = [{"role": "system", "content": "while n"}, {"role": "user", "content": "def add"}]

    def reply(*options, **row):
        (tmp_path / "in.jsonl").write_text(json.dumps(row))
        return generate("--input", tmp_path / "in.jsonl", *options)

    wanted = reply(messages=chat)
    assert wanted != reply(prompt="def add") == reply(prompt="def add", system="")
    assert wanted == reply(prompt="def add", system="while n") == reply(messages=chat[1:], system_prompt="while n")
    assert wanted == reply("--system", "while n", messages=chat, system="while n")
    with pytest.raises(InputError, match="'for x' is given as another"):
        reply("--system", "for x", prompt="def add", system="while n")
    assert reply(prompt="def add", constraints=["max words 3"]) == reply(prompt="def add\nWrite at most 3 words.")
    assert reply(prompt="a<hole>", constraints="max words 3") == reply(prompt="Write at most 3 words.\na<hole>")


def test_a_second_job_on_the_same_output_is_refused(generate, rows, tmp_path, monkeypatch):
    out, run = tmp_path / "out.jsonl", Generator.run
    (tmp_path / "link.jsonl").symlink_to(out)

    def run_beside_another(*args):
        for name in (out, tmp_path / "link.jsonl"):
            with pytest.raises(InputError, match="Another process is writing"):
                generate("--input", rows, "--out", name)
        return run(*args)

    monkeypatch.setattr(Generator, "run", run_beside_another)
    generate("--input", rows, "--batch-size", 3, "--out", out)
    assert len(out.read_text().splitlines()) == len(ROWS)
    assert {path.name for path in tmp_path.iterdir()} == {"in.jsonl", "out.jsonl", "link.jsonl"}


def test_a_policy_gets_the_revision_that_it_was_trained_on(model_folder, hub, tmp_path):
    hub("org/tiny", model_folder("modernbert"), "a" * 40)
    Policy.from_model(model_folder("llama"), load_backbone("org/tiny"), Decoding(length=6)).save(tmp_path / "policy")
    words = ["generate", "def add", "--policy", str(tmp_path / "policy")]
    wanted = CliRunner().invoke(app, words, catch_exceptions=False).stdout
    hub("org/tiny", model_folder("bert"), "b" * 40)
    assert CliRunner().invoke(app, words, catch_exceptions=False).stdout == wanted
    assert CliRunner().invoke(app, [*words, "--backbone", model_folder("bert")]).stdout != wanted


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


def test_a_file_that_a_release_left_unfinished_resumes(rows, tmp_path):
    out, run = tmp_path / "out.jsonl", Path(__file__).parents[1] / "stored/v1"
    saved = "".join(json.dumps({"key": key, "text": "kept"}) + "\n" for key in KEYS_OF_A_RELEASE)
    out.write_text(saved)
    words = ["generate", "--input", rows, "--backbone", run / "backbone", "length=4", "--out", out]
    CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert out.read_text().startswith(saved) and len(out.read_text().splitlines()) == len(ROWS)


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
        ({"prompt": "a", "anchor": "x"}, "go in `anchors`"),
        ({"prompt": "a", "length": 3}, "Only a hole"),
        ({"prompt": "a<hole>", "system": "Be brief."}, "no system prompt"),
        ({"prompt": "a<hole>", "length": [4, 2]}, "shortest, longest"),
    ],
)
def test_a_bad_line_is_named_before_any_weights_load(generate, rows, no_weights, row, message):
    rows.write_text(rows.read_text() + "\n" + json.dumps(row))
    with pytest.raises(InputError, match=f"line 6: .*{message}"):
        generate("--input", rows)
