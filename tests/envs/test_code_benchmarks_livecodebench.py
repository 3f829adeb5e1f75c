"""LiveCodeBench, on its publisher's files and on a stand-in for the hub."""

import base64
import json
import pickle
import zlib
from datetime import date

import huggingface_hub
import pytest

from anchordlm import InputError, load_env
from anchordlm.rewards import run_all, run_tests
from anchordlm.rewards.programs import do_nothing


def test_livecodebench(public_data):
    public = f"{public_data}/livecodebench/sample_public_tests.jsonl"
    with pytest.raises(InputError, match=r"no private_test_cases.*public_tests_only"):
        load_env("livecodebench", data=public)
    tasks = {task.task_id: task for task in load_env("livecodebench", data=public, public_tests_only=True).test}
    whole = load_env("livecodebench", data=f"{public_data}/livecodebench/one_hub_format_record.assembled.jsonl").test[0]
    script = "for _ in range(int(input())):\n    print('NO' if input() in ('bca', 'cab') else 'YES')"
    body = "return sum(int(each[11:13]) > 60 for each in details)"
    method = f"```python\nclass Solution:\n    def countSeniors(self, details: List[str]) -> int:\n        {body}\n```"
    assert (len(tasks), whole.cases.count) == (39, 5)
    assert run_all([whole, tasks["2727"], tasks["2727"]], [script, body, method]) == ["passed"] * 3
    assert run_tests(whole, "print('YES\\nYES\\nYES\\nNO\\nNO\\nYES')") == "wrong_answer"
    assert "passed" not in run_all(list(tasks.values()), list(map(do_nothing, tasks.values())))


def test_livecodebench_from_the_hub_by_date_and_with_no_code_in_its_pickles(tmp_path, monkeypatch):
    def write(private):
        record = {
            "question_content": "Echo.",
            "public_test_cases": '[{"input": "1", "output": "1", "testtype": "stdin"}]',
        }
        record["private_test_cases"] = base64.b64encode(zlib.compress(pickle.dumps(private))).decode()
        for name, day in (("test.jsonl", "2023-08-21T00:00:00"), ("test2.jsonl", "2024-04-01T00:00:00")):
            (tmp_path / name).write_text(json.dumps({**record, "question_id": name, "contest_date": day}))

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda repo, name, repo_type: str(tmp_path / name))
    write("[]")
    assert [task.task_id for task in load_env("livecodebench", release=2, since=date(2024, 4, 1)).test] == [
        "test2.jsonl"
    ]
    write(print)
    with pytest.raises(InputError, match="pickle of plain text"):
        load_env("livecodebench", release=1)
