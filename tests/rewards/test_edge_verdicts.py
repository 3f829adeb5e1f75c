"""Replies at the edges of what the graders read, each with its right verdict."""

import json
from pathlib import Path

import pytest

from anchordlm import load_env
from anchordlm.rewards import verdicts

FILES = [Path(__file__).parent / name for name in ("verdicts.jsonl", "edge_verdicts.jsonl")]
CASES = [json.loads(line) for file in FILES for line in file.read_text().splitlines()]
STRLEN = {
    "task_id": "HumanEval/23",
    "prompt": '\n\ndef strlen(string: str) -> int:\n    """The length of a string."""\n',
    "entry_point": "strlen",
    "canonical_solution": "    return len(string)\n",
    "test": "def check(candidate):\n    assert candidate('') == 0\n    assert candidate('abc') == 3\n",
}


@pytest.mark.parametrize("case", CASES, ids=[f"{case['env']}-{case['kind']}" for case in CASES])
def test_the_verdict_is_right(case, tmp_path):
    (tmp_path / "t.jsonl").write_text(json.dumps(STRLEN if case["task"] == "HumanEval/23" else case["task"]))
    options = {"train": 0} if case["env"] == "countdown" else {}
    task = load_env(case["env"], data=str(tmp_path / "t.jsonl"), **options).test[0]
    (verdict,) = verdicts([task], [case["completion"]])
    assert verdict.status.is_judged and (verdict.status == "passed") == case["passed"], verdict
