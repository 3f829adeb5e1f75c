"""The built-in envs give the same tasks in every release, since stored runs know their tasks by these hashes."""

import pytest

from anchordlm import load_env
from anchordlm.core.fingerprint import fingerprint

GENERATED = [
    ("generated", {"train": 9, "validation": 3, "test": 9, "constraints": {}}, "5e87b46375cd5034f5dc"),
    ("word_problems", {"train": 9, "validation": 3, "test": 9, "constraints": {}}, "2374f3e44560543d4af6"),
    ("sudoku", {"train": 9}, "150704733c6565ce77e5"),
    ("prontoqa", {"train": 9, "easy_share": 0.5}, "32d659cd4c11ceb17c64"),
    ("prosqa", {"train": 9, "easy_share": 0.5}, "4de5b7c3958287e6785e"),
]
PUBLISHED = [
    ("gsm8k", "gsm8k/test.jsonl.gz", {}, "7298fef9cdcafd3c2c31"),
    ("math500", "math500/test.jsonl", {}, "ee40066fb9b990f4e2a7"),
    ("mbpp", "mbpp/mbpp.jsonl", {}, "ac3474be7599cf23bbd7"),
    ("mbpp", "mbpp/sanitized-mbpp.json", {}, "2123658f06a25c788efd"),
    ("humaneval", "humaneval/HumanEval.jsonl.gz", {}, "69b11b9f7247dca6f7c3"),
    ("humaneval_plus", "humanevalplus/HumanEvalPlus-Mini.jsonl.gz", {}, "1a9fa8ea55180e01683c"),
    ("livecodebench", "livecodebench/sample_public_tests.jsonl", {"public_tests_only": True}, "227ee5f90e11ac8c4c86"),
    ("countdown", "countdown/countdown_cd3_test.jsonl", {"train": 9}, "32ca129f025c4fd6663a"),
    ("infill", "mbpp/sanitized-mbpp.json", {"source": "mbpp"}, "9bf7ef4168d4da59ef89"),
]


@pytest.mark.parametrize(("env", "options", "expected"), GENERATED)
def test_generated_tasks_never_change(env, options, expected):
    assert fingerprint(load_env(env, **options).all) == expected


@pytest.mark.parametrize(("env", "name", "options", "expected"), PUBLISHED)
def test_a_published_file_always_gives_the_same_tasks(public_data, env, name, options, expected):
    assert fingerprint(load_env(env, data=str(public_data / name), **options).all) == expected
