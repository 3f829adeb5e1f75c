import json

import pytest

from anchordlm import InputError, load_env
from anchordlm.rewards import constraints, program
from anchordlm.rewards.execution import run_all

CODE = 'def f(items):\r\n\t"""Not a hole,\r\n\tnor this line."""\r\n\t# nor a comment\r\n\r\n'
CODE += "\ttotal = sum(items)  \r\n\treturn total + 1"


def test_holes_are_lines_of_code_and_problems_keep_their_split(tmp_path):
    task = {
        "prompt": "Sum,\nplus one.",
        "tests": ["assert f([2]) == 3"],
        "reference": CODE,
        "constraints": ["use call sum"],
    }
    (tmp_path / "t.json").write_text(
        json.dumps([{**task, "task_id": name, "split": name} for name in ("train", "test")])
    )
    splits = load_env("infill", source="code", data=str(tmp_path / "t.json"))
    assert {task.task_id: task.reference for task in splits.train} == {
        "train:6": "\ttotal = sum(items)",
        "train:7": "\treturn total + 1",
    }
    assert [task.task_id[:5] for task in splits.test] == ["test:"]
    assert splits.train[0].hole.prefix.startswith("# Sum,\n# plus one.\n# Call sum.\ndef f(items):\n")
    assert program(splits.train[1], "X").endswith("sum(items)  \nX\n")
    assert run_all(splits.train * 2, [task.reference for task in splits.train] + ["\tpass"] * 2) == [
        *["passed"] * 2,
        "exception",
        "wrong_answer",
    ]


def test_a_line_constraint_asks_for_what_only_that_line_supplies(tmp_path):
    code = "def f(xs):\n    ys = sorted(xs)\n    if len(ys) > 1:\n        ys = ys[1:] + ys\n    return len(ys) + 100"
    task = {"prompt": "Count, if sorted.", "tests": ["assert f([]) == 100"], "reference": code}
    (tmp_path / "t.json").write_text(
        json.dumps([task | {"task_id": name, "split": name} for name in ("train", "test")])
    )
    options = {"data": str(tmp_path / "t.json"), "line_constraints": {"kinds": ["call", "construct"]}}
    splits = load_env("infill", source="code", holes_per_problem=9, **options)
    assert [(task.task_id, task.problem, task.hole.prefix.partition("\n")[0]) for task in splits.test] == [
        ("test:2", "test", "# Call sorted."),
        ("test:3", "test", "# Use an if."),
    ]
    assert [constraints(splits.test[0], [], line) for line in ("    ys = sorted(xs)", "    ys = xs")] == [1, 0]


def test_a_held_out_mbpp_problem_gives_one_hole_that_its_own_line_passes(public_data):
    splits = load_env("infill", source="mbpp", data=str(public_data / "mbpp/mbpp.jsonl"), cpu_seconds=20)
    assert len({task.task_id.split(":")[0] for task in splits.test}) == len(splits.test) > 490
    # These problems define a function called check, sum or test_..., or have set-up code.
    odd = tuple(f"mbpp/{number}:" for number in (19, 46, 56, 126, 349, 367))
    tasks = [task for row, task in enumerate(splits.test) if row % 10 == 0 or task.task_id.startswith(odd)]
    assert set(run_all(tasks, [task.reference for task in tasks])) == {"passed"}


def test_a_mistyped_option_of_either_env_is_caught():
    with pytest.raises(InputError, match="Did you mean 'data'"):
        load_env("infill", source="mbpp", dta="x")
    with pytest.raises(InputError, match="Did you mean 'holes_per_problem'"):
        load_env("infill", source="mbpp", holes_per_problme=2)
