"""Maths problems with a final answer: GSM8K, MATH-500 and a user's own."""

import re
from collections import defaultdict

from pydantic import Field, field_validator

from anchordlm import Constraint, InputError, Splits, Task
from anchordlm.envs.own import OwnRecord, Share, Text, read_own
from anchordlm.envs.sources import Hub, SourceRecord, convert, rows
from anchordlm.rewards import final_answer
from anchordlm.rewards.maths.extract_answer import MAX_ANSWER
from anchordlm.utils.files import AmbiguousNumber, Record

INSTRUCTION = "Reason step by step, and end with the final answer."
_VALIDATION = 500  # GSM8K's last training problems
_MONTH = "(?i:jan|feb|m[aä]r|apr|ma[iy]|jun|jul|aug|sep|o[ck]t|nov|de[cz])"
_DATE = r"\d\d?([/.])\d\d?\1(?:19|20)?\d\d|\d\d?月\d\d?日|\d{4}-\d\d-\d\d[ T]00:00:00"
_SIGN, _UNIT = r"[-+\N{MINUS SIGN}]?[$€£]? ?", r"(?:[eE][-+]?\d+)?(?![a-z]$)[^\d,]*"
# What spreadsheets and other countries' number formats make of a value.
_AMBIGUOUS = {
    rf"{_SIGN}(?![1-9]\d?\d?,\d{{3}}(?!\d))\d+,\d+{_UNIT}": (
        "could be a decimal or a list. Write a point, or a space after the comma."
    ),
    rf"{_SIGN}\d\d?\d?(?:\.\d{{3}})+(?:,\d+|\.\d{{3}}){_UNIT}": "has points between thousands. Write it as 1250.5.",
    rf"{_SIGN}\d\d?\d?(?:[\s'\u2019]\d{{3}})+(?:[.,]\d+)?{_UNIT}": "could be one number or several. Write it as 1250.",
    r"\((?:[\d.]+|[$€£][\d.,]+)\)|[\d.,]+-": "may be meant as negative. If so, write a minus sign before it.",
    r"-?\d\.\d{5}E\+\d\d": "looks rounded by a spreadsheet. Write all its digits, or write it with 10^.",
    rf"\d\d?(?:-|\. ?){_MONTH}[a-zé]?\.?(?:-\d{{2,4}})?|{_MONTH}-\d\d?|{_DATE}": (
        "looks like a fraction that a spreadsheet took for a date. Write the fraction, or a real date in \\text{}."
    ),
}


class _Record(OwnRecord):
    answer: Text = Field(min_length=1)

    @field_validator("answer", mode="before")
    @classmethod
    def _has_one_reading(cls, answer: object) -> object:
        if isinstance(answer, AmbiguousNumber):
            raise ValueError(f"{answer} could be a decimal or thousands. Write a point, or leave the comma out.")
        return answer


def math(
    data: str,
    test_share: Share = 0.2,
    validation_share: Share = 0.1,
    fields: dict[str, str] | None = None,
    config: str | None = None,
    skip_empty: bool = False,
) -> Splits:
    """`fields` maps our field names to the data's. `config` is for a hub set that has several."""
    shares = (test_share, validation_share)
    return read_own(data, _Record, _make_task, fields or {}, shares, config, skip_empty=skip_empty)


def gsm8k(data: str | None = None, instruction: str = INSTRUCTION) -> Splits:
    """Cobbe et al., 2021. A single file is the test split, unless "train" is in its name."""
    splits: dict[str, list[Task]] = defaultdict(list)

    def read(row: SourceRecord) -> None:
        split, question = row.split or "test", row.fields["question"].strip()
        # Calculator notes, as in <<2+3=5>>, were for the publisher's decoder.
        working, answer = re.sub(r"<<[^<>]*>>", "", row.fields["answer"]).rsplit("####", 1)
        name = f"gsm8k/{split}/".replace("test/", "") + str(len(splits[split]))
        splits[split].append(
            _problem(row.fields.get("task_id", name), question, instruction, f"{working}####{answer}", answer)
        )

    records = rows(data, Hub("openai/gsm8k", "main"), ["question", "answer"])
    convert(records, read, "a GSM8K record, with a question and an answer that ends in #### and a number")
    train = splits["train"]
    kept = len(train) - (0 if splits["validation"] else min(_VALIDATION, len(train) // 10))
    return Splits(train[:kept], splits["validation"] or train[kept:], splits["test"])


def math500(data: str | None = None, instruction: str = INSTRUCTION) -> Splits:
    """The 500 problems of MATH (Hendrycks et al., 2021) that Lightman et al., 2023, test on."""

    def read(row: SourceRecord) -> Task:
        fields = row.fields
        name = fields.get("task_id") or fields["unique_id"]
        metadata = {key: fields[key] for key in ("subject", "level") if key in fields}
        return _problem(name, fields["problem"], instruction, fields["solution"], str(fields["answer"]), **metadata)

    records = rows(data, Hub("HuggingFaceH4/MATH-500"), ["problem", "solution", "answer"])
    return Splits([], [], convert(records, read, "a MATH-500 record, with unique_id, problem, solution and answer"))


def _problem(name: object, question: str, instruction: str, solution: str, answer: str, **metadata: object) -> Task:
    prompt, metadata = f"{question}\n{instruction}".strip(), {"description": question, **metadata}
    return Task(str(name), prompt, reference=solution.strip(), answer=answer.strip(), metadata=metadata)


def _make_task(record: _Record, metadata: Record) -> Task:
    answer, reference = record.answer, record.reference
    if re.search(r"####|\\boxed", answer):  # a worked solution, as GSM8K and MATH give them
        answer, reference = final_answer(answer) or "", reference or answer
    if not 0 < len(answer) <= MAX_ANSWER or "\n" in answer.replace("\\\\\n", ""):
        raise InputError(f"The answer {record.answer!r:.60} isn't a final answer. Put the working in `reference`.")
    for pattern, cause in _AMBIGUOUS.items():
        if re.fullmatch(pattern, answer):
            raise InputError(f"The answer {answer} {cause}")
    constraints = tuple(map(Constraint.parse, record.constraints))
    return Task(record.task_id, record.prompt, (), reference, constraints=constraints, metadata=metadata, answer=answer)
