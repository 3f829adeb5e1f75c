"""A user's maths answers, and what spreadsheets and other countries' number formats make of them."""

import json

import pytest

from anchordlm import InputError, load_env
from anchordlm.rewards import run_all, run_tests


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


def answers(tmp_path, *cells, separator=";", **options):
    rows = [f'q{number}{separator}"{cell}"' for number, cell in enumerate(cells)]
    (tmp_path / "t.csv").write_text("\n".join([f"prompt{separator}answer", *rows]))
    return sorted(task.answer for task in load_env("math", data=str(tmp_path / "t.csv"), **options).all)


@pytest.mark.parametrize(
    "cell",
    [
        *[
            "0,125",
            "3,1416",
            "1.250,5",
            "1,250",
            "-0,5",
            "12,5%",
            "1,5E-3",
            "1.250.000",
            "1'250",
            "1234,567",
            "1.23457E+15",
        ],
        *["2-Jan", "Jan-02", "02.Mär", "1/2/2026", "#N/A", "#DIV/0!", "#NAME?", "nan"],
        *(
            "1 250",
            "1\N{NO-BREAK SPACE}250,5",
            "2,50 €",
            "1,250 kg",
            "#WERT!",
            "Err:502",
            "02.01.25",
            "($5.00)",
            "2026-01-02 00:00:00",
        ),
    ],
)
def test_a_cell_with_two_readings_or_none_is_named(tmp_path, cell):
    with pytest.raises(InputError, match=r"t\.csv, line 3") as refusal:
        answers(tmp_path, "7", cell)
    assert cell in str(refusal.value)


def test_cells_with_one_reading_load_as_they_are(tmp_path):
    cells = [
        "1,250",
        "1,250,000",
        "$1,250.50",
        "1,2,3",
        "1, 250",
        "(1,2)",
        "3.142",
        "1 1/2",
        "6.02E+23",
        "1,2x",
        "None",
        "0",
    ]
    assert answers(tmp_path, *cells, separator=",") == sorted(cells)


def test_records_with_no_answer_are_counted_and_may_be_left_out(tmp_path, caplog):
    cells = ["1", "", "#N/A", "4"]
    with pytest.raises(InputError, match=r"line 3 has no answer\. Set env\.skip_empty=true .*: 2 of 4"):
        answers(tmp_path, *cells)
    assert answers(tmp_path, *cells, skip_empty=True) == ["1", "4"] and "Left out 2 of 4" in caplog.text


def test_among_semicolons_only_a_whole_cell_may_have_a_decimal_comma(tmp_path):
    assert answers(tmp_path, "It is\n#### 1,250", "['2,500']") == ["1,250", "2,500"]
    assert answers(tmp_path, "1,250", commas="decimal") == ["1.250"]
