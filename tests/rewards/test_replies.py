"""Which part of a reply is run. Each reply is tried with a right answer in its place, and with a wrong one."""

import textwrap

import pytest

from anchordlm import Cases, Hole, Task
from anchordlm.rewards import program, run_all, run_tests
from anchordlm.rewards.replies import code_blocks, without_end_tokens, without_thinking
from anchordlm.rewards.verifiers import extract_patch

TASK = Task("t", "p", "assert inc(1) == 2")
STARTED = Task("t", "p", "assert inc(1) == 2", starter='import math\n\ndef inc(x):\n    """Add one."""\n')
SCRIPT = Task("t", "p", cases=Cases.of(["1"], ["2"]))
# THIS is the number that decides the verdict, and OTHER is one that must not count.
ANSWER, DRAFT = "def inc(x):\n    return x + THIS\n", "def inc(x):\n    return x + OTHER\n"
USES_STEP = "def step():\n    return OTHER\n\ndef inc(x):\n    return x + step()\n"
STEP = "def step():\n    return THIS\n"


def fenced(*codes):
    return "".join(f"Here it is:\n```python\n{code}```\n" for code in codes)


def quoted(text, marks="> "):
    return textwrap.indent(text, marks, lambda _: True)


def statuses(task, reply):
    texts = [reply.replace("THIS", this).replace("OTHER", other) for this, other in ("15", "51")]
    return run_all([task] * 2, texts)


REPLIES = {
    "quote": quoted(fenced(ANSWER)),
    "quote without spaces": quoted(fenced(ANSWER), ">"),
    "quote in a quote": quoted(fenced(ANSWER), "> > "),
    "quote in a list": "1. Like so:\n" + quoted(fenced(ANSWER), "   > "),
    "quote without a fence": "Use this:\n\n" + quoted("def inc(x):\n    y = x\n\n    return y + THIS\n") + "\nDone.",
    "quote of the first line only": f"> ```python\n{ANSWER}```\nThat is all.",
    "bullet": "- ```python\n" + quoted(ANSWER + "```\n", "  "),
    "deep list": "1. a\n    - b\n" + quoted(fenced(ANSWER), " " * 8),
    "indented fences only": f"1. So:\n    ```python\n{ANSWER}    ```\n",
    "inline": "It's just `def inc(x): return x + THIS`, as `inc(1)` shows.",
    "inline in parts": "With `import math`, `def up(x): return math.ceil(x)` and `def inc(x): return up(x + THIS)`.",
    "html": f'<pre><code class="language-python">{ANSWER}</code></pre>',
    "helper corrected from a table": fenced(USES_STEP, "T = []\nfor n in (THIS,): T.append(n)\nstep = lambda: T[0]\n"),
    "helper corrected by an earlier one": fenced(USES_STEP, "def one(): return THIS\n", "def step(): return one()\n"),
    "typed constant corrected": fenced("k: int = OTHER\ndef inc(x): return x + k\n", "k: int = THIS\n"),
    "channels without their tokens": f"analysis{fenced(DRAFT)}assistantfinal{ANSWER}",
    "inline lambda": "Use ``inc = lambda x: x + THIS``.",
    "inline over two lines": f"The function is `{ANSWER.strip()}` and no more.",
    "inline after a fenced demo": "Use `def inc(x): return x + THIS`:\n```python\nprint(inc(1))\n```",
    "inline mention": "Not `def inc(x): return x + OTHER`.\n" + fenced(ANSWER),
    "bare code, then a fenced demo": f"{ANSWER}\nFor example:\n```python\nprint(inc(1))\n```",
    "cut off": fenced(ANSWER) + f"Or:\n```python\n{DRAFT}",
    "cut off within a line": fenced(ANSWER) + "Or:\n```python\ndef inc(x):\n    return x + OTHER + (",
    "cut off within a docstring": fenced(ANSWER) + 'Or:\n```python\ndef inc(x):\n    """Add',
    "cut off in a quote": quoted(fenced(ANSWER) + f"Or:\n```python\n{DRAFT}"),
    "cut off after tildes": f"~~~python\n{ANSWER}~~~\nOr:\n~~~python\n{DRAFT}",
    "cut off in tags": f"<code>\n{ANSWER}</code>\nOr:\n<code>\n{DRAFT}",
    "cut off helper": fenced(STEP + "def inc(x): return x + step()\n") + "```python\ndef step():\n    return OTHER",
    "closed before talk": f"```python\n{ANSWER}``` Or else:\n```python\n{DRAFT}",
    "closed before a tag": f"<answer>```python\n{ANSWER}```</answer>\n```python\n{DRAFT}",
    "open after a signature": fenced('import os\ndef inc(x):\n    """Add one."""\n') + f"```python\n{ANSWER}",
    "open after a demo": fenced("assert inc(1) == 2\n") + f"```python\n{ANSWER}",
    "open helper": fenced("def inc(x):\n    return x + step()\n") + f"with\n```python\n{STEP}",
    "function corrected": fenced(DRAFT, ANSWER),
    "function restored": fenced(ANSWER, DRAFT, ANSWER),
    "helper corrected": fenced(USES_STEP, STEP),
    "helper corrected twice": fenced(USES_STEP, STEP.replace("THIS", "OTHER"), STEP),
    "helper corrected with a demo": fenced(USES_STEP, STEP + "print(step(), inc(int(input())))\n"),
    "helper corrected with an import": fenced(USES_STEP, "from math import floor\ndef step(): return floor(THIS)\n"),
    "helper corrected by another": fenced(USES_STEP, "def one(): return THIS\ndef step(): return one()\n"),
    "helper corrected in between": fenced(USES_STEP, STEP, "def inc(x):\n    return step() + x\n"),
    "helper corrected without fences": f"{USES_STEP}\nThat helper is wrong, so use this:\n\n{STEP}",
    "helper that fills a table": fenced("def step(): return OTHER\nT = [step()]\ndef inc(x): return x + T[0]\n", STEP),
    "helper as a signature": fenced(STEP + "def inc(x): return x + step()\n", "def step(): ...\n"),
    "class corrected": fenced("class S: n = OTHER\ndef inc(x): return x + S.n\n", "class S:\n    n = THIS\n"),
    "constant corrected": fenced("STEP = OTHER\ndef inc(x): return x + STEP\n", "STEP = int(THIS)\n"),
    "variable corrected": fenced("steps = [OTHER]\ndef inc(x): return x + steps[0]\n", "steps = [THIS]\n"),
    "line explained": fenced("ts = {}\nts[1] = THIS\ndef inc(x): return x + ts[x]\n", "ts = {}\n"),
    "docstring left open": fenced('def inc(x):\n    """Add.\n', 'def inc(x):\n    """\n    """\n    return x + THIS\n'),
    "thinking that leaves a fence open": f"<think>\n```python\n{DRAFT}</think>\n" + fenced(ANSWER),
    "thinking mentioned": fenced(ANSWER) + "It needs no `</think>` tag.",
    "thinking with quotes": f"<think>It's the user's \"inc\".\n{fenced(DRAFT)}</think>It's:\n{ANSWER}",
    "channels": f"<|channel|>analysis<|message|>{fenced(DRAFT)}<|end|><|start|>assistant<|channel|>final<|message|>"
    f"{ANSWER}<|return|>{fenced(DRAFT)}",
    "thought channel": f"<|channel>thought\n{fenced(DRAFT)}<channel|>{ANSWER}<turn|>",
    "end token after a comment": f"So:\n{ANSWER.strip()}  # done<|im_end|>\n{DRAFT}",
    "attributes": f'```python title="inc.py"\n{ANSWER}```',
    "markdown in markdown": f"````markdown\n{fenced(ANSWER)}````",
}


@pytest.mark.parametrize("task", [TASK, STARTED], ids=["plain", "starter"])
@pytest.mark.parametrize("name", REPLIES)
def test_the_intended_code_decides(task, name):
    assert statuses(task, REPLIES[name]) == ["passed", "wrong_answer"]


@pytest.mark.parametrize(
    "reply",
    [
        "Use `len`? No: `return x + THIS` will do.",
        quoted(fenced("    return x + THIS\n")),
        fenced("    return x + THIS\n") + f"Or:\n```python\n{DRAFT}",
        fenced("from math import floor\n", "    return floor(x + THIS)\n"),
        fenced("    return x + step()\n\ndef step():\n    return OTHER\n", STEP),
        fenced(STEP, "return x + step()\n"),
    ],
    ids=range(6),
)
def test_a_body_alone_follows_the_same_rules(reply):
    assert statuses(STARTED, reply) == ["passed", "wrong_answer"]


@pytest.mark.parametrize(
    "reply",
    [
        fenced("print(int(input()) + THIS)\n") + "Or:\n```python\nprint(int(input()) + OTHER)\n",
        fenced("n = int(input())\n") + "In full:\n```python\nprint(int(input()) + THIS)\n",
        fenced(USES_STEP + "print(inc(int(input())))\n", STEP),
        fenced("MOD = OTHER\nprint(int(input()) + MOD)\n", "MOD = THIS\n"),
        fenced("xs = [int(x) for x in input().split()]\nprint(xs[0] + THIS)\n", "xs = [7]\n"),
        fenced("n = THIS\nfor x in input(): n += int(x)\nprint(n)\n", "n = 0\nfor x in xs: n += x\n"),
        quoted(fenced("print(int(input()) + THIS)\n")),
        "Run `print(int(input()) + THIS)`.",
    ],
    ids=range(8),
)
def test_a_script_follows_the_same_rules(reply):
    assert statuses(SCRIPT, reply) == ["passed", "wrong_answer"]


@pytest.mark.parametrize(
    "markup", ["```", "```python", "~~~", "</think>", "<code>", "</answer>", "[DONE]", "<|im_end|>"]
)
@pytest.mark.parametrize(
    "code",
    [
        "def f():\n    return 'a MARK b'\n",
        'def f():\n    return r"MARK"\n',
        'def f():\n    """Like:\n\n    MARK\n    f()\n    MARK\n    """\n    return 1\n',
        "def f():\n    return '''\nMARK\ntext\nMARK\n'''\n",
        "def f():\n    # it strips MARK\n    return 1  # or MARK...MARK\n",
        "def f():\n    ##if a < b, cut atMARK\n    return 1\n",
        "# drop 'MARK'\ndef f():\n    return 'a' in '''\nMARK\n'''\n",
    ],
    ids=range(7),
)
def test_markup_inside_code_stays_code(markup, code):
    code = code.replace("MARK", markup)
    forms = [fenced(code), f"<think>Easy.</think><answer>\n{code}</answer>", f"Sure:\n{code}Done.<|im_end|>"]
    for reply in (*forms, quoted(fenced(code)), f"~~~\n{code}~~~", f"{code}```\nThat is all."):
        assert program(Task("t", "p", "assert f()"), reply).strip() == code.strip(), reply


@pytest.mark.parametrize(
    "code", ["/// ```\n/// f();\n/// ```\nfn f() {}\n", "/**\n * ```\n * f();\n * ```\n */\nint f() {}\n"]
)
def test_a_fence_in_another_languages_comment_stays_code(code):
    assert code_blocks(f"```c\n{code}```\nDone.") == [(code, True)]


@pytest.mark.parametrize(
    "token",
    ["<EOT>", "<|fim_pad|>", "<|file_sep|>", "<file_sep>", "<|file_separator|>", "<|return|>", "<|end|>", "<|eom_id|>"],
)
def test_a_fill_ends_at_its_end_token(token):
    task = Task("t", "p", "assert inc(1) == 2", hole=Hole("def inc(x):\n    return ", "\n"))
    assert statuses(task, f"x + THIS{token}other.py\n{DRAFT}") == ["passed", "wrong_answer"]
    assert run_tests(task, f"x + len('{token}'[0])") == "passed"


def test_a_fill_may_start_inside_a_string_and_code_llamas_space_is_no_indent():
    task = Task("t", "p", "assert f()", hole=Hole('def f():\n    """', "    return y\n"))
    fill = '\n    Doc.\n    """\n    y = 1\n'
    for rest in (" <EOT>", '<|endoftext|>def g():\n    """\n    """'):
        assert program(task, fill + rest) == task.hole.prefix + fill + task.hole.suffix


@pytest.mark.parametrize("answer", ["#### 18 ", "# Answer\nIt's 18", "18 // 1 = 18 ", "f'(x) = 18", 'It is 18"'])
def test_maths_is_not_taken_for_a_string_or_a_comment(answer):
    assert without_thinking(without_end_tokens(f"{answer}</think>{answer}<|im_end|>It's 5.")) == answer


GO = "func one() int {\n\treturn %d\n}\n"
USES_ONE = "func F() int {\n\treturn one()\n}\n"


@pytest.mark.parametrize(
    "reply",
    [
        f"```go\n{GO % 0}{USES_ONE}```\nIt should be:\n```go\n{GO % 1}```",
        f"```go\n{GO % 0}```\nor rather\n```go\n{GO % 1}```\nand\n```go\n{USES_ONE}```",
        f"```go\n{GO % 1}{USES_ONE}```\nOr:\n```go\nfunc F() int {{\n\treturn 0\n",
        quoted(f"```go\n{GO % 1}{USES_ONE}```\n"),
    ],
    ids=range(4),
)
def test_other_languages_follow_the_same_rules(reply):
    task = Task("t", "p", language="go", starter="func F() int {\n")
    assert program(task, reply).split() == (GO % 1 + USES_ONE).split()


def diff(path, line, new, git=True):
    header = f"diff --git a/{path} b/{path}\n" if git else ""
    return f"{header}--- a/{path}\n+++ b/{path}\n@@ -{line},2 +{line},2 @@\n ```\n-old\n+{new}\n"


@pytest.mark.parametrize("git", [True, False])
def test_a_replys_diffs_make_one_patch(git):
    first, fixed, lower = diff("a.md", 1, "x", git), diff("a.md", 2, "```python", git), diff("a.md", 9, "y", git)
    other = diff("b.md", 1, "</think>\r", git)

    def patch(*diffs):
        return extract_patch("".join(f"Then:\n```diff\n{each}```\n" for each in diffs))

    assert patch(first, other, lower) == first + other + lower
    assert patch(first + other, fixed) == other + fixed
    assert extract_patch(f"```diff\n{first}```\nOr:\n```diff\n{fixed[:-5]}") == first
