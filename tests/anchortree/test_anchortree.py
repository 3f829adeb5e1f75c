import gzip
import io
import json
import keyword
import random
import tokenize

import pytest
from tree_sitter import Parser
from typer.testing import CliRunner

from anchordlm import Hole, InputError, Task
from anchordlm.anchortree import MAX_CHARACTERS, _grammar, in_context, leaves, token_weights, weight
from anchordlm.backbones.spec import describe
from anchordlm.cli import app

CODE = """def größe(items):  # for while é
    note = "if é \\n else"
    for item in items:
        if item is not None:
            return f"{item!r} and"
"""
SAMPLES = {
    "javascript": "function f(a) { /* for */ if (a.b) { return 'while' + this + `${c} do` } }",
    "cpp": "int f(int a) { /* for */ if (a.b) { return \"while\" + this + c + 'd'; } }",
    "java": 'class K { void f(int a) { /* for */ if (a.b) { return "while" + this + c; } } }',
    "go": 'func f(a int) { /* for */ if a.b { return "while" + c + nil } }',
    "rust": 'fn f(mut a: i32) { /* for */ if a.b { return "while" + self + c; } }',
}


def weighed(text, language="python", decay=0.5):
    return [(text[leaf.start : leaf.end], weight(leaf, decay)) for leaf in leaves(text, language)]


def anchors(text, language="python"):
    return [word for word, value in weighed(text, language) if value]


def references(public_data, name):
    with gzip.open(public_data / f"humaneval_x/humaneval_{name}.jsonl.gz", "rt") as lines:
        return [record["prompt"] + record["canonical_solution"] for record in map(json.loads, lines)]


def test_weights_by_hand():
    assert weighed("if a:\n  return b + 1", decay=1) == [
        *[("if", 1), ("a", 1), (":", 0)],
        *[("return", 1 / 3), ("b", 1 / 4), ("+", 0), ("1", 0)],  # under if, block, return and the sum
    ]
    assert " ".join(anchors(CODE)) == "def größe items note for item in items if item is not None return item"


def test_anchors_are_the_names_that_pythons_tokenizer_finds(public_data):
    for code in references(public_data, "python"):
        if 'f"' not in code and "f'" not in code:
            names = [each.string for each in tokenize.generate_tokens(io.StringIO(code).readline) if each.type == 1]
            assert anchors(code) == names
            keywords = [code[leaf.start : leaf.end] for leaf in leaves(code, "python") if leaf.kind == "keyword"]
            assert keywords == list(filter(keyword.iskeyword, names))


@pytest.mark.parametrize(
    ("language", "expected"),
    [
        ("javascript", "function f a if a b return this c"),
        ("cpp", "int f int a if a b return this c"),
        ("java", "class K void f int a if a b return this c"),
        ("go", "func f a int if a b return c nil"),
        ("rust", "fn f mut a i32 if a b return self c"),
    ],
)
def test_the_other_languages(language, expected):
    assert " ".join(anchors(SAMPLES[language], language)) == expected


@pytest.mark.parametrize("name", ["python", "js", "cpp", "java", "go", "rust"])
def test_no_word_outweighs_a_word_of_a_node_above_it(public_data, name):
    language = name.replace("js", "javascript")
    for code in filter(str.isascii, references(public_data, name)[::8]):
        weights = {leaf.start: weight(leaf, 0.5) for leaf in leaves(code, language) if leaf.is_anchor}
        assert weights
        stack = [(Parser(_grammar(language)).parse(code.encode()).root_node, 1.0)]
        while stack:
            node, ceiling = stack.pop()
            own = [
                weights[each.start_byte] for each in node.children if not each.children and each.start_byte in weights
            ]
            assert all(0 < each <= ceiling for each in own)
            stack += [(each, min([ceiling, *own])) for each in node.children]


@pytest.mark.parametrize("saved", [CODE.replace("\n", "\r\n"), CODE.replace("\n", "\r"), CODE.replace("    ", "\t")])
def test_line_endings_and_tabs_change_nothing(saved):
    assert weighed(saved) == weighed(CODE)


@pytest.mark.parametrize("language", ["python", "javascript", "go", "markdown"])
def test_only_fenced_code_counts_in_a_reply(language):
    reply = (
        f"Here's é, for you:\n```Python\n{CODE}```\nRun it if you like:\n```bash\nfor x in y\n```\n~~~rs\nfn g() {{}}"
    )
    assert anchors(reply, language) == anchors(reply.replace("\n", "\r\n"), language) == [*anchors(CODE), "fn", "g"]
    assert weighed(reply, language)[: len(weighed(CODE))] == weighed(CODE)


@pytest.mark.parametrize(
    "reply",
    [
        "g(x)\n```\nThis works for all input.",
        "Here it is: ```python\ng(x)\n```\nThis works for all input.",
        "Sure\n```\ng(x)",
        'g(x)\n"""\n~~~~~\n',
    ],
)
def test_a_stray_fence_leaves_the_code_its_weights(reply):
    assert anchors(reply) == ["g", "x"]


def test_a_fence_in_a_docstring_is_text():
    assert anchors('def f():\n    """\n    ```python\n    g(x)\n    ```\n    """\n') == ["def", "f"]
    assert anchors("Use for and while.", "markdown") == []


def test_any_text_has_ordered_leaves():
    assert {"def", "f", "a", "return"} <= set(anchors("def f(a:\n    return a +"))
    rng = random.Random(0)
    pieces = [*CODE.split(" "), *SAMPLES["rust"].split(), "\U0001f600", "\ud800", "\0", "```", "\r", "\n", " ", "'"]
    for _ in range(300):
        text = "".join(rng.choices(pieces, k=rng.randint(0, 30)))
        found = leaves(text, rng.choice(["python", *SAMPLES]))
        bounds = [0, *(bound for leaf in found for bound in leaf[:2]), len(text)]
        assert bounds == sorted(bounds)
        assert all(leaf.start < leaf.end for leaf in found)


def test_deep_nesting_keeps_a_positive_weight_or_is_refused():
    assert 0 < dict(weighed("x = " + "(" * 20_000 + "deep" + ")" * 20_000, decay=4))["deep"] < 1e-17

    def nested(levels):
        return "".join(" " * level + "if a:\n" for level in range(levels)) + " " * levels + 'f"{x}"\n'

    assert len(anchors(nested(290))) == 2 * 290 + 1
    with pytest.raises(InputError, match="too deep"):
        leaves(nested(600), "python")
    with pytest.raises(InputError, match="too many to parse"):
        leaves("x" * (MAX_CHARACTERS + 1), "python")
    assert token_weights(nested(600), "python", [(0, 2)], 0.5) == [0]
    assert anchors("def f():\n" + "  # for\n\n" * 5000 + "  pass\n") == ["def", "f", "pass"]


@pytest.mark.parametrize("model", ["bytes", pytest.param("answerdotai/ModernBERT-base", marks=pytest.mark.hub)])
def test_every_piece_of_a_name_has_its_weight(model_folder, model):
    codec = describe(model_folder("bert") if model == "bytes" else model).codec
    ids, offsets = codec.encode_with_offsets(CODE)
    weights = token_weights(CODE, "python", offsets, 0.5)
    assert ids == codec.encode(CODE)
    for value in set(weights) - {0}:
        spelled = codec.decode([token for token, each in zip(ids, weights, strict=True) if each == value])
        assert "".join(spelled.split()) == "".join(word for word, each in weighed(CODE) if each == value)


def test_a_line_is_weighed_where_it_stands():
    task = Task("t", "p", hole=Hole("def f():\n  if a:\n", "\n"))
    assert token_weights(*in_context(task, "    return b", [(4, 10), (10, 12)]), 1) == [1 / 5, 1 / 5]


def test_the_command(tmp_path):
    def run(name, content, *more):
        (tmp_path / name).write_bytes(content)
        return CliRunner().invoke(app, ["anchortree", str(tmp_path / name), *more], catch_exceptions=False).stdout

    text = CODE.replace("\n", "\r\n")
    lines = list(map(json.loads, run("A.PY", b"\xef\xbb\xbf" + text.encode(), "--json").splitlines()))
    assert [(line["text"], line["weight"]) for line in lines] == weighed(CODE)
    assert all(text[line["start"] : line["end"]] == line["text"] for line in lines)
    assert run("a.rs", b"fn f() {} // [red]\x1b") == "fn[1.00] f[1.00]() {} // [red]\\x1b\n"
    for name, content, message in [("a.py", b"\xff", "UTF-8"), ("a.rb", b"", "--language")]:
        with pytest.raises(InputError, match=message):
            run(name, content)


@pytest.mark.parametrize(("language", "line"), [("cpp", "int x; /* note"), ("java", "a < b <")])
def test_code_that_would_take_quadratic_time_is_refused(language, line, monkeypatch):
    assert len(leaves("int x; /* note */\n" * 2000, language)) == 4 * 2000
    monkeypatch.setattr("anchordlm.anchortree._BASE_SECONDS", 0)
    with pytest.raises(InputError, match="too many unclosed"):
        leaves(f"{line}\n" * 20000, language)
