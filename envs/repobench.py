"""RepoBench's code completion (Liu et al., 2023): write a file's next line, given pieces of other files."""

import re
from functools import partial
from itertools import count as counting
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from anchordlm import InputError, Splits, Task
from anchordlm.envs.budgets import Context, Count, fitting, line_counter
from anchordlm.envs.sources import Hub, SourceRecord, convert, rows
from anchordlm.rewards.similarity import NextLine, comment_mark
from anchordlm.utils.files import Record, suffix

_REQUEST = "Write the next line of the last file, with its indent, in a block fenced by ```."
_MAX_FILE = 4 * 10**9  # characters
Level = Literal["2k", "4k", "8k", "12k", "16k", "24k", "32k", "64k", "128k"]


def repobench(
    data: str | None = None,
    language: Literal["python", "java"] = "python",
    subset: Literal["cross_file_first", "cross_file_random", "in_file"] = "cross_file_first",
    context: Context = 15800,
    levels: Annotated[list[Level], Field(min_length=1)] | None = None,
    instruct: bool = True,
    tokenizer: str | None = None,
) -> Splits:
    """`language` and `subset` choose on the hub. `levels` keeps records by their whole length; `context` cuts them."""
    if suffix(Path(data or "")) in (".csv", ".tsv"):
        raise InputError(f"{data} is a table, which keeps neither lists nor indents. Use JSON Lines or Parquet.")
    hub = Hub(f"tianyang/repobench_{language}_v1.1", split=subset, has_wrong_sizes=True)
    records = rows(data, hub, limit=_MAX_FILE)
    prompt, numbers = partial(_prompt, context=context, count=line_counter(tokenizer)), counting()

    def read(row: SourceRecord) -> Task | None:
        record, number = row.fields, next(numbers)
        if levels and record["level"] not in levels:
            return None
        file_language = "java" if record["file_path"].endswith(".java") else language
        if not record["next_line"].strip():
            raise InputError("next_line is blank, so an empty answer would pass. Leave the record out.")
        code = prompt(record, comment_mark(file_language))
        return Task(
            f"repobench/{number}",
            f"```{file_language}\n{code}```\n{_REQUEST}" if instruct else code,
            reference=record["next_line"],
            verifier=NextLine(file_language, instruct),
            metadata={key: record[key] for key in ("repo_name", "file_path", "level") if key in record},
        )

    expected = "a RepoBench record, with file_path, context, import_statement, cropped_code and next_line"
    if not (tasks := [task for task in convert(records, read, expected, keep_columns=False) if task]):
        raise InputError(f"No record has one of the levels {levels}. Add to env.levels, or leave it out.")
    return Splits([], [], tasks)


def _prompt(record: Record, mark: str, context: int, count: Count) -> str:
    """The other files give way first, from their end. Then the file itself does, from its start."""
    others = record["context"]
    if not isinstance(others, str):  # the first release has them as one text
        others = "".join(f"{mark} Path: {other['path']}\n{other['snippet']}\n\n" for other in others)
    if "repo_name" in record:
        others = f"{mark} Repo Name: {record['repo_name']}\n{others}"
    code = record["cropped_code" if "cropped_code" in record or "code" not in record else "code"].rstrip()
    file_lines = f"{mark} Path: {record['file_path']}\n{record['import_statement']}\n{code}".split("\n")
    sizes = list(map(count, file_lines))
    before = others.removesuffix("\n").split("\n") if others else []
    kept = (
        before[: fitting(map(count, before), context - sum(sizes))]
        + file_lines[-max(1, fitting(sizes[::-1], context)) :]
    )
    return re.sub(r"\n{4,}", "\n\n", "\n".join(kept) + "\n")
