"""A final answer is one whole value, in any script and markup. A part of it never passes."""

# ruff: noqa: RUF001
import gzip
import json
import random

import pytest

from anchordlm import Task, load_env
from anchordlm.rewards import run_all

# As written: the value that it is, and its parts.
VALUES = {
    "18": ("18", ["8", "-18"]),
    "$1,250.50": ("1250.5", ["250.5", "50", "1250"]),
    "1 250": ("1250", ["250", "1"]),
    "3,5": ("3.5", ["5", "3", "35"]),
    "0,125": ("0.125", ["125"]),
    "1.250,5": ("1250.5", ["5", "1.25"]),
    "-8": ("-8", ["8"]),
    "–8": ("-8", ["8"]),
    "−$8": ("-8", ["8"]),
    "negative 8": ("-8", ["8"]),
    "minus 2.5": ("-2.5", ["2.5"]),
    "8 degrees below zero": ("-8", ["8"]),
    "±3": (r"\pm 3", ["3", "-3"]),
    "3½": ("3.5", ["3", "0.5", "2", "15.5"]),
    "3 ½": ("7/2", ["3", "1/2"]),
    "⅔": (r"\frac{2}{3}", ["2", "3"]),
    "3 and a half": ("3.5", ["3"]),
    "2 1/2": ("2.5", ["2", "0.5"]),
    "2 thirds": ("2/3", ["2"]),
    r"\frac{3}{4}": ("0.75", ["3", "4"]),
    "5*sqrt(3)": (r"5\sqrt{3}", ["3", "5", r"\sqrt{3}"]),
    "sqrt(2)/2": (r"\frac{\sqrt{2}}{2}", ["2", "1"]),
    "(1+sqrt(5))/2": (r"\frac{1+\sqrt5}{2}", ["2", "5"]),
    "2√5": (r"\sqrt{20}", ["2", "5"]),
    "the square root of 7": (r"\sqrt{7}", ["7"]),
    "pi/2": (r"\frac{\pi}{2}", ["2", r"\pi"]),
    "4π": (r"4\pi", ["4"]),
    "4 pi": (r"4\pi", ["4"]),
    "ln(3)": (r"\ln 3", ["3"]),
    "2^10": ("1024", ["10", "2", "0"]),
    "2**5": ("32", ["5", "2", "25"]),
    "10⁻³": ("0.001", ["10", "3", "-3"]),
    "5 squared": ("25", ["5"]),
    "1.5e3": ("1500", ["1.5", "3"]),
    "3 × 10^4": ("30000", ["3", "4", "10000"]),
    "3 million": ("3000000", ["3"]),
    "18k": ("18000", ["18"]),
    "3x + 2": ("2+3x", ["2", "3"]),
    "2 + 3i": ("3i+2", ["3", "2"]),
    "(3, 4)": ("(3,4)", ["4", "3"]),
    "4:30": ("4:30", ["30", "4"]),
    "15 cm²": ("15", ["2"]),
    "12 cm": ("12", [r"12\text{ m}"]),
    "500m": ("500", ["5"]),
    "25%": ("25", ["0.25"]),
    "１８": ("18", ["8"]),
    "١٨": ("18", ["8"]),
    "१८": ("18", ["1"]),
    "负8": ("-8", ["8"]),
    "минус 8": ("-8", ["8"]),
    "18万": ("180000", ["18"]),
    "3分之2": ("2/3", ["2", "3"]),
    "3 point 5": ("3.5", ["3", "5"]),
    "3百": ("300", ["3"]),
    "3 с половиной": ("3.5", ["3"]),
    "5 root 3": (r"5\sqrt{3}", ["5", "3"]),
    "2 * math.sqrt(3)": (r"2\sqrt{3}", ["2", "3"]),
    "3 Billion": ("3000000000", ["3"]),
    "5 sixths": ("5/6", ["5"]),
    "2 hours 30 minutes": (None, ["2", "30"]),
    "3 remainder 2": (None, ["3", "2"]),
    "10 choose 3": (None, ["10", "3"]),
    "ab/3": (None, ["3"]),
    "x \\geq 3": (None, ["3"]),
    "3 lakh": ("300000", ["3"]),
    "3万5千": ("35000", ["30000", "5000"]),
    "N/3": (None, ["3"]),
    "x = 2 or x = 3": (None, ["2", "3"]),
    "17 or 18": (None, ["17", "18"]),
    "10-12": (None, ["10", "12", "-12"]),
    "3 out of 4": (None, ["3", "4"]),
    "not 18": (None, ["18"]),
}
MARKUP = ["{}", "**{}**", "*{}*", "`{}`", "__{}__", "<b>{}</b>", "{} ✅", "👉 {}", "\x1b[1m{}\x1b[0m", '"{}"']
SENTENCES = [
    *("{}", "The answer is {}.", "Final Answer: {}", "#### {}", "So we get {} in the end.", "<answer>\n{}\n</answer>"),
    *("<answer>It comes to {}.</answer>", "**Answer:** {}\n\nThat took 6 steps.", "### Final answer\n\n{}\n\nStep 6."),
    *("每天剩下9个，所以答案是{}。", "所以一共有{}。", "答えは{}です。", "정답은 {}입니다.", "Ответ: {}.", "Итого {}."),
    *("La respuesta es {}.", "الجواب: {}", "> The answer to the question is {}!"),
]
BOXES = [
    r"\boxed{{{}}}",
    "<answer>\nboxed{{{}}}\n</answer>",
    "<answer>\\boxed{{}}{}</answer>",
    "\\boxed{{{}\n</answer>",
]
OPENINGS = ["", "First, 6 * 7 = 42.\n\n", "<think>\\boxed{99}</think>\n", "Шаг 1: 40 + 2.\n"]
ENDINGS = ["", "\n", "<|eot_id|><|endoftext|>", "<|im_end|>\n<|im_start|>user\nWhat is 9 + 9?", "</s></s>", " 🎉"]


def wrapped(rng, written):
    if rng.random() < 0.2:
        body = rng.choice(BOXES).format(written)
    else:
        body = rng.choice(SENTENCES).format(rng.choice(MARKUP).format(written))
    return rng.choice(OPENINGS) + body + rng.choice(ENDINGS)


@pytest.mark.parametrize("written", VALUES)
def test_no_wrapping_changes_a_verdict(written):
    rng, (whole, parts) = random.Random(written), VALUES[written]
    pairs = [(gold, wrapped(rng, written)) for gold in filter(None, [whole, *parts]) for _ in range(20)]
    statuses = run_all([Task("t", "p", answer=gold) for gold, _ in pairs], [reply for _, reply in pairs])
    assert [
        pair for pair, status in zip(pairs, statuses, strict=True) if (status == "passed") != (pair[0] == whole)
    ] == []


@pytest.mark.parametrize(
    ("env", "record", "right", "wrong"),
    [
        ("countdown", {"nums": [12, 7, 30], "target": 25}, "30 - 12 + 7", "30 - 12 - 7"),
        ("countdown", {"nums": [12, 7, 30], "target": 6}, "(12 + 30) ÷ 7 = 6", "1 + (12 + 30) ÷ 7"),
        ("countdown", {"nums": [2, 3, 4], "target": 20}, "４ × (２ + ３)", "4 × (2 + 3)^2"),
        ("sudoku", {"puzzle": "0043341200344321"}, "2143 3412 1234 4321", "2143 3412 1234 4321 1"),
        ("sudoku", {"puzzle": "0043341200344321"}, "２１４３３４１２１２３４４３２１", "2143341212344312"),
    ],
)
def test_nor_that_of_a_puzzle(tmp_path, env, record, right, wrong):
    (tmp_path / "t.jsonl").write_text(json.dumps(record))
    rng, (task,) = random.Random(right), load_env(env, data=str(tmp_path / "t.jsonl"), train=0).test
    for written in (right, wrong):
        replies = [wrapped(rng, written) for _ in range(300)]
        statuses = run_all([task] * len(replies), replies)
        assert [
            reply for reply, status in zip(replies, statuses, strict=True) if (status == "passed") != (written == right)
        ] == []


@pytest.mark.parametrize(
    ("env", "data"),
    [("gsm8k", "gsm8k"), ("math500", "math500/test.jsonl"), ("countdown", "countdown/countdown_cd3_test.jsonl")],
)
def test_lladas_replies_that_d1_counts_right_pass(public_data, env, data):
    options = {"train": 0} if env == "countdown" else {}
    tasks = {task.task_id: task for task in load_env(env, data=str(public_data / data), **options).test}
    with gzip.open(public_data / f"llada_replies/{env}.jsonl.gz") as lines:
        right = [record for record in map(json.loads, lines) if record["d1_correct"]]
    statuses = run_all([tasks[record["task_id"]] for record in right], [record["completion"] for record in right])
    assert statuses.count("passed") >= 0.99 * len(right) > 100


@pytest.mark.parametrize(
    ("reply", "right", "wrong"),
    [
        ("#### **Step 1: Eggs**\n16-7=9\n#### 2. **Money**\n9*2=18\nShe makes 18 dollars.", "18", "2"),
        ("#### Day 1\n16-7=9\n#### Day 2\n9*2=18\nShe makes 18 dollars.", "18", "2"),
        ("A: Janet has 16 eggs. She uses 7. So she makes 9*2 = 18 dollars.", "18", "16"),
        ("Answer:\n1. Janet has 16 eggs.\n2. So she makes 18 dollars.", "18", "1"),
        ("The answer is \\boxed{18}.\n\nNote: the answer is rounded to 2 decimal places.", "18", "2"),
        ("So she makes **$18** every 2 days.", "18", "2"),
        ("So she makes 18 dollars (see step 2).", "18", "2"),
        ("**Answer:** After **3** days, she has **18** eggs.", "18", "3"),
        ("**Answer:** She earns $18 more than Tom.", "18", "19"),
        ("Answer: 18 students did not pass.", "18", "19"),
        ("The answer is 18 (9 × 2).", "18", "2"),
        ('{\n "answer": 18,\n "steps": 3\n}', "18", "3"),
        ("She makes $18 every 2 days.", "18", "2"),
        ("The answer is 18, not 16.", "18", "16"),
        ('{"answer": "18", "confidence": 0.9}', "18", "0.9"),
        ("\\boxed{18}\n\nThe answer is an integer between 1 and 100.", "18", "100"),
        ("So we get x = - 8.", "-8", "8"),
        ("So we have **3** million people.", "3000000", "3"),
        ("So we get **3**/**4**.", "0.75", "4"),
        ("She buys 12 half-gallons.", "12", "6"),
        ("The answers are 2, 3.", "2, 3", "3"),
        ("The length is **12** cm.", "12 cm", "12 m"),
        (r"\boxed{\frac{1}{3} \approx 0.33}", "1/3", "0.3"),
    ],
)
def test_which_value_of_a_reply_is_its_answer(reply, right, wrong):
    assert run_all([Task("t", "p", answer=gold) for gold in (right, wrong)], [reply] * 2) == ["passed", "wrong_answer"]


@pytest.mark.parametrize(
    ("env", "reply", "passes"),
    [
        ("countdown", r"<answer>3*5+7 = \boxed{22}</answer>", True),
        ("countdown", "<answer>3*5+7</answer>\nSo the answer is \\boxed{22}.", True),
        ("countdown", "So ( 3 *5 ) + 7 = 22.", True),
        ("countdown", "<answer>3*5+7</answer> Give it between <answer> and </answer>.", True),
        ("countdown", "<answer>Try 3+5+7, 3*7+5, 3*5+7</answer>", False),
        ("countdown", "<answer>floor(3*5+7)</answer>", False),
        ("countdown", "3*5+7 is one try. <answer>impossible</answer>", False),
        ("sudoku", "Solved 4x4:\n2 1 4 3\n3 4 1 2\n1 2 3 4\n4 3 2 1", True),
        ("sudoku", "<answer>R1: 2143\nR2: 3412\nR3: 1234\nR4: 4321 (16 digits)</answer>", True),
        ("sudoku", "The answer is 2143341212344321.\nThe puzzle was 0043341200344321.", True),
    ],
)
def test_a_puzzles_answer_among_other_numbers(tmp_path, env, reply, passes):
    (tmp_path / "t.jsonl").write_text(json.dumps({"nums": [3, 5, 7], "target": 22, "puzzle": "0043341200344321"}))
    assert (run_all(load_env(env, data=str(tmp_path / "t.jsonl"), train=0).test, [reply]) == ["passed"]) == passes
