"""The verifiers of RepoQA, RepoBench and SWE-bench. None of them runs code.

The first two grade a reply by its similarity to real code. Only SWE-bench's own harness can judge a patch, so its
verdicts are read from the files that it leaves.

Stored runs know their tasks by the names of these classes and of their attributes, and by the verdicts that they hold.
"""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from pathlib import Path

from tree_sitter import Node

from anchordlm.anchortree import parse
from anchordlm.core.task import Task
from anchordlm.rewards.execution import Verifier
from anchordlm.rewards.languages.toolchains import blank_comments_and_strings
from anchordlm.rewards.parsing import MAX_CHARACTERS
from anchordlm.rewards.replies import code_blocks, unindent, without_thinking
from anchordlm.rewards.sandbox.protocol import Status, Verdict
from anchordlm.utils.errors import InputError
from anchordlm.utils.files import Row, read_rows
from anchordlm.utils.logging import log

_BLEU_ORDERS = 4
_BLEU_SMOOTHING = 5
_FUNCTION_NODE_TYPES = {
    "python": "function_definition",
    "cpp": "function_definition",
    "java": "method_declaration",
    "go": "function_declaration",
    "rust": "function_item",
}
_TYPESCRIPT_FUNCTION = re.compile(r"(?:async )?\bfunction \w+")
_LONG_COMMENTS = {"python": (('"""', "'''"), ('"""', "'''")), "java": (("/*",), ("*/",))}

# SWE-bench
_DIFF_START = re.compile(r"^(?:diff --git |--- \S)", re.MULTILINE)
_HUNK = re.compile(r"^@@ -(\d{1,9})(?:,(\d{1,9}))?", re.MULTILINE)
_MAX_HUNK_LINES = 200  # lines that are compared; a model may write any count in a header
_TAGGED = re.compile(r"<(patch|diff)>\n?(.*?)(?:^</\1>|</\1>\s*\Z|\Z)", re.MULTILINE | re.DOTALL)
_RESOLVED = Verdict(Status.PASSED, share=1.0)
_UNRESOLVED = Verdict(Status.WRONG_ANSWER, "the harness found the issue unresolved")
_EMPTY = Verdict(Status.SYNTAX_ERROR, "the harness found the patch empty")
_WAITING = Verdict(Status.UNJUDGED, "env.results holds no verdict of the harness on this patch")
_LOGGED = {
    ">>>>> Patch Apply Failed": Verdict(Status.SYNTAX_ERROR, "the harness couldn't apply the patch"),
    "Test timed out after": Verdict(Status.TIMEOUT, "the tests ran out of time in the harness"),
}


def comment_mark(language: str) -> str:
    return "#" if language == "python" else "//"


def bleu(candidate: str, reference: str) -> float:
    """Return sentence BLEU-4 over words, with the fourth smoothing of Chen and Cherry (2014) in NLTK's form."""
    words_given, words_wanted = candidate.split(), reference.split()
    logs, misses = [], 0
    for order in range(1, _BLEU_ORDERS + 1):
        grams, known = _ngrams(words_given, order), _ngrams(words_wanted, order)
        hits: float = (grams & known).total()
        if not hits and order == 1:
            return 0.0
        if not hits:
            misses += 1
            hits = math.log(len(words_given)) / (_BLEU_SMOOTHING * 2**misses)
        if hits:  # still none for a single word
            logs.append(math.log(hits / max(1, grams.total())))
    return math.exp(min(0.0, 1 - len(words_wanted) / len(words_given)) + math.fsum(logs) / _BLEU_ORDERS)


def _ngrams(words: list[str], order: int) -> Counter[tuple[str, ...]]:
    return Counter(zip(*(words[start:] for start in range(order)), strict=False))


def edit_similarity(line: str, reference: str) -> float:
    """Return difflib's ratio, rounded to a whole percent, as fuzzywuzzy does without python-Levenshtein."""
    return round(100 * SequenceMatcher(None, reference, line).ratio()) / 100


@dataclass(frozen=True, eq=False)
class Needle(Verifier):
    """RepoQA's verifier. A function passes if, by BLEU, it is nearest to the needle `name` and reaches `threshold`."""

    _stored_name = "Needle"  # in fingerprints, which must survive a renaming

    name: str
    needles: Mapping[str, str]
    language: str
    threshold: float

    def answer(self, text: str) -> str:
        """Return the first function in a closed block, or else the first such block, or else the whole reply."""
        text = without_thinking(text)[:MAX_CHARACTERS].encode(errors="replace").decode().strip()
        code = [block.code for block in code_blocks(text) if block.is_closed]
        return next(filter(None, map(self._first_function, code)), code[0] if code else text)

    def __call__(self, task: Task, text: str) -> Verdict:
        answer = self.answer(text)
        scores = {name: bleu(answer, code) for name, code in self.needles.items()}
        nearest, score = max(scores, key=scores.__getitem__), scores[self.name]
        is_nearest = nearest == self.name and score > 0
        passed = is_nearest and score >= self.threshold
        measures = {"BLEU": score, "nearest": float(is_nearest), f"pass at {self.threshold:g}": float(passed)}
        if passed:
            return Verdict(Status.PASSED, share=1.0, measures=measures)
        if is_nearest:
            detail = f"its BLEU with {self.name} is {score:.3f}, under the threshold of {self.threshold:g}"
        else:
            detail = f"it is nearer to {nearest} than to {self.name}" if scores[nearest] else "it is like no needle"
        return Verdict(Status.WRONG_ANSWER, detail, score if is_nearest else 0.0, measures=measures)

    def _first_function(self, code: str) -> str:
        if self.language == "typescript":
            return _first_typescript_function(code)
        try:
            stack = [parse(code, self.language)] if self.language in _FUNCTION_NODE_TYPES else []
        except InputError:  # too deep to parse
            return ""
        while stack:
            node = stack.pop()
            if node.type == _FUNCTION_NODE_TYPES[self.language] and (self.language != "cpp" or _has_plain_name(node)):
                return (node.text or b"").decode()
            stack += reversed(node.children)
        return ""


def _first_typescript_function(code: str) -> str:
    """Find a function without a grammar. It ends at the first outermost brace that ends a line."""
    plain, depth = blank_comments_and_strings(code, long_quotes=True), 0
    if start := _TYPESCRIPT_FUNCTION.search(plain):
        for bracket in re.compile(r"[({]|\)|\}(?P<is_last>[ ;\r]*+$)?", re.MULTILINE).finditer(plain, start.end()):
            depth += 1 if bracket[0] in "({" else -1
            if not depth and bracket["is_last"] is not None:
                return code[start.start() : bracket.start() + 1]
    return ""


def _has_plain_name(function: Node) -> bool:
    """Return whether RepoQA takes this C++ function. It takes no method, and none that returns a pointer."""
    declarator = function.child_by_field_name("declarator")
    if declarator is None or declarator.type != "function_declarator":
        return False
    name = declarator.child_by_field_name("declarator")
    return name is not None and name.type == "identifier"


@dataclass(frozen=True)
class NextLine(Verifier):
    """RepoBench's verifier. A line passes if it has the reference's words. With `is_reply`, it may be in a fence."""

    _stored_name = "NextLine"  # in fingerprints, which must survive a renaming

    language: str
    is_reply: bool

    def answer(self, text: str) -> str:
        """Return the first line that is neither blank nor a comment, or else the first line."""
        if self.is_reply:
            text = without_thinking(text)
            text = next((block.code for block in code_blocks(text[:MAX_CHARACTERS])), text)
        lines, in_comment = text[:MAX_CHARACTERS].lstrip("\n").split("\n"), False
        openers, closers = _LONG_COMMENTS[self.language]
        for line in lines:
            stripped = line.strip()
            if in_comment:
                in_comment = not stripped.endswith(closers)
            elif stripped.startswith(openers):  # as in RepoBench, it can't end on the line where it starts
                in_comment = True
            elif stripped and not stripped.startswith(comment_mark(self.language)):
                return line
        return lines[0]

    def __call__(self, task: Task, text: str) -> Verdict:
        line, reference = self.answer(text), task.reference or ""
        passed, similarity = line.split() == reference.split(), edit_similarity(line, reference)
        measures = {"exact match": float(passed), "edit similarity": similarity}
        if passed:
            return Verdict(Status.PASSED, share=1.0, measures=measures)
        return Verdict(Status.WRONG_ANSWER, f"the next line is {reference.strip():.200}", similarity, measures=measures)


def extract_patch(text: str) -> str:
    """Return the patch in a reply, or "". It may be bare, in tags, in fences, or after prose."""
    if _DIFF_START.match(text):
        return text.removesuffix("\n") + "\n"
    text = without_thinking(text)
    tagged = [body for _, body in _TAGGED.findall(text)]
    blocks = code_blocks(text)
    closed = [unindent(block.code) for block in blocks if block.is_closed]
    for places in (tagged, closed, [unindent(block.code) for block in blocks], [text]):
        diffs = [place[start.start() :] for place in places if (start := _DIFF_START.search(place))]
        if diffs:  # tags may hold a fence
            return _combined([re.split(r"(?m)^```", diff)[0].removesuffix("\n") + "\n" for diff in diffs])
    return ""


def _combined(diffs: list[str]) -> str:
    """Join diffs into one patch. Of two changes to the same lines of a file, the later one is kept."""
    kept: list[str] = []
    taken: set[tuple[str, int]] = set()
    for diff in reversed(diffs):
        changes = {change: _changed_lines(change) for change in _by_file(diff)}
        kept += reversed([change for change, lines in changes.items() if taken.isdisjoint(lines)])
        taken.update(*changes.values())
    return "".join(reversed(kept))


def _by_file(diff: str) -> list[str]:
    header = "diff --git " if diff.startswith("diff") else r"--- \S.*\n\+\+\+ "
    return re.split(f"(?m)^(?={header})", diff)


def _changed_lines(change: str) -> set[tuple[str, int]]:
    """Return the lines that one file's hunks cover, each as the file's path and the line's old number."""
    path = "".join(re.findall(r"(?m)^\+\+\+ (\S+)", change)[:1])
    hunks = [(int(start), min(int(count or 1), _MAX_HUNK_LINES)) for start, count in _HUNK.findall(change)]
    return {(path, line) for start, count in hunks for line in range(start, start + max(count, 1))}


def is_patch_task(task: Task) -> bool:
    return isinstance(task.verifier, Harness)


def with_prediction(task: Task, model: str, patch: str) -> Task:
    """Return the task with the model's name and the patch that the harness was given.

    The summary of a harness's run identifies a patch only by the model's name.
    """
    return replace(task, metadata={**task.metadata, "prediction": (model.replace("/", "__"), patch)})


class Harness(Verifier):
    """SWE-bench's verifier, which looks up the verdicts that the benchmark's own harness has given.

    `results` is a run's summary, or a folder with summaries or logs. Of two verdicts on one patch, the later one holds.
    """

    _stored_name = "Harness"  # in fingerprints, which must survive a renaming

    def __init__(self, results: str | None, errors_fail: bool) -> None:
        status = Status.EXCEPTION if errors_fail else Status.UNJUDGED
        self.error = Verdict(status, "the harness met an error; run it again, or set errors_fail=true on the env")
        self.by_patch: dict[tuple[str, str], Verdict] = {}  # the keys of all three start with the instance's id
        self.by_model: dict[tuple[str, str], Verdict] = {}
        self.shown: dict[tuple[str, str], set[str]] = {}  # the patches that the logs have under a model's name
        if results is not None:
            self._read(Path(results).expanduser())

    def answer(self, text: str) -> str:
        return extract_patch(text)

    def __call__(self, task: Task, text: str) -> Verdict:
        model, patch = task.metadata.get("prediction") or ("", extract_patch(text))
        reports = [self.by_patch.get((task.task_id, patch))]
        if patch in self.shown.get((task.task_id, model), {patch}):  # else the summary is of another patch
            reports.append(self.by_model.get((task.task_id, model)))
        known = [verdict for verdict in reports if verdict and (verdict is not _EMPTY or not patch)]
        if not patch and not any(verdict is _EMPTY for verdict in known):  # the harness never runs an empty patch
            return _WAITING
        return min(known, key=lambda verdict: verdict is self.error, default=_WAITING)

    def _read(self, path: Path) -> None:
        if not path.exists():
            raise InputError(f"There is no {path} for env.results. Name the folder that the harness ran in.")
        if path.is_file() and not self._read_summary(path):
            raise InputError(
                f"{path} isn't a run's summary, with resolved_ids. Name the folder that the harness ran in."
            )
        if path.is_dir():
            for summary in _by_age(path, "*.*.json", "*/*.*.json"):
                self._read_summary(summary)
            for patch in _by_age(path, "**/patch.diff"):
                self._read_logs(patch)
        if not self.by_patch and not self.by_model:
            log.warning("%s holds no report of the SWE-bench harness yet.", path)

    def _read_summary(self, path: Path) -> bool:
        """Read MODEL.RUN_ID.json, and return whether it is a summary. A list that it lacks counts as empty."""
        row = next(read_rows(str(path)), Row("", {}, {}))
        report = row.fields
        lists = {
            "unresolved_ids": _UNRESOLVED,
            "resolved_ids": _RESOLVED,
            "empty_patch_ids": _EMPTY,
            "error_ids": self.error,
            "infra_failure_ids": self.error,  # these are also in one of the lists above
        }
        if "resolved_ids" not in report:
            return False
        if path.name.count(".") < 2:
            raise InputError(f"The model's name is read from the name of {path}. Call it MODEL.RUN_ID.json again.")
        if wrong := [name for name in lists if not isinstance(report.get(name, []), list)]:
            raise InputError(f"{row.where}: {wrong[0]} must be a list of instance ids, as the harness writes it.")
        by_instance = {str(instance): verdict for name, verdict in lists.items() for instance in report.get(name, [])}
        for instance, verdict in by_instance.items():
            self._keep(self.by_model, (instance, path.stem.rpartition(".")[0]), verdict)
        return True

    def _read_logs(self, path: Path) -> None:
        """Read the logs beside RUN_ID/MODEL/INSTANCE/patch.diff. No report means that the harness failed or is busy."""
        folder, patch = path.resolve().parent, path.read_bytes().decode(errors="replace")
        report, notes, verdict = folder / "report.json", folder / "run_instance.log", None
        if report.is_file() and report.stat().st_size:
            row = next(read_rows(str(report)), Row(str(report), {}, {}))
            outcome = row.fields.get(folder.name.lower())
            if not isinstance(outcome, dict) or not isinstance(outcome.get("resolved"), bool):
                raise InputError(
                    f"{row.where} doesn't say whether {folder.name} is resolved. Delete it, and judge again."
                )
            failed = self.error if outcome.get("infra_failure") else _UNRESOLVED
            verdict = _RESOLVED if outcome["resolved"] else failed
        elif notes.is_file():
            text = notes.read_text(encoding="utf-8", errors="replace")
            verdict = next((each for sign, each in _LOGGED.items() if sign in text), None)
        self.shown.setdefault((folder.name, folder.parent.name), set()).add(patch)
        if verdict:
            self._keep(self.by_patch, (folder.name, patch), verdict)

    def _keep(self, verdicts: dict[tuple[str, str], Verdict], key: tuple[str, str], verdict: Verdict) -> None:
        """Record a verdict, unless it is an error and there is a verdict already."""
        if verdict is not self.error or key not in verdicts:
            verdicts[key] = verdict


def _by_age(folder: Path, *patterns: str) -> list[Path]:
    paths = (path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
    return sorted(paths, key=lambda path: (path.stat().st_mtime, path))
