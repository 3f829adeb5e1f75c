"""Real models' programs, with the labels that LDB's authors published (FloridSleeves/LLMDebugger, commit 49ac191)."""

import gzip
import json
from dataclasses import replace

import pytest

from anchordlm import Task
from anchordlm.rewards import program, run_all

# Labelled solved, though they raise a NameError: all but MBPP/338 use `math` or `re` and don't import it.
UNDEFINED_NAME = {
    "humaneval_starcoder": {106, 133},
    "mbpp_gpt35": {210, 214, 244, 293, 319, 338, 359, 403, 451, 482, 495},
}
# Labelled unsolved, though they pass: HumanEval's leave out the prompt's helper, and MBPP/231 and 437 end with a fence.
RIGHT = {"humaneval_gpt35": {38, 50}, "mbpp_gpt35": {133, 231, 437, 448}}


def task_of(row):
    """The short limit is for the drafts that loop. A task whose reference is slow gets more."""
    task = Task(row["task_id"], row["prompt"], row["test"], reference=row["canonical_solution"], cpu_seconds=0.2)
    if row["task_id"] == "MBPP/123":  # its reference takes seconds, so grant the time without measuring it
        return replace(task, cpu_seconds=20)
    if row["task_id"].startswith("MBPP"):
        return task
    return replace(task, tests=f"{row['test']}\ncheck({row['entry_point']})", starter=row["prompt"])


@pytest.mark.parametrize("model", ["starcoder", "codellama", "gpt35"])
@pytest.mark.parametrize("benchmark", ["humaneval", "mbpp"])
def test_agreement_with_the_labels_of_model_drafts(public_data, benchmark, model):
    name = f"{benchmark}_{model}"
    with gzip.open(public_data / f"model_drafts/{name}.jsonl.gz") as lines:
        rows = list(map(json.loads, lines))
    tasks, drafts = list(map(task_of, rows)), [row["solution"] for row in rows]
    disagreements = {
        int(row["task_id"].partition("/")[2]): status
        for row, status in zip(rows, run_all(tasks, drafts), strict=True)
        if (status == "passed") != row["is_solved"]
    }
    expected = dict.fromkeys(UNDEFINED_NAME.get(name, ()), "exception") | dict.fromkeys(RIGHT.get(name, ()), "passed")
    assert disagreements == expected
    for task, draft in zip(tasks, drafts, strict=True):
        assert program(task, f"Here it is:\n```python\n{draft}\n```\nDone.").split() == program(task, draft).split()
