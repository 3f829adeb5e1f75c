"""Patches, which only SWE-bench's own harness can judge. Its verdicts are read from the files that it leaves."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from anchordlm import InputError, Task
from anchordlm.rewards.fences import code_blocks, unindent, without_thinking
from anchordlm.rewards.sandbox.jobs import Status, Verdict
from anchordlm.rewards.verifier import Verifier
from anchordlm.utils.files import Row, read_rows
from anchordlm.utils.logging import log

_START = re.compile(r"^(?:diff --git |--- \S)", re.MULTILINE)
_HUNK = re.compile(r"^@@ -(\d{1,9})(?:,(\d{1,9}))?", re.MULTILINE)
_LONGEST_HUNK = 200  # lines that are compared; a model may write any count in a header
_TAGGED = re.compile(r"<(patch|diff)>\n?(.*?)(?:^</\1>|</\1>\s*\Z|\Z)", re.MULTILINE | re.DOTALL)
_RESOLVED = Verdict(Status.PASSED, share=1.0)
_UNRESOLVED = Verdict(Status.WRONG_ANSWER, "the harness found the issue unresolved")
_EMPTY = Verdict(Status.SYNTAX_ERROR, "the harness found the patch empty")
_WAITING = Verdict(Status.UNJUDGED, "env.results holds no verdict of the harness on this patch")
_LOGGED = {
    ">>>>> Patch Apply Failed": Verdict(Status.SYNTAX_ERROR, "the harness couldn't apply the patch"),
    "Test timed out after": Verdict(Status.TIMEOUT, "the tests ran out of time in the harness"),
}


def patch_in(text: str) -> str:
    """Return a bare diff as it is, or the diffs in a reply's tags or fences, or the one after its talk, or nothing."""
    if _START.match(text):
        return text.removesuffix("\n") + "\n"
    text = without_thinking(text)
    tagged = [body for _, body in _TAGGED.findall(text)]
    blocks = code_blocks(text)
    closed = [unindent(block.code) for block in blocks if block.is_closed]
    for places in (tagged, closed, [unindent(block.code) for block in blocks], [text]):
        diffs = [place[start.start() :] for place in places if (start := _START.search(place))]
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
    """Name each line that one file's hunks cover, by the file's path and the line's old number."""
    path = "".join(re.findall(r"(?m)^\+\+\+ (\S+)", change)[:1])
    hunks = [(int(start), min(int(count or 1), _LONGEST_HUNK)) for start, count in _HUNK.findall(change)]
    return {(path, line) for start, count in hunks for line in range(start, start + max(count, 1))}


def is_patch(task: Task) -> bool:
    return isinstance(task.verifier, Harness)


def submitted(task: Task, model: str, patch: str) -> Task:
    """The task with a prediction, as the harness was given it. A run's summary knows it only by the model's name."""
    return replace(task, metadata={**task.metadata, "prediction": (model.replace("/", "__"), patch)})


class Harness(Verifier):
    """`results` is a run's summary, or a folder with summaries or logs. Of two verdicts, the later one holds."""

    def __init__(self, results: str | None, errors_fail: bool) -> None:
        status = Status.EXCEPTION if errors_fail else Status.UNJUDGED
        self.error = Verdict(status, "the harness met an error; run it again, or set errors_fail=true on the env")
        self.by_patch: dict[tuple[str, str], Verdict] = {}  # with the instance first
        self.by_model: dict[tuple[str, str], Verdict] = {}
        self.shown: dict[tuple[str, str], set[str]] = {}  # the patches that the logs have under a model's name
        if results is not None:
            self._read(Path(results).expanduser())

    def answer(self, text: str) -> str:
        return patch_in(text)

    def __call__(self, task: Task, text: str) -> Verdict:
        model, patch = task.metadata.get("prediction") or ("", patch_in(text))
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
        """It is called MODEL.RUN_ID.json. The lists that a release of the harness lacks count as empty."""
        where, report, _ = next(read_rows(str(path)), Row("", {}, {}))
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
            raise InputError(f"Only its name tells whose results {path} holds. Call it MODEL.RUN_ID.json again.")
        if wrong := [name for name in lists if not isinstance(report.get(name, []), list)]:
            raise InputError(f"{where}: {wrong[0]} must be a list of instance ids, as the harness writes it.")
        by_instance = {str(instance): verdict for name, verdict in lists.items() for instance in report.get(name, [])}
        for instance, verdict in by_instance.items():
            self._keep(self.by_model, (instance, path.stem.rpartition(".")[0]), verdict)
        return True

    def _read_logs(self, path: Path) -> None:
        """`path` is RUN_ID/MODEL/INSTANCE/patch.diff. With no report, the harness failed or is still at work."""
        folder, patch = path.resolve().parent, path.read_bytes().decode(errors="replace")
        report, notes, verdict = folder / "report.json", folder / "run_instance.log", None
        if report.is_file() and report.stat().st_size:
            where, record, _ = next(read_rows(str(report)), Row(str(report), {}, {}))
            outcome = record.get(folder.name.lower())
            if not isinstance(outcome, dict) or not isinstance(outcome.get("resolved"), bool):
                raise InputError(f"{where} doesn't say whether {folder.name} is resolved. Delete it, and judge again.")
            verdict = _RESOLVED if outcome["resolved"] else self.error if outcome.get("infra_failure") else _UNRESOLVED
        elif notes.is_file():
            text = notes.read_text(encoding="utf-8", errors="replace")
            verdict = next((each for sign, each in _LOGGED.items() if sign in text), None)
        self.shown.setdefault((folder.name, folder.parent.name), set()).add(patch)
        if verdict:
            self._keep(self.by_patch, (folder.name, patch), verdict)

    def _keep(self, verdicts: dict[tuple[str, str], Verdict], key: tuple[str, str], verdict: Verdict) -> None:
        if verdict is not self.error or key not in verdicts:
            verdicts[key] = verdict


def _by_age(folder: Path, *patterns: str) -> Iterator[Path]:
    paths = (path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
    yield from sorted(paths, key=lambda path: (path.stat().st_mtime, path))
