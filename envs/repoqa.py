"""RepoQA's search for a needle function (Liu et al., 2024): given its description, find it in a repository's code."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, Literal, get_args

from pydantic import Field

from anchordlm import InputError, Splits, Task
from anchordlm.envs.budgets import Context, Count, fitting, line_counter
from anchordlm.envs.sources import SourceRecord, convert
from anchordlm.rewards.similarity import Needle, comment_mark
from anchordlm.utils.files import read_rows

Language = Literal["python", "cpp", "java", "typescript", "rust", "go"]
_REQUEST = "One function in the code matches the description. Copy that function exactly, in a block fenced by ```."


def repoqa(
    data: str | None = None,
    context: Context = 16384,
    languages: Annotated[list[Language], Field(min_length=1)] | None = None,
    threshold: Annotated[float, Field(ge=0, le=1)] = 0.8,
    tokenizer: str | None = None,
) -> Splits:
    """`context` counts the tokens of code around and in the needle. The tasks are the same at every length."""
    if data is None:
        raise InputError(
            "RepoQA isn't on the hub. Download repoqa-2024-06-23.json.gz from the releases of "
            "github.com/evalplus/repoqa_release, and add env.data=PATH, or --data PATH for `score`."
        )
    read = partial(_tasks, context=context, threshold=threshold, count=line_counter(tokenizer))
    expected = "a RepoQA repository, with repo, content, dependency and needles"
    tasks = [task for group in convert(_repositories(data, languages), read, expected) for task in group]
    if not tasks:
        raise InputError(f"No repository in {data} has needles. Use the released file, which has them.")
    return Splits([], [], tasks)


def _repositories(data: str, languages: Sequence[str] | None) -> Iterator[SourceRecord]:
    for where, record, _ in read_rows(data, ["python"]):
        if not record.keys() <= set(get_args(Language)) or not all(
            isinstance(value, list) for value in record.values()
        ):
            raise InputError(f"{where} isn't RepoQA's object, which maps languages such as python to repositories.")
        if absent := set(languages or ()) - record.keys():
            raise InputError(f"{data} has no {min(absent)} repository. Take it out of env.languages.")
        for language in (name for name in record if not languages or name in languages):
            for number, repository in enumerate(record[language], 1):
                yield SourceRecord(
                    f"{data}, {language} repository {number}", None, {"language": language, "it": repository}
                )


def _tasks(row: SourceRecord, context: int, threshold: float, count: Count) -> list[Task]:
    language, repository = row.fields["language"], row.fields["it"]
    content, needles = repository["content"], repository.get("needles") or []
    lines: list[str] = []
    starts = {}
    for path in _in_order(content, repository["dependency"]) if needles else ():
        starts[path] = len(lines) + 1
        lines += [f"{comment_mark(language)} Path: {path}", *content[path].split("\n")]
    spans = {needle["name"]: _span(needle, starts[needle["path"]], content[needle["path"]]) for needle in needles}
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
                f"{_REQUEST}\n\n{code}\n\nDescription:\n{needle['description'].strip()}\n\n{_REQUEST}",
                reference=f"```{language}\n{functions[name]}\n```",
                verifier=Needle(name, functions, language, threshold),
                metadata={"language": language, "repo": repository["repo"], "depth": depth},
            )
        )
    return tasks


def _span(needle: Mapping[str, Any], offset: int, text: str) -> slice:
    start, end = needle["start_line"], needle["end_line"]
    if not 0 <= start < end <= text.count("\n") + 1:
        raise InputError(f"{needle['path']} has no lines {start} to {end} for the needle {needle['name']}.")
    return slice(offset + start, offset + end)


def _in_order(content: Mapping[str, str], dependency: Mapping[str, list[str]]) -> list[str]:
    """Each file after those that it imports, as far as cycles allow."""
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
    """Whole lines, with the needle's middle at `depth`. What one side can't use goes to the other."""
    size, before, after = sum(sizes[needle]), sizes[: needle.start][::-1], sizes[needle.stop :]
    spare = context - size
    above = fitting(before, min(spare, max(context * depth - size / 2, spare - sum(after))))
    below = fitting(after, spare - sum(before[:above]))
    return slice(needle.start - above, needle.stop + below)
