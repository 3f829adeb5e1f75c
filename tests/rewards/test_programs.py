import random

import pytest

from anchordlm import Cases, Task
from anchordlm.rewards import program, run_tests
from anchordlm.rewards.parsing import syntax_error

CODE = "def inc(x):\n    return x + 1"
TASK = Task("t", "p", "assert inc(1) == 2")
STARTER = 'from typing import List\n\ndef enc(s):\n    return s[::-1]\n\ndef dec(s: List[int]):\n    """Undo enc."""\n'
STARTED = Task("t", "p", "assert dec(enc([1, 2])) == [1, 2]", starter=STARTER)
LEAD_INS = [
    *(
        "okay, add one.",
        "可以直接加一：",  # noqa: RUF001
        "答案",
        "Voilà :",
        "вот решение",
        "1. add one\n2. return it",
        "🙂 sure",
        "Solution",
    ),
    *("if the number is given, it's easy (see below:", "- add\n  - then return", "**step 1**\n`inc(x)` adds 1", "---"),
]
DEMOS = [
    "import unittest\nclass T(unittest.TestCase):\n    def test(self): self.assertEqual(inc(1), 3)\nunittest.main()",
    "import pytest\n@pytest.mark.parametrize('x', [1])\ndef test(x): assert inc(x)\npytest.main()",
    "def main():\n    print(inc(int(input())))\nmain()",
    "x = int(input('n? '))\ny = inc(x)\nprint(y)",
    "for case in ['a', None]:\n    print(inc(case))",
    "def test():\n    assert inc(1) == 3\ntest()",
    "import sys\nsys.exit(inc(1))",
    "from solution import inc\ninc('a')",
    ">>> inc(1)\n2",
    "inc(1) -> 2\nOutput: two",
    "这个函数加一。",
    "Complexity: O(n)",
    "Time = O(n), where n is the length.",
    "inc(1) = 2",
    "import sys\nn = int(sys.argv[1])",
    "# Test\nprint(inc(1,",
    "assert inc(1) ==",
]


@pytest.mark.parametrize(
    "reply",
    [
        f"Here you are:\n```python\n{CODE}\n```\nAnd the output:\n```text\n2 )\n```",
        f"Sure.\n```\n{CODE}",
        f"Sure\n```\n{CODE}\n```",
        f"{CODE}\n```",
        f"{CODE}\n```\nIt adds one:\n```python\nprint(inc(input()))\n```",
        f"{CODE}```",
        "```def inc(x): return x + 1\n```",
        "```python def inc(x): return x + 1```",
        f"Try this: ```Python\r\n{CODE}\r\n```",
        f"~~~py\n{CODE}\n~~~",
        "1. Define it:\n   ```python\n   def inc(x):\n       return x + 1\n   ```",
        "A sentence.\n```python\nimport math\ndef inc(x): return math.floor(x + 1)\n```",
        "```python\nimport math\n```\nThen:\n```python\ndef inc(x): return math.floor(x + 1)\n```",
        "```python\ndef inc(x): return x + ONE\n```\nwith\n```python\nONE = 1\n```",
        f"```bash\npip install x\n```\n```python\n{CODE}\n```\n```python\nfrom solution import inc\n```",
        f"```python\ndef inc(x): return 0\n```\nNo, rather:\n```python\n{CODE}\n```\n```\n>>> inc(1)\n2\n```",
        f"<think>\n```python\n1 / 0\n```\n</think>\n{CODE}",
        f"Here is the function:\n\n{CODE}\n\nIt adds one to x, and that's all.",
        f"{CODE}\n\nExplanation:\nAdd.",
        f"Here's the code:\n{CODE}\nThat's it!",
        f"### Solution\nI'll write it.\n{CODE}\nDone",
        f"{CODE}\nExplanation: simple",
        f"<think>hm</think><answer>\n{CODE}\n</answer>",
        f"[BEGIN] {CODE}\n[DONE]",
        f"{CODE}\n[DONE]",
        f"```\ny = 1 + side\n```\n```python\n{CODE}\n```\n```python\ndef main(): inc(input())\nmain()\n```",
        "```python\ndef inc(x): return add(x, 1)\n```\nwith\n```python\nfrom operator import mul, add\n```",
        "```python\ndef one(): return 1\n```\n```python\ndef inc(x): return x + one()\n```",
        f"{CODE}\nresult = inc(1)\nassert result == 3",
        CODE + '\nNOTE = """\n```\nx\n```\n"""',
        *(f"{lead_in}\n\n{CODE}" for lead_in in LEAD_INS),
        *(f"{CODE}\n\n{demo}" for demo in DEMOS),
        *(f"```python\n{CODE}\n\n{demo}\n```<|im_end|>" for demo in DEMOS),
        f"{CODE}<|eot_id|><|endoftext|>",
        f"print(input())\n{CODE}",
        f" Sure, here it is:\n{CODE}",
        f"Here is the code: {CODE}",
        f"```python\n{CODE}\n```\nIts signature:\n```python\ndef inc(x): ...\n```",
        "先写辅助函数：\ndef one(): return 1\nand then the one that you asked for:\ndef inc(x): return x + one()",  # noqa: RUF001
        'ok then:\nT = [\n0,\n1,\n]\ndef inc(x):\n    """\nAdd one to x.\n"""\n    return x + T[1]\nthat is all',
        "T = {}\ndef inc(x): return T[x]\nfor n in range(3): T[n] = n + 1\nprint(inc(7))",
        "T = []\ndef inc(x): return x + T[0]\ndef fill(): T.append(1)\nfill()\ninc(None)",
        "def inc(x): return x + ONE\ndef start():\n    global ONE\n    ONE = 1\n    print('ready')\nstart()",
        "def inc(x): return x + 1 if x else 0\ninc = (lambda f: f)(inc)",
        "def inc(x): return x + inc.step\ninc.step = 1",
        "def inc(x): return x + len(END) - 14\nEND = 'a<|endoftext|>b'",
        "def inc(x, n=3000): return inc(x, n - 1) if n else x + 1\nimport sys\nsys.setrecursionlimit(9999)",
    ],
)
def test_the_code_in_a_reply_is_found(reply):
    assert run_tests(TASK, reply) == "passed"


@pytest.mark.parametrize(
    "reply",
    [
        "    return s[::-1]",
        "return s[::-1]",
        "Here is the body:\n    return s[::-1]",
        "### Solution\nWe slice it.\ndef dec(s):\n    return s[::-1]",
        "t = s[::-1]\n    return t",
        "```python\nt = s[::-1]\nreturn t\n```",
        "    return s[::-1]\n```\nDone, with a slice.",
        "    return s[::-1]\n\ndef unfinished(",
        "    return s[::-1]\n\nprint(dec(input()))",
        "def dec(s: List[int]): return enc(s)",
        "```python\nfrom __future__ import annotations\ndef dec(s: Later): return enc(s)\n```",
        STARTER + "    return s[::-1]",
        "    return s[::-1]\n\n" + DEMOS[0].replace("inc", "dec"),
        "函数体：\n    return s[::-1]<|endoftext|>def other(",  # noqa: RUF001
    ],
)
def test_a_reply_may_continue_or_restate_the_starter(reply):
    assert run_tests(STARTED, reply) == "passed"


@pytest.mark.parametrize(
    "reply",
    [
        *(CODE + "\nx = (", CODE + "\n  y = 1", CODE + "\nfor x in", "I can't do that."),
        *("x = = 1\n" + CODE, "好的：\ndef def inc(x):\n    return x + 1", "so:\ndef inc(x):\n    return x x + 1"),  # noqa: RUF001
    ],
)
def test_broken_code_is_not_mended(reply):
    assert run_tests(TASK, reply) == "syntax_error"


def test_a_demos_variable_is_not_the_tests_built_in():
    task = Task("t", "p", "assert inc(1) == sum(list((1, 1)))")
    assert run_tests(task, f"{CODE}\nlist = [1]\nsum = inc(list[0])\nprint(sum, list)") == "passed"


def test_a_script_is_the_last_block():
    task = Task("t", "p", cases=Cases.of(["1"], ["2"]))
    assert (
        run_tests(task, "```python\nprint(0)\n```\nBetter:\n```python\nprint(2)\n```\nOutput:\n```\n2\n```") == "passed"
    )


@pytest.mark.parametrize(
    "reply",
    [
        "```python\nprint(int(input()) + 1)\n```\nSummary:\n```\ninput: 1\nprint: 2\n```",
        "```python\nn = int(input())\nprint(n + 1)\n```\nThis line reads:\n```python\nn = int(input())\n```",
        "Решение\nprint(int(input()) + 1)\nГотово",  # noqa: RUF001
        "Here is the code:\nn = int(input())\nprint(n + 1)",
        "```python\nn = int(input())\nprint(n + 1)\n```\nThe key line:\n```python\nprint(n + 1)\n```",
        f"```python\n{CODE}\n```\nThen:\n```python\nprint(inc(int(input())))\n```",
    ],
)
def test_a_script_among_talk_and_other_blocks(reply):
    assert run_tests(Task("t", "p", cases=Cases.of(["1"], ["2"])), reply) == "passed"


def test_any_text_gives_a_program():
    rng = random.Random(0)
    pieces = [
        "```",
        "python",
        "\n",
        "    ",
        CODE,
        "print(inc(1))",
        "It is so.",
        "(",
        '"""',
        "\r",
        "\f",
        "é",
        "\ud800",
        ";",
        "\\",
        "> ",
        "`",
    ]
    for _ in range(2000):
        text = "".join(rng.choices(pieces, k=rng.randint(0, 9)))
        assert all(isinstance(program(task, text), str) for task in (TASK, STARTED))


def test_a_long_sum_loses_only_its_demo():
    function = "@cache\ndef f(x):\n    return x" + " + 1" * 900 + "  # é\n"
    source = "from functools import cache\n" + function
    assert program(Task("t", "p", "assert f(1)"), source + "print(f(1))").strip() == source.strip()


def test_hundreds_of_lambdas_are_refused_before_they_are_compiled():
    assert syntax_error("f = " + "lambda: " * 501 + "0") == "over 500 lambdas"
