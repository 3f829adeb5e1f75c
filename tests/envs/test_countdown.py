"""Countdown's puzzles and its verifier."""

import json
import random
from fractions import Fraction

import datasets

from anchordlm import load_env
from anchordlm.rewards import run_all, run_tests

from .rows import sizes


def countdown(tmp_path, numbers, target):
    (tmp_path / "t.jsonl").write_text(json.dumps({"nums": numbers, "target": target}))
    return load_env("countdown", data=str(tmp_path / "t.jsonl"), train=0).test[0]


def test_countdown(tmp_path):
    right = [
        "<answer>(2+1)*3</answer>",
        "<answer>3 x (1 + 2) = 9</answer>",
        r"So \boxed{3 \times (1+2)}",
        "Try\n3*(2+1)",
    ]
    right += [
        "<answer>(2+1)*3 = 3*3 = 9</answer>\nSo the answer is 9.",
        "The expression is (2 + 1) * 3.",
        "```\n3*(2+1)\n```",
    ]
    wrong = [
        "2**3+1",
        "9",
        "3*3",
        "(2+1)*3*1",
        "(2+1)*3 or 0",
        "anything",
        "3**2**1",
        "3(2+1)",
        "(2+1)*3)",
        "1+2+3 = 9",
    ]
    replies = [*right, *(f"<answer>{text}</answer>" for text in wrong)]
    statuses = run_all([countdown(tmp_path, [2, 3, 1], 9)] * len(replies), replies)
    assert statuses == ["passed"] * len(right) + ["wrong_answer"] * len(wrong)
    assert run_tests(countdown(tmp_path, [7, 2, 1], 4), "<answer>7//2+1</answer>") == "wrong_answer"
    assert run_tests(countdown(tmp_path, [3, 3, 8, 8], 24), "<answer>8/(3-8/3)</answer>") == "passed"
    assert run_tests(countdown(tmp_path, [1, 1, 1], 1), "<answer>1/(1-1)</answer>") == "wrong_answer"


def test_countdowns_arithmetic_is_pythons(tmp_path):
    rng, task = random.Random(0), countdown(tmp_path, [2, 3, 5, 7], 0)
    for _ in range(300):
        layout = rng.choice(["a?b?c?d", "(a?b)?c?d", "a?(b?c)?d", "a?(b?(c?d))"])
        text = "".join(rng.choice("+-*/") if sign == "?" else sign for sign in layout)
        try:
            task.metadata["target"] = eval(text, dict(zip("abcd", map(Fraction, (2, 3, 5, 7)), strict=True)))
        except ZeroDivisionError:
            continue
        assert task.verifier(task, text.translate(str.maketrans("abcd", "2357"))), text


def test_countdown_from_the_hub_keeps_reordered_puzzles_in_one_split(monkeypatch):
    rows = [{"nums": order, "target": n + 3} for n in range(3, 53) for order in ([1, 2, n], [n, 2, 1], [1, 1, 1, n])]
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: {"train": datasets.Dataset.from_list(rows)})
    assert sizes(load_env("countdown")) == [30, 10, 10]


def test_a_test_puzzle_is_in_no_other_split(tmp_path):
    def load(numbers, target):
        (tmp_path / "t.jsonl").write_text(json.dumps({"nums": list(numbers), "target": target}))
        return load_env("countdown", data=str(tmp_path / "t.jsonl"), train=5)

    generated = load([1, 1, 1], 3).train[0].metadata
    splits = load(sorted(generated["numbers"], reverse=True), generated["target"])
    assert generated["problem"] not in {task.metadata["problem"] for task in (*splits.train, *splits.validation)}
