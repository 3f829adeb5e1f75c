"""Benchmarks whose tasks are set in a whole repository: RepoQA, RepoBench and SWE-bench."""

import itertools
import math
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import Field
from tokenizers import Tokenizer

from anchordlm.core.task import Splits, Task
from anchordlm.envs.sources import HubSet, convert_rows, load_rows
from anchordlm.rewards.verifiers import Harness, Needle, NextLine, comment_mark, extract_patch
from anchordlm.utils.errors import InputError
from anchordlm.utils.files import Record, Row, read_rows, suffix
from anchordlm.utils.logging import log

Context = Annotated[int, Field(ge=16)]
LineCounter = Callable[[str], int]
_CHARACTERS_PER_TOKEN = 4
_MAX_FILE = 4 * 10**9  # characters


def line_counter(tokenizer: str | None) -> LineCounter:
    """Return a function that counts the tokens of a line and its line break, to cut a context to a length.

    `tokenizer` is a hub id, a model's folder or a tokenizer.json. It is an option, and not the backbone's own, so that
    every backbone gets the same text.
    """
    if tokenizer is None:
        return lambda line: math.ceil((len(line) + 1) / _CHARACTERS_PER_TOKEN)
    path = Path(tokenizer, "tokenizer.json") if Path(tokenizer).is_dir() else Path(tokenizer)
    try:
        loaded = Tokenizer.from_file(str(path)) if path.exists() else Tokenizer.from_pretrained(tokenizer)
    except Exception as error:  # the library raises the bare class
        raise InputError(
            f"Can't load the tokenizer '{tokenizer}' ({error!s:.120}). Give env.tokenizer a hub id or a folder with a "
            f"tokenizer.json, or null to count {_CHARACTERS_PER_TOKEN} characters as a token."
        ) from None
    loaded.no_truncation()
    loaded.no_padding()
    return cache(lambda line: len(loaded.encode(line + "\n", add_special_tokens=False)))


def _lines_that_fit(sizes: Iterable[int], budget: float) -> int:
    """Return how many of the first lines fit in the budget."""
    return bisect_right(list(itertools.accumulate(sizes)), budget)


# RepoQA

Language = Literal["python", "cpp", "java", "typescript", "rust", "go"]
_COPY_REQUEST = (
    "One function in the code matches the description. Copy that function exactly, in a block fenced by ```."
)


def repoqa(
    data: str | None = None,
    context: Context = 16384,
    languages: Annotated[list[Language], Field(min_length=1)] | None = None,
    threshold: Annotated[float, Field(ge=0, le=1)] = 0.8,
    tokenizer: str | None = None,
) -> Splits:
    """RepoQA (Liu et al., 2024): find a described function, the needle, in a repository's code, and copy it.

    All tasks are test tasks. The reply's first function is compared by BLEU with each of the repository's needles. It
    passes if the right needle scores highest, and at least `threshold`. The request's wording, the cutting of the
    context and the search for code blocks are our own, so scores may differ from published ones. This env has not been
    run on the real data.

    Args:
        data: Required. The file from the releases of `evalplus/repoqa_release` on GitHub.
        context: How many tokens of code to show. The tasks are the same at every length.
        languages: Any of `python`, `cpp`, `java`, `typescript`, `rust` and `go`. The default is all.
        threshold: The lowest BLEU that passes.
        tokenizer: A Hub id or folder for counting tokens, so that all backbones get the same text. Without one, four
            characters count as a token.
    """
    if data is None:
        raise InputError(
            "RepoQA isn't on the hub. Download repoqa-2024-06-23.json.gz from the releases of "
            "github.com/evalplus/repoqa_release, and add env.data=PATH, or --data PATH for `score`."
        )
    read = partial(_needle_tasks, context=context, threshold=threshold, count=line_counter(tokenizer))
    expected = "a RepoQA repository, with repo, content, dependency and needles"
    tasks = [task for group in convert_rows(_repositories(data, languages), read, expected) for task in group]
    if not tasks:
        raise InputError(f"No repository in {data} has needles. Use the released file, which has them.")
    return Splits([], [], tasks)


def _repositories(data: str, languages: Sequence[str] | None) -> Iterator[Row]:
    """Yield a row for each repository in RepoQA's file, which is one object with a list for each language."""
    for row in read_rows(data, ["python"]):
        record = row.fields
        if record.keys() - get_args(Language) or not all(isinstance(value, list) for value in record.values()):
            raise InputError(f"{row.where} isn't RepoQA's object, which maps languages such as python to repositories.")
        if absent := set(languages or ()) - record.keys():
            raise InputError(f"{data} has no {min(absent)} repository. Take it out of env.languages.")
        for language in (name for name in record if not languages or name in languages):
            for number, repository in enumerate(record[language], 1):
                yield Row(f"{data}, {language} repository {number}", {"language": language, "repository": repository})


def _needle_tasks(row: Row, context: int, threshold: float, count: LineCounter) -> list[Task]:
    language, repository = row.fields["language"], row.fields["repository"]
    content, needles = repository["content"], repository.get("needles") or []
    if not needles:
        return []
    lines: list[str] = []
    starts = {}
    for path in _in_import_order(content, repository["dependency"]):
        starts[path] = len(lines) + 1
        lines += [f"{comment_mark(language)} Path: {path}", *content[path].split("\n")]
    spans = {
        needle["name"]: _needle_lines(needle, starts[needle["path"]], content[needle["path"]]) for needle in needles
    }
    if len(spans) < len(needles):
        raise InputError("Two needles have one name, which is all that tells their tasks apart. Keep one of them.")
    functions = {name: "\n".join(lines[span]) for name, span in spans.items()}
    sizes, tasks = list(map(count, lines)), []
    for index, needle in enumerate(needles):
        name, depth = needle["name"], (index + 0.5) / len(needles)
        code = "\n".join(lines[_window(sizes, spans[name], context, depth)])
        tasks.append(
            Task(
                f"{language}::{repository['repo']}::{name}",
                f"{_COPY_REQUEST}\n\n{code}\n\nDescription:\n{needle['description'].strip()}\n\n{_COPY_REQUEST}",
                reference=f"```{language}\n{functions[name]}\n```",
                verifier=Needle(name, functions, language, threshold),
                metadata={"language": language, "repo": repository["repo"], "depth": depth},
            )
        )
    return tasks


def _needle_lines(needle: Mapping[str, Any], offset: int, text: str) -> slice:
    start, end = needle["start_line"], needle["end_line"]
    if not 0 <= start < end <= text.count("\n") + 1:
        raise InputError(f"{needle['path']} has no lines {start} to {end} for the needle {needle['name']}.")
    return slice(offset + start, offset + end)


def _in_import_order(content: Mapping[str, str], dependency: Mapping[str, list[str]]) -> list[str]:
    """Order the files so that each comes after those that it imports, as far as cycles allow."""
    order, seen = [], set()
    stack = [(path, False) for path in reversed([*dependency, *content])]
    while stack:
        path, is_ready = stack.pop()
        if is_ready:
            order.append(path)
        elif path in content and path not in seen:
            seen.add(path)
            stack += [(path, True), *((needed, False) for needed in reversed(dependency.get(path, [])))]
    return order


def _window(sizes: list[int], needle: slice, context: int, depth: float) -> slice:
    """Choose the lines to show, with the needle's middle at `depth`. What one side can't use goes to the other."""
    size, before, after = sum(sizes[needle]), sizes[: needle.start][::-1], sizes[needle.stop :]
    spare = context - size
    above = _lines_that_fit(before, min(spare, max(context * depth - size / 2, spare - sum(after))))
    below = _lines_that_fit(after, spare - sum(before[:above]))
    return slice(needle.start - above, needle.stop + below)


# RepoBench

_LINE_REQUEST = "Write the next line of the last file, with its indent, in a block fenced by ```."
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
    """RepoBench (Liu et al., 2023): write a file's next line, given snippets of other files.

    All tasks are test tasks. The reply's first line of code must match the reference once both are split on white
    space. Edit similarity is also reported, using difflib. Unlike RepoBench, this env may shorten the file being
    completed to fit `context`. It has no date filter or CodeBLEU. It has not been run on the real data.

    Args:
        data: A copy of `tianyang/repobench_python_v1.1` or its Java counterpart.
        language: `python` or `java`.
        subset: The Hub split: `cross_file_first`, `cross_file_random` or `in_file`.
        context: How many tokens of code to show. The other files are cut first.
        levels: Keep only records whose `level`, their length before any cut, is in this list.
        instruct: Ask for the line in a code fence. If false, use RepoBench's own prompt.
        tokenizer: As in `repoqa`.
    """
    if suffix(Path(data or "")) in (".csv", ".tsv"):
        raise InputError(f"{data} is a table, which keeps neither lists nor indents. Use JSON Lines or Parquet.")
    hub = HubSet(f"tianyang/repobench_{language}_v1.1", split=subset, has_wrong_sizes=True)
    rows = load_rows(data, hub, limit=_MAX_FILE)
    count, numbers = line_counter(tokenizer), itertools.count()

    def read(row: Row) -> Task | None:
        record, number = row.fields, next(numbers)
        if levels and record["level"] not in levels:
            return None
        file_language = "java" if record["file_path"].endswith(".java") else language
        if not record["next_line"].strip():
            raise InputError("next_line is blank, so an empty answer would pass. Leave the record out.")
        code = _repobench_code(record, comment_mark(file_language), context, count)
        return Task(
            f"repobench/{number}",
            f"```{file_language}\n{code}```\n{_LINE_REQUEST}" if instruct else code,
            reference=record["next_line"],
            verifier=NextLine(file_language, instruct),
            metadata={key: record[key] for key in ("repo_name", "file_path", "level") if key in record},
        )

    expected = "a RepoBench record, with file_path, context, import_statement, cropped_code and next_line"
    tasks = [task for task in convert_rows(rows, read, expected, keep_columns=False) if task]
    if not tasks:
        raise InputError(f"No record has one of the levels {levels}. Add to env.levels, or leave it out.")
    return Splits([], [], tasks)


def _repobench_code(record: Record, mark: str, context: int, count: LineCounter) -> str:
    """Write a prompt's code. To fit `context`, cut the other files from their end, then the file from its start."""
    others = record["context"]
    if not isinstance(others, str):  # the first release has them as one text
        others = "".join(f"{mark} Path: {other['path']}\n{other['snippet']}\n\n" for other in others)
    if "repo_name" in record:
        others = f"{mark} Repo Name: {record['repo_name']}\n{others}"
    code = record["cropped_code" if "cropped_code" in record or "code" not in record else "code"].rstrip()
    file_lines = f"{mark} Path: {record['file_path']}\n{record['import_statement']}\n{code}".split("\n")
    sizes = list(map(count, file_lines))
    before = others.removesuffix("\n").split("\n") if others else []
    kept = before[: _lines_that_fit(map(count, before), context - sum(sizes))]
    kept += file_lines[-max(1, _lines_that_fit(sizes[::-1], context)) :]
    return re.sub(r"\n{4,}", "\n\n", "\n".join(kept) + "\n")


# SWE-bench

_DIFF_REQUEST = (
    "Write a patch that resolves this issue, as a unified diff for `git apply`, in a block fenced by ```diff."
)


def swebench(data: str | None = None, results: str | None = None, errors_fail: bool = False) -> Splits:
    """SWE-bench (Jimenez et al., 2024): write a patch for a GitHub issue. All tasks are test tasks.

    Only the official harness judges patches, so `train` refuses this env. `compare` writes the patches to its
    `predictions` folder. Run the harness on them, then run `compare` again with `results`. Until then the rollouts are
    `unjudged`. This has been tested only with a mock container.

    The prompt shows code only if the record has a `text` field, as in `princeton-nlp/SWE-bench_oracle`. That set has
    tasks that SWE-bench Verified lacks, so give the harness `--dataset_name SWE-bench/SWE-bench` for it. A reply's
    diffs together make its patch. An empty patch, or one that doesn't apply, gets the status `syntax_error`.

    Args:
        data: The default is `SWE-bench/SWE-bench_Verified`.
        results: The harness's summary, `MODEL.RUN_ID.json`, or a folder of summaries and logs. The run id must have no
            dot. Keep the summary, because only it lists empty patches.
        errors_fail: Count a harness error as a failure, as the harness does, instead of as `unjudged`.
    """
    harness = Harness(results, errors_fail)

    def read(row: Row) -> Task:
        record = row.fields
        issue = f"An issue in {record['repo']}:\n\n{record['problem_statement'].strip()}\n\n{_DIFF_REQUEST}"
        return Task(
            record["instance_id"].strip(),
            record.get("text") or issue,
            reference=extract_patch(record.get("patch", "")) or None,
            verifier=harness,
            metadata={"repo": record["repo"], "shows_code": bool(record.get("text"))},
        )

    rows = load_rows(data, HubSet("SWE-bench/SWE-bench_Verified", split="test"), ["instance_id", "repo"], _MAX_FILE)
    tasks = convert_rows(rows, read, "a SWE-bench record, with instance_id, repo and problem_statement")
    if without_code := sum(not task.metadata["shows_code"] for task in tasks):
        log.warning(
            "%d tasks show the issue but no code, so few patches will apply. Records with a `text`, such as those of "
            "princeton-nlp/SWE-bench_oracle, show the files too.",
            without_code,
        )
    return Splits([], [], tasks)
