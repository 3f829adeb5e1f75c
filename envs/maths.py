"""Maths problems with a final answer: GSM8K, MATH-500 and a user's own."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import PlainValidator, TypeAdapter

from anchordlm import Constraint, InputError, Splits, Task
from anchordlm.envs.own import OwnRecord, Share, Text, Texts, read_own
from anchordlm.envs.sources import Hub, SourceRecord, convert, rows
from anchordlm.rewards import final_answer
from anchordlm.rewards.maths.extract_answer import MAX_ANSWER
from anchordlm.utils.files import AmbiguousNumber, Record
from anchordlm.utils.logging import log

INSTRUCTION = "Reason step by step, and end with the final answer."
_VALIDATION = 500  # GSM8K's last training problems
_MONTH = "(?i:jan|feb|m[aä]r|apr|ma[iy]|jun|jul|aug|sep|o[ck]t|nov|de[cz])"
_DATE = r"\d\d?([/.])\d\d?\1(?:19|20)?\d\d|\d\d?月\d\d?日|\d{4}-\d\d-\d\d[ T]00:00:00"
_SIGN, _UNIT = r"[-+\N{MINUS SIGN}]?[$€£]? ?", r"(?:[eE][-+]?\d+)?(?![a-z]$)[^\d,]*"
_TWO_NUMBERS = r"-?\d+,(?!0\d)\d+"
_WORKED = r"####|\\boxed"  # marks a worked solution, as GSM8K and MATH give them
# What spreadsheets and other countries' number formats make of a value.
_AMBIGUOUS = {
    rf"{_SIGN}(?![1-9]\d?\d?,\d{{3}}(?!\d))\d+,\d+{_UNIT}": (
        "could be a decimal or a list. Set env.commas to list or decimal."
    ),
    rf"{_SIGN}\d\d?\d?(?:\.\d{{3}})+(?:,\d+|\.\d{{3}}){_UNIT}": "has points between thousands. Write it as 1250.5.",
    rf"{_SIGN}\d\d?\d?(?:[\s'\u2019]\d{{3}})+(?:[.,]\d+)?{_UNIT}": "could be one number or several. Write it as 1250.",
    r"\((?:[\d.]+|[$€£][\d.,]+)\)|[\d.,]+-": "may be meant as negative. If so, write a minus sign before it.",
    r"-?\d\.\d{5}E\+\d\d": "looks rounded by a spreadsheet. Write all its digits, or write it with 10^.",
    rf"\d\d?(?:-|\. ?){_MONTH}[a-zé]?\.?(?:-\d{{2,4}})?|{_MONTH}-\d\d?|{_DATE}": (
        "looks like a fraction that a spreadsheet took for a date. Write the fraction, or a real date in \\text{}."
    ),
}


Commas = Literal["list", "decimal"] | None
_TEXTS, _CELL = TypeAdapter(list[Text]), TypeAdapter(Texts)
Written = str | list[str]  # an answer as the data has it


def _as_written(answer: object) -> Written:
    """Take an answer that is text, a number or a list of them. A table's cell holds a list as JSON or Python does."""
    if isinstance(answer, str) and re.fullmatch(r"""(?s)\s*\[\s*(["']).*\1\s*\]\s*""", answer):
        answer = _CELL.validate_python(answer)
    if isinstance(answer, AmbiguousNumber):
        return answer
    items = _TEXTS.validate_python(answer if isinstance(answer, list) else [answer])
    return items[0] if len(set(items)) == 1 else items


class _Record(OwnRecord):
    answer: Annotated[Written, PlainValidator(_as_written)]


def math(
    data: str,
    test_share: Share = 0.2,
    validation_share: Share = 0.1,
    fields: dict[str, str] | None = None,
    config: str | None = None,
    skip_empty: bool = False,
    commas: Commas = None,
    skip_unclear: bool = False,
) -> Splits:
    """Load a user's maths problems. `fields` maps our field names to the data's, and `config` picks one of a hub set's.

    `commas` says how to read an answer such as 14,16. `skip_unclear` leaves out the answers that have two readings.
    """
    written: list[Written] = []
    causes: list[str] = []

    def read(make: Callable[[_Record, Record], Task]) -> Splits:
        return read_own(
            data, _Record, make, fields or {}, (test_share, validation_share), config, skip_empty=skip_empty
        )

    def make_or_count(record: _Record, metadata: Record) -> Task:
        written.append(record.answer)
        try:
            return _make_task(record, _read_answer(record.answer, commas, metadata), metadata)
        except _Unclear as unclear:
            causes.append(str(unclear))
            return _make_task(record, None, metadata)

    def make_or_refuse(record: _Record, metadata: Record) -> Task:
        try:
            return _make_task(record, _read_answer(record.answer, commas, metadata), metadata)
        except _Unclear as unclear:
            advice = f"Set env.skip_unclear=true to leave out unclear answers: {len(causes):,} of {len(written):,}."
            raise InputError(f"{unclear} {advice}") from None

    splits = read(make_or_count)
    if not causes:
        return splits
    if commas is None and _commas_make_lists(written):
        return math(data, test_share, validation_share, fields, config, skip_empty, "list", skip_unclear)
    if not skip_unclear or len(causes) == len(written):
        return read(make_or_refuse)  # the count is known, and this reading adds the record's place
    log.warning("Left out %s of %s records. %s", f"{len(causes):,}", f"{len(written):,}", causes[0])
    parts = (splits.train, splits.validation, splits.test)
    return Splits(*([task for task in part if task.answer is not None] for part in parts))


def gsm8k(data: str | None = None, instruction: str = INSTRUCTION) -> Splits:
    """Cobbe et al., 2021. A single file is the test split, unless "train" is in its name."""
    splits: dict[str, list[Task]] = defaultdict(list)

    def read(row: SourceRecord) -> None:
        split, question = row.split or "test", row.fields["question"].strip()
        # Calculator notes, as in <<2+3=5>>, were for the publisher's decoder.
        working, answer = re.sub(r"<<[^<>]*>>", "", row.fields["answer"]).rsplit("####", 1)
        name = f"gsm8k/{split}/".replace("test/", "") + str(len(splits[split]))
        task = _problem(row.fields.get("task_id", name), question, instruction, f"{working}####{answer}", answer)
        splits[split].append(replace(task, columns=dict(row.columns)))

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


class _Unclear(ValueError):
    """An answer has two readings, or none."""


def _commas_make_lists(written: list[Written]) -> bool:
    """Whether the data writes its decimals with points, and other lists with no space after the comma."""
    answers = [answer for answer in written if isinstance(answer, str)]
    signs = (r"(?<![\d.])\d+\.(?!\d{3}(?!\d))\d+(?![\d.])", r"^[^(\[]*(?:\d,[-\\]|\d,\d\d?,\d\d?(?!\d|,\d{3}))")
    return len(answers) == len(written) and all(any(re.search(sign, each) for each in answers) for sign in signs)


def _read_answer(written: Written, commas: Commas, metadata: Record) -> str:
    """Return the final answer, or raise `_Unclear`. OlympiadBench marks its lists with `is_multiple_answer`."""
    is_marked_list = str(metadata.get("is_multiple_answer")).lower() == "true"
    if isinstance(written, list):
        if commas != "list" and not is_marked_list:
            raise _Unclear(
                f"The answer {written!r:.60} may list parts or alternatives. For parts, set env.commas=list."
            )
        written = ", ".join(written)
    answer = (final_answer(written) or "") if re.search(_WORKED, written) else written.strip()
    if not 0 < len(answer) <= MAX_ANSWER or "\n" in answer.replace("\\\\\n", ""):
        raise _Unclear(f"The answer {written!r:.60} isn't a final answer. Put the working in `reference`.")
    if is_marked_list and re.fullmatch(r"\$?[-\d,]+\$?", answer):
        return answer.replace(",", ", ")
    if commas == "decimal" and re.fullmatch(rf"{_SIGN}\d+(?:\.\d{{3}})*,\d+{_UNIT}", answer):
        return re.sub(r"\.(?=\d)", "", answer).replace(",", ".")
    if isinstance(written, AmbiguousNumber):
        raise _Unclear(
            f"The answer {answer} could be a decimal or thousands. Leave the comma out, or set env.commas=decimal."
        )
    cause = next((cause for pattern, cause in _AMBIGUOUS.items() if re.fullmatch(pattern, answer)), None)
    is_latex = answer[0] == answer[-1] == "$"  # where a decimal comma is written {,}
    if cause and (is_latex or commas == "list") and re.fullmatch(_TWO_NUMBERS, answer.strip("$")):
        return answer.replace(",", ", ")
    if cause:
        raise _Unclear(f"The answer {answer} {cause}")
    return answer


def _make_task(record: _Record, answer: str | None, metadata: Record) -> Task:
    is_worked = isinstance(record.answer, str) and re.search(_WORKED, record.answer)
    reference = record.reference or (str(record.answer) if is_worked else None)
    constraints = tuple(map(Constraint.parse, record.constraints))
    return Task(record.task_id, record.prompt, (), reference, constraints=constraints, metadata=metadata, answer=answer)
