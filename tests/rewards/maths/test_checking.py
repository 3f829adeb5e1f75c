"""Answers that public graders judge wrongly, and others of their kinds."""

import gzip
import json
import random
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from anchordlm import Anchor, Task
from anchordlm.rewards import final_answer, run_all, run_tests
from anchordlm.rewards.grader import anchor_share, holds_answer

RIGHT = {
    "1250": [
        *(r"\boxed{1,250}", r"\boxed{1{,}250}", r"\boxed{1\,250}", "#### 1250.00", "#### 1250.", "#### 1250.0"),
        *("#### $1250", "It is 1250 pens, in all", "<answer>\n1250\n</answer>", "A: 1,250", "**Answer:** **1250**"),
        *(r"\boxed{\$1,\!250}", "The answer is 1250 dollars, since 2 * 625 is that.", r"\boxed{1.25\times10^3}"),
        *("The answer is:\n\\[\n1250\n\\]", "#### 1250\n" + "Done. " * 100, r"\boxed{1.25\text{ thousand}}"),
    ],
    "40": ["#### 40\nThat took 3 steps.", "#### Step 1\nAdd 30 and 10 to get 40.", "<think>#### 3</think>\n40"],
    "18": [
        *("<answer>The answer is 18</answer>", "<answer>\nJanet makes $18 every day.\n</answer>", "#### 18 ####"),
        *("Answer:\n16 - 7 = 9 eggs\n9 * 2 = 18\nShe makes $18.", "**Answer:** 9 eggs are sold, so she makes $18."),
        *("**Final Answer:** Janet makes **$18** per day from 9 eggs.", "#### 1) Eggs\n9\n#### 2) Money\nIt is $18."),
        *("The answer is $18/day.", "The answer is $18 (9 eggs x $2).", "The answer is 18 T-shirts."),
        *(r"\boxed{20}. Wait. The answer is actually 18.", "\\boxed{20}\nNo. Final answer: Janet makes $18."),
    ],
    "3000000": [r"\boxed{3 millions}"],
    "1e-07": [r"\boxed{10^{-7}}"],
    r"3\sqrt{13}": ["The answer is 3√13."],
    r"\frac{1}{6}": [r"\boxed{0.1\overline{6}}"],
    "100, 200": [r"\boxed{100,200}"],
    "52_8": [r"\boxed{52_{8}}", "52"],
    r"15\mbox{ cm}^2": [r"\boxed{15 \text{ square centimetres}}"],
    r"\text{east}": ["The answer is east.\nWe used 2250 = 6*360+90."],
    "-4": ["The answer is \N{MINUS SIGN}4", "So it falls to -4.", r"\boxed{x = -4}"],
    "5/2": [r"\boxed{2\frac{1}{2}}", "The answer is 2 1/2", "2.5"],
    "1/3": [r"\boxed{0.333333}"],
    "12": [r"\boxed{12 \text{ cm}}", r"\boxed{12^\circ}", r"\boxed{12}. The answer is unique."],
    r"12\text{ m}": [r"\boxed{12}", "The answer is 12 metres."],
    "25": [r"\boxed{25\%}"],
    "35%": [r"\boxed{35 percent}"],
    "7": [r"\boxed{5} no wait \boxed{7}", "\\boxed{5}\nNo. The answer is 7.", "#### 3 + 4 = 7", r"\boxed{\boxed{7}}"],
    "4500": ["She earns $4,500.", "She had $20 and earns $4,500"],
    "840": [r"\boxed{840}. So \boxed{840}", r"\boxed{840} \boxed{840}"],
    r"\dfrac{5}{3}": [r"\boxed{5/3}"],
    "8 and 27": [r"\boxed{27, 8}", r"$\boxed{8}$ and $\boxed{27}$"],
    r"3\pi": [r"\boxed{\pi \cdot 3}", r"The answer is $3 \pi$."],
    "x^2+2x+1": [r"\boxed{(x+1)^2}", "1 + 2x + x^2"],
    r"\left(3, \frac{\pi}{2}\right)": [r"\boxed{(3,\pi/2)}"],
    r"\text{Evelyn}": ["The answer is Evelyn.", r"\boxed{\text{evelyn}}"],
    r"\text{(C)}": [r"\boxed{C}", "The answer is option C."],
}
WRONG = {
    "1/3": [r"\boxed{0.33}"],
    r"12\text{ m}": [r"\boxed{12\text{ cm}}"],
    "3": [
        r"\boxed{3\text{ million}}",
        r"\boxed{3x}",
        r"\boxed{3\pi}",
        "#### -3",
        "#### 3 or more",
        "",
        r"\boxed{3" + "1",
    ],
    "0.0000001": [r"\boxed{0.0000002}"],
    "18": [
        *("The answer is either 16, 17 or 18.", "<answer>17</answer> or <answer>18</answer>", "The answer is not 18."),
        *("\\boxed{17}\n\nor\n\n\\boxed{18}", "The answer is less than 18.", r"\boxed{18 millions}", r"\boxed{18 ab}"),
        *(r"\boxed{18 \text{ dozen}}", r"\boxed{18 \text{ and a half}}", r"\boxed{18}. No, the answer is actually 20."),
    ],
    "52_8": [r"\boxed{52_7}"],
    r"15\mbox{ cm}^2": [r"\boxed{15\text{ cm}^3}"],
    r"12 \text{ km/h}": [r"\boxed{12 \text{ km/s}}"],
    "no": [r"\boxed{on}"],
    "AB": [r"\boxed{BA}"],
    "4:30": [r"\boxed{2:15}"],
    "0.25": [r"\boxed{25\%}"],
    "7": [
        *(r"\boxed{5} or \boxed{7}", r"\boxed{3+4}", "#### 14/2", r"\boxed{7} no wait \boxed{5}", "#### 5 or 7"),
        *("The answer is 7 or 5.", r"\boxed{5, 7}", "#### 7\n#### 8", r"\boxed{x=5 or x=7}", "#### 7.0001"),
    ],
    r"\frac{1}{2^{80}}": [r"\boxed{\frac{1}{2^{81}}}", r"\boxed{0}"],
    "8 and 27": ["27", r"\boxed{27}"],
    r"3\pi": [r'\boxed{len("abc")*\pi}'],
    "(1, 2)": [r"\boxed{(2, 1)}"],
    r"\text{east}": [r"\boxed{\text{seat}}"],
}


def task(answer, prompt="p", **fields):
    return Task("t", prompt, answer=answer, **fields)


@pytest.mark.parametrize(("table", "status"), [(RIGHT, "passed"), (WRONG, "wrong_answer")], ids=["right", "wrong"])
def test_verdicts(table, status):
    pairs = [(gold, reply) for gold, replies in table.items() for reply in replies]
    found = run_all([task(gold) for gold, _ in pairs], [reply for _, reply in pairs])
    assert [pair for pair, each in zip(pairs, found, strict=True) if each != status] == []


def test_millions_where_the_question_asks_in_millions():
    assert run_tests(task("3", "How many people, in millions?"), r"\boxed{3\text{ million}}") == "passed"


def test_a_tower_times_out_and_the_next_answer_passes_from_any_thread():
    replies = [r"\boxed{9^{9^{9^9}}}", r"\boxed{\sqrt{4}}", r"\boxed{2}"]
    tasks = [task("2", cpu_seconds=0.1), task("2"), task("2")]
    with ThreadPoolExecutor(1) as thread:
        found = list(thread.map(run_tests, tasks, replies))
    assert found == ["timeout", "passed", "passed"]


def test_text_is_never_run(tmp_path):
    code = f"open('{tmp_path}/made', 'w')"
    replies = [f"\\boxed{{{code}}}", f"The answer is {code}", f"\\boxed{{\\{{\\text{{{code}}}, 1\\}}}}", code]
    assert set(run_all([task(r"\pi")] * 4, replies)) == {"wrong_answer"}
    assert not list(tmp_path.iterdir())


def test_any_text_is_read_and_the_last_statement_wins():
    rng = random.Random(0)
    pieces = [r"\boxed{", "}", "####", " ", "\n", "1", "/0", ",", "$", "answer is ", "<answer>", "-", ".", " cm", "="]
    for _ in range(3000):
        text = "".join(rng.choices(pieces, k=rng.randint(0, 12)))
        assert final_answer(text + "\nFinally:\n#### 42".replace("####", "</answer>\n####")) == "42", text


def test_agreement_with_gsm8ks_published_labels(public_data):
    with gzip.open(public_data / "gsm8k/example_model_solutions.jsonl.gz") as lines:
        records = list(map(json.loads, lines))
    rows = [(record, each) for record in records for each in record.values() if isinstance(each, dict)]
    tasks = [task(record["ground_truth"].rpartition("A:")[2].strip(), record["question"]) for record, _ in rows]
    found = run_all(tasks, [each["solution"] for _, each in rows])
    differing = [
        each for (_, each), status in zip(rows, found, strict=True) if each["is_correct"] != (status == "passed")
    ]
    assert len(rows) == 5276
    assert len(differing) <= 5, differing


def test_what_the_anchors_supplied():
    assert anchor_share([Anchor(" is 12", 3), Anchor("past the end", 50)], "It is 12 or so") == pytest.approx(4 / 10)
    assert anchor_share([], "") == 0
    holding = {"#### 1,250": True, "is 1250.0": True, "12500": False, "-1250": False, "so": False}
    assert {text: holds_answer(task("1250"), [Anchor(text, 0)], "", False) for text in holding} == holding
    assert holds_answer(task(r"\dfrac{1}{2}"), [Anchor(r"{\frac{1}{2}}", 0)], "", False)
    assert holds_answer(Task("t", "p", "assert f()"), [Anchor("1", 0)], "", True) is None


def test_math500s_answers_match_themselves_through_math_verify(public_data, jsonl):
    """Extra braces keep them from being settled as equal strings."""
    answers = {record["answer"] for record in jsonl(public_data / "math500/test.jsonl")}
    golds = sorted(answer for answer in answers if re.search(r"\\frac\{|\\sqrt\{", answer))
    replies = [re.sub(r"(\\frac|\\sqrt)\{(\d+)\}", r"\1{{\2}}", gold) for gold in golds]
    found = run_all(list(map(task, golds)), [f"\\boxed{{{reply}}}" for reply in replies])
    assert len(golds) > 50
    assert [gold for gold, status in zip(golds, found, strict=True) if status != "passed"] == []


def test_gsm8ks_labelled_answers_without_their_marked_line(public_data):
    """The label is of the line that is taken off, which may round or change the last sentence's value."""
    with gzip.open(public_data / "gsm8k/example_model_solutions.jsonl.gz") as lines:
        records = list(map(json.loads, lines))
    rows = [(record, each) for record in records for each in record.values() if isinstance(each, dict)]
    rows = [(record, each) for record, each in rows if "\nA:" in each["solution"]]
    tasks = [task(record["ground_truth"].rpartition("A:")[2].strip(), record["question"]) for record, _ in rows]
    found = run_all(tasks, [each["solution"].rpartition("\nA:")[0] for _, each in rows])
    passed = Counter(each["is_correct"] for (_, each), status in zip(rows, found, strict=True) if status == "passed")
    assert passed[True] >= 1990 and passed[False] <= 6
