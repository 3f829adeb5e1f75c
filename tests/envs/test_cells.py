"""What spreadsheets and other countries' number formats make of an answer."""

import gzip
import json

import pytest

from anchordlm import InputError, load_env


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


def test_a_damaged_gz_file_is_named(tmp_path):
    packed = gzip.compress("".join(json.dumps({"prompt": f"q{n}", "answer": n}) + "\n" for n in range(999)).encode())
    for damaged in (packed[:200], packed[:10] + b"\xff" * 9 + packed[19:], b"not packed"):
        (tmp_path / "t.jsonl.gz").write_bytes(damaged)
        with pytest.raises(InputError, match=r"Can't read .*t\.jsonl\.gz: \w"):
            load_env("math", data=str(tmp_path / "t.jsonl.gz"))


def test_a_failing_hub_set_gives_the_causes_own_words(monkeypatch):
    def refuse(*_):
        raise ValueError("Config name is missing. Pick one of ['main', 'socratic']")

    monkeypatch.setattr("datasets.load_dataset", refuse)
    with pytest.raises(InputError, match="Pick one of"):
        load_env("math", data="someone/set")
