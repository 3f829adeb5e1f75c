import json
import random
from fractions import Fraction

import datasets
import pytest

from anchordlm import InputError, load_env
from anchordlm.envs import sudoku
from anchordlm.rewards import run_all, run_tests


def sizes(splits):
    return [len(splits.train), len(splits.validation), len(splits.test)]


@pytest.mark.parametrize(
    ("env", "name", "options", "counts"),
    [
        ("gsm8k", "gsm8k", {}, [6973, 500, 1319]),
        ("math500", "math500/test.jsonl", {}, [0, 0, 500]),
        ("countdown", "countdown/countdown_cd3_test.jsonl", {"train": 300}, [300, 500, 256]),
        ("sudoku", "sudoku/4x4_test_sudoku.csv", {"train": 300}, [300, 500, 500]),
    ],
)
def test_every_reference_passes_and_no_empty_answer(public_data, env, name, options, counts):
    splits = load_env(env, data=str(public_data / name), **options)
    assert sizes(splits) == counts
    assert set(run_all(splits.all, [task.reference for task in splits.all])) == {"passed"}
    assert set(run_all(splits.test, ["<answer></answer>"] * len(splits.test))) == {"wrong_answer"}
    assert not {task.prompt for task in splits.train} & {task.prompt for task in splits.test}


def test_a_users_maths_file(tmp_path):
    (tmp_path / "t.csv").write_text('q;a;constraints\nHalf of 1?;1/2;use phrase so it is\nAnd?;"2 + 2\n#### 4";\n')
    first, second = sorted(
        load_env("math", data=str(tmp_path / "t.csv"), fields={"prompt": "q", "answer": "a"}).all, key=str
    )
    assert (first.answer, first.constraints[0].value, run_tests(first, "0.5")) == ("1/2", "so it is", "passed")
    assert (second.answer, second.reference) == ("4", "2 + 2\n#### 4")
    (tmp_path / "t.csv").write_text("prompt;answer\nHalf of 1?;0,5")
    with pytest.raises(InputError, match="line 2: The answer 0,5 could be a decimal or a list"):
        load_env("math", data=str(tmp_path / "t.csv"))
    (tmp_path / "t.csv").write_text("prompt;answer\nLess four?;(4)")
    with pytest.raises(InputError, match="may be meant as negative"):
        load_env("math", data=str(tmp_path / "t.csv"))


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


def test_sudoku_goes_by_the_rules(tmp_path):
    (tmp_path / "t.csv").write_text("Puzzle,Solution\n0043341200344321,1243341221344321\n")
    task = load_env("sudoku", data=str(tmp_path / "t.csv"), train=0).test[0]
    replies = [
        "<answer>2143341212344321</answer>",
        "Done:\n2 1 4 3\n3 4 1 2\n1 2 3 4\n4 3 2 1",
        "1" * 16,
        "1234341221434321",
    ]
    assert run_all([task] * 4, replies) == ["passed", "passed", "wrong_answer", "wrong_answer"]
    assert run_tests(task, "The answer is 2143341212344321. Each row has 1 to 4.") == "passed"
    assert len(sudoku._grids()) == 288
    (tmp_path / "t.csv").write_text("Puzzle\n43341200344321\n")
    with pytest.raises(InputError, match="keep the column as text"):
        load_env("sudoku", data=str(tmp_path / "t.csv"))


def own_file(tmp_path, *answers, **options):
    """The tasks of a file with these answers, in its order. A dict stands for several columns."""
    rows = [answer if isinstance(answer, dict) else {"answer": answer} for answer in answers]
    (tmp_path / "t.jsonl").write_text("\n".join(json.dumps({"prompt": f"q{n}", **row}) for n, row in enumerate(rows)))
    return sorted(load_env("math", data=str(tmp_path / "t.jsonl"), **options).all, key=lambda task: task.prompt)


def test_an_answer_in_a_list_of_one_loads(tmp_path):
    tasks = own_file(tmp_path, ["2"], [3], '["$\\\\frac{1}{2}$"]', "['x + 1']", "[1, 2]", ["4", "4"])
    assert [task.answer for task in tasks] == ["2", "3", r"$\frac{1}{2}$", "x + 1", "[1, 2]", "4"]
    assert run_tests(tasks[2], r"\boxed{0.5}") == "passed"


@pytest.mark.parametrize(
    ("answers", "options"),
    [
        (["$14,16$"], {}),
        ([{"answer": ["14,16"], "is_multiple_answer": True}], {}),
        (["14,16", "2.5", "1,-2"], {}),
        (["14,16"], {"commas": "list"}),
        ([["14", "16"]], {"commas": "list"}),
    ],
)
def test_a_comma_makes_a_list_where_the_file_or_the_option_says_so(tmp_path, answers, options):
    task = own_file(tmp_path, *answers, "7", "8", **options)[0]
    replies = [r"\boxed{16, 14}", r"\boxed{14,16}", r"\boxed{14.16}", r"\boxed{14}"]
    assert run_all([task] * 4, replies) == ["passed", "passed", "wrong_answer", "wrong_answer"]


def test_decimal_commas(tmp_path):
    tasks = own_file(tmp_path, "14,16", "1.250,5", "2,50 €", "1,250", "1, 2", commas="decimal")
    assert [task.answer for task in tasks] == ["14.16", "1250.5", "2.50 €", "1.250", "1, 2"]


def test_unclear_answers_are_counted_and_may_be_left_out(tmp_path, caplog):
    answers = ["2.5", "14,16", "(4)", ["1", "2"], "First this.\nThen that.", "7"]
    with pytest.raises(InputError, match=r"line 2: The answer 14,16 .*env\.commas.*env\.skip_unclear=true.*: 4 of 6"):
        own_file(tmp_path, *answers)
    with pytest.raises(InputError, match=r"line 3: .*: 2 of 6"):
        own_file(tmp_path, *answers, commas="list")
    assert [task.answer for task in own_file(tmp_path, *answers, skip_unclear=True)] == ["2.5", "7"]
    assert "Left out 4 of 6" in caplog.text


@pytest.mark.parametrize("answer", [{"answer": {"value": 2}}, [["2"]], True])
def test_an_answer_that_is_no_text_is_named(tmp_path, answer):
    with pytest.raises(InputError, match=r"line 2: .*answer"):
        own_file(tmp_path, "1", answer)
