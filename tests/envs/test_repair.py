import csv
import doctest
import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from anchordlm import InputError, Splits, load_env
from anchordlm.core.fingerprint import fingerprint
from anchordlm.envs.decontamination import LeakFinder, overlapping
from anchordlm.envs.drafts import PROMPT, judge, passes
from anchordlm.envs.planting import VALIDATION_KINDS
from anchordlm.policy.card import TrainingTasks
from anchordlm.workflows.score import read_samples, score

CODE = "def f(xs):  \r\n\ttotal = 0\r\n\tfor x in xs:\r\n\t\ttotal += x * {n}\r\n\treturn total"


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.fixture(scope="module")
def mbpp(tmp_path_factory):
    rows = [
        {
            "task_id": n,
            "text": f"Write a function to sum the numbers of a list, each times {n}.",
            "code": CODE.format(n=n),
            "test_list": [f"assert f([1,2])=={3 * n}", f"assert f([5])=={5 * n}"],
        }
        for n in (11, 12, 511, 601, 602)
    ]
    return {"source": "mbpp", "data": write(tmp_path_factory.mktemp("mbpp") / "mbpp.jsonl", rows)}


@pytest.fixture(scope="module")
def planted(mbpp):
    return load_env("repair", **mbpp, validation=5, test=3)


def test_a_problem_that_repeats_a_held_out_one_is_not_learned_from(mbpp, tmp_path):
    rows = [json.loads(line) for line in Path(mbpp["data"]).read_text().splitlines()]
    same_program = rows[0] | {"task_id": 603, "text": "Add up.", "test_list": ["assert f([2])==22"]}
    same_words = rows[3] | {"task_id": 604, "text": rows[2]["text"], "code": CODE.format(n="601 * 1")}
    splits = load_env("repair", source="mbpp", data=write(tmp_path / "mbpp.jsonl", [*rows, same_program, same_words]))
    assert {task.problem for task in splits.train} == {"mbpp/601", "mbpp/602"}


def test_a_planted_fault_fails_the_example_in_its_docstring(planted):
    assert [Counter(task.problem for task in tasks) for tasks in (planted.train, planted.validation)] == [
        {"mbpp/601": 4, "mbpp/602": 4},
        {"mbpp/511": 5},
    ]
    assert sorted(Counter(task.problem for task in planted.test).values()) == [1, 2]
    assert planted.validation[0].reference == (
        'def f(xs):\n    """Write a function to sum the numbers of a list, each times 511.\n    >>> f([1, 2])\n'
        '    1533\n    """\n    total = 0\n    for x in xs:\n        total += x * 511\n    return total\n'
    )
    for task in planted.all:
        assert (task.prompt, task.examples, len(task.tests)) == (PROMPT, task.tests[:1], 2)
        assert passes(task, task.reference) and not passes(task, task.draft, task.examples)
        assert (task.metadata["kind"] in VALIDATION_KINDS) == (task in planted.validation)


def test_asking_for_more_keeps_the_earlier_tasks(mbpp, planted):
    more = load_env("repair", **mbpp, faults_per_problem=6, validation=7, test=6)
    assert [len(tasks) for tasks in vars(more).values()] == [12, 7, 6, 0]
    for split, tasks in vars(planted).items():
        assert getattr(more, split)[: len(tasks)] == tasks


def test_two_faults(mbpp):
    tasks = load_env("repair", **mbpp, two_faults=1, validation_kinds=[], faults_per_problem=2).all
    assert {task.metadata["family"].count("+") for task in tasks} == {1}
    assert not any(passes(task, task.draft) for task in tasks)


def test_a_problem_gives_at_most_one_draft_that_loops(tmp_path):
    code = "def f(n):\n    while n != 3:\n        n -= 1\n    return n"
    data = write(tmp_path / "t.jsonl", [{"prompt": "3", "tests": "assert f(6) == 3", "reference": code}])
    tasks = load_env("repair", source="code", data=data, test=25, cpu_seconds=0.03).test
    assert [judge(task, task.draft).status for task in tasks].count("timeout") == 1


@pytest.mark.parametrize(
    "code",
    [
        "def f(s): return s + '\\n'",
        "def g():\n  return '\\n'\ndef f(s,\n      t=1):  # why\n\n  # how\n  return s + g()",
    ],
)
def test_the_docstring_is_a_doctest_that_the_reference_passes(tmp_path, code):
    row = {"prompt": 'Add a \\n, as in """a""".', "tests": "assert f('a') == 'a\\n'", "reference": code}
    (task,) = load_env("repair", source="code", data=write(tmp_path / "t.jsonl", [row])).all
    exec(task.reference, names := {})  # the reference above, which no model wrote
    (test,) = doctest.DocTestFinder().find(names["f"], globs=names)
    assert doctest.DocTestRunner().run(test) == (0, 1)


def test_a_source_with_cases_gets_an_example_from_its_reference(tmp_path):
    record = {"task_id": "HumanEval/1", "entry_point": "f", "base_input": [[4]], "plus_input": [[5]], "atol": 0}
    record |= {"prompt": 'def f(n):\n    """Double."""\n', "canonical_solution": "    return n * 2\n"}
    (task,) = load_env("repair", source="humaneval_plus", data=write(tmp_path / "h.jsonl", [record])).test
    assert (task.prompt, task.examples) == (PROMPT, ("assert f(4) == 8",))
    assert task.draft.startswith(record["prompt"]) and not passes(task, task.draft)


def test_one_short_prompt_is_no_overlap_but_one_problem_is(mbpp, planted):
    assert not overlapping(planted.train, planted.test, across_sets=True)
    originals = load_env("mbpp", data=mbpp["data"])
    assert len(overlapping(planted.test, originals.test, across_sets=True)) == 3
    unnamed = [replace(task, metadata={}) for task in planted.train]
    assert len(overlapping(unnamed[1:], unnamed[:1], across_sets=False)) == 3
    (record := TrainingTasks()).add(planted.train)
    assert record.shared_with(Splits([], [], [*planted.test, originals.train[0]]), "test") == [originals.train[0]]
    finder = LeakFinder(planted.test, [])
    assert finder.find("def g(): pass", prompt=PROMPT) is None
    assert finder.find(planted.test[0].reference) in {task.task_id for task in planted.test}


def test_score_grades_repairs(planted, tmp_path):
    task = planted.test[0]
    rows = [{"task_id": task.task_id, "completion": text} for text in (task.draft, task.reference)]
    assert [each.passed for each in score(read_samples(write(tmp_path / "s.jsonl", rows), planted))] == [False, True]


def test_a_runs_rollouts_become_drafts_in_their_problems_splits(mbpp, tmp_path):
    texts = ["Sure:\n```python\ndef f(xs):\n    return 0\n```", "def f(xs):\n    return 0", CODE.format(n=601)]
    replies = write(tmp_path / "rollouts.jsonl", [{"task_id": "mbpp/601", "text": text} for text in texts])
    (task,) = load_env("repair", **mbpp, replies=replies).train
    assert task.draft.endswith('times 601.\n    >>> f([1, 2])\n    1803\n    """\n    return 0\n')


REPLY = {
    "task_id": "MBPP/7",
    "prompt": 'import math\n\ndef f(x):\n    """\n    Round down.\n    """\n',
    "entry_point": "f",
    "test": "def check(candidate):\n    assert candidate(1.5) == 1\n    assert candidate(-0.5) == -1\n",
    "given_tests": ["assert f(2.5) == 2", "assert f(2.5) == 3"],
    "canonical_solution": "    return math.floor(x)\n",
}


def test_saved_replies_are_selected_by_our_verdict_and_their_flaws_are_counted(tmp_path, caplog):
    write(tmp_path / "a.jsonl", [REPLY | {"solution": "def f(x):\n    return math.floor(x)", "is_solved": False}])
    write(tmp_path / "b.jsonl", [REPLY | {"solution": text} for text in ("    return int(x)", "def f(x:")])
    (right,) = load_env("repair", data=str(tmp_path), drafts="right").test
    assert right.draft == (
        'import math\n\ndef f(x):\n    """Round down.\n    >>> f(2.5)\n    2\n    """\n    return math.floor(x)\n'
    )
    assert (right.examples, right.metadata["flaws"]) == (("assert f(2.5) == 2",), ("wrong_examples",))
    assert "1 of 1 tasks have examples that their reference fails" in caplog.text
    wrong = load_env("repair", data=str(tmp_path / "*.jsonl")).test
    assert [(task.task_id, task.problem, task.prompt, task.draft) for task in wrong] == [
        ("b/MBPP/7", "mbpp/7", PROMPT, REPLY["prompt"] + "    return int(x)\n"),
        ("b/MBPP/7:2", "mbpp/7", "# Round down.\n", "def f(x:\n"),
    ]


def test_humanevalfix(public_data):
    tasks = load_env("repair", source="humanevalfix", data=str(public_data / "humanevalfix/python.jsonl.gz")).test
    assert len(tasks) == 164 and all(task.reference and task.prompt == PROMPT for task in tasks)
    assert sum(bool(task.examples) for task in tasks) == 158
    assert not any(passes(task, task.draft) for task in tasks[::20])


OWN = [
    {
        "prompt": "Fix it.",
        "draft": f"def f():\n    return {n}",
        "tests": f"assert f() == {n + 1}",
        "examples": "assert f()",
    }
    for n in range(10)
]


def test_a_users_file_is_read_alike_as_json_lines_and_as_a_spreadsheets_csv(tmp_path):
    with (tmp_path / "t.csv").open("w", newline="", encoding="utf-8-sig") as file:
        rows = [[cell.replace("\n", "\r\n") for cell in row.values()] for row in OWN]
        csv.writer(file).writerows([map(str.title, OWN[0]), *rows])
    splits = load_env("repair", data=write(tmp_path / "t.jsonl", OWN))
    assert splits == load_env("repair", data=str(tmp_path / "t.csv"))
    assert [len(tasks) for tasks in vars(splits).values()] == [7, 1, 2, 0]
    assert {(task.prompt, task.examples) for task in splits.all} == {("Fix it.\n", ("assert f()",))}
    assert not overlapping(splits.train, splits.test, across_sets=False)


def test_the_env_code_reads_drafts_only_on_request(tmp_path):
    data = write(tmp_path / "t.jsonl", OWN[:1])
    (plain,) = load_env("code", data=data).all
    assert (plain.draft, plain.examples, sorted(plain.metadata)) == (None, (), ["draft", "examples"])
    assert fingerprint([plain]) == "bb99deee4d3aafbbfbf7"  # as before tasks had drafts
    (asked,) = load_env("code", data=data, fields={"draft": "draft"}).all
    assert (asked.draft, asked.examples, asked.metadata) == (OWN[0]["draft"], ("assert f()",), {})


def test_mistakes_name_their_fix(mbpp, tmp_path):
    no_draft = write(tmp_path / "a.jsonl", [{"prompt": "p", "tests": "assert f()"}])
    idle_example = write(tmp_path / "b.jsonl", [OWN[0] | {"examples": "f() == 1"}])
    for options, message in [
        ({}, "needs env.source"),
        ({"data": no_draft}, "no field 'draft'"),
        ({"data": idle_example}, "examples.*asserts nothing"),
        ({"source": "word_problems"}, "whole Python programs"),
        ({"source": "humanevalfix", "data": no_draft, "two_faults": 0.5}, "Unknown key 'env.two_faults'"),
        (mbpp | {"fault_per_problem": 2}, "Did you mean 'faults_per_problem'"),
        (mbpp | {"validation_kinds": ["wrong_signs"]}, "Did you mean 'wrong_sign'"),
        (mbpp | {"max_program_chars": 20}, "No fault could be planted"),
    ]:
        with pytest.raises(InputError, match=message):
            load_env("repair", **options)
