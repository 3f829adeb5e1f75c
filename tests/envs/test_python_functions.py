import ast
import tarfile
from math import log
from statistics import fmean

import pytest

from anchordlm import InputError, load_backbone, load_env, load_recipe, train_backbone
from anchordlm.utils.storage import read_versioned

SOURCE = '''
class Box:
    @property
    def size_{n}(self,
             unit="m"):  # a comment
        """A docstring."""
        return self.width * self.height + {n}

def outer_{n}():
    def inner():
        nonlocal total
        total += {n}
    total = 0

def copied(x):
    return x + 1
'''


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "code").mkdir()
    for number in range(20):
        (tmp_path / f"code/m{number}.py").write_text(SOURCE.format(n=number))
    return str(tmp_path / "code")


def test_each_function_is_a_task_once_without_its_comments(folder):
    tasks = load_env("python_functions", data=folder, min_body_chars=1).all
    by_name = {task.metadata["function"]: task.hole.prefix + task.reference for task in tasks}
    assert by_name["size_3"] == "def size_3(self, unit='m'):\n    return self.width * self.height + 3"
    assert "outer_3" in by_name and "inner" not in by_name and len(tasks) == 41


def test_real_code_parses_and_shares_no_file_or_signature_between_splits(public_data, tmp_path):
    with tarfile.open(public_data / "the_algorithms/python.tar.gz") as archive:
        archive.extractall(tmp_path, [each for each in archive if "maths" in each.name], filter="data")
    splits = load_env("python_functions", data=str(tmp_path))
    for mark in (lambda task: task.metadata["file"], lambda task: task.hole.prefix):
        parts = [set(map(mark, tasks)) for tasks in (splits.train, splits.validation, splits.test)]
        assert all(parts) and sum(map(len, parts)) == len(set.union(*parts))
    for task in splits.all:
        (function,) = ast.parse(source := task.hole.prefix + task.reference).body
        assert function.name == task.metadata["function"] and len(source) <= 300


def test_a_backbone_learns_them_and_its_syntax_and_entropy_are_measured(folder, debug_recipe, tmp_path):
    env = f"env={{name: python_functions, data: '{folder}', min_body_chars: 1}}"
    changes = [env, "policy=null", "measures={}", "finetune.objective=anchored", "finetune.group_by_length=true"]
    train_backbone(load_recipe(debug_recipe, changes), tmp_path / "run")
    measures = read_versioned(tmp_path / "run/measures.json", "measures")
    assert measures["tasks"] == 4 and measures["syntax_rate"] == 0 and "pass_at_k" not in measures
    tokenizer = load_backbone(tmp_path / "run/backbone", "cpu").tokenizer
    tasks = load_env("python_functions", data=str(folder), min_body_chars=1).test
    rows = [tokenizer.encode(task.reference, add_special_tokens=False) for task in tasks]
    by_row = [fmean(-log(row.count(token) / len(row)) for token in row) for row in rows]
    assert measures["real_answer_entropy"] == pytest.approx(fmean(by_row))
    assert 0 <= measures["answer_entropy"] < measures["real_answer_entropy"]  # six steps teach it only to repeat


@pytest.mark.parametrize(
    ("options", "message"), [({"data": "no/such"}, "no folder"), ({"min_body_chars": 999}, "No function")]
)
def test_bad_options_are_refused(folder, options, message):
    with pytest.raises(InputError, match=message):
        load_env("python_functions", **{"data": folder} | options)
