"""Sudoku's puzzles and its verifier."""

import pytest

from anchordlm import InputError, load_env
from anchordlm.envs import sudoku
from anchordlm.rewards import run_all, run_tests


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
