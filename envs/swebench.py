"""SWE-bench (Jimenez et al., 2024): write a patch for an issue. The official harness judges it, somewhere else."""

from anchordlm import Splits, Task
from anchordlm.envs.sources import Hub, SourceRecord, convert, rows
from anchordlm.rewards.patches import Harness, patch_in
from anchordlm.utils.logging import log

_REQUEST = "Write a patch that resolves this issue, as a unified diff for `git apply`, in a block fenced by ```diff."
_MAX_FILE = 4 * 10**9  # characters


def swebench(data: str | None = None, results: str | None = None, errors_fail: bool = False) -> Splits:
    """`results` is where the harness left its verdicts. With `errors_fail`, an error of its own counts as a failure."""
    harness = Harness(results, errors_fail)

    def read(row: SourceRecord) -> Task:
        record = row.fields
        issue = f"An issue in {record['repo']}:\n\n{record['problem_statement'].strip()}\n\n{_REQUEST}"
        return Task(
            record["instance_id"].strip(),
            record.get("text") or issue,
            reference=patch_in(record.get("patch", "")) or None,
            verifier=harness,
            metadata={"repo": record["repo"], "shows_code": bool(record.get("text"))},
        )

    records = rows(data, Hub("SWE-bench/SWE-bench_Verified", split="test"), ["instance_id", "repo"], _MAX_FILE)
    tasks = convert(records, read, "a SWE-bench record, with instance_id, repo and problem_statement")
    if bare := sum(not task.metadata["shows_code"] for task in tasks):
        log.warning(
            "%d tasks show the issue but no code, so few patches will apply. Records with a `text`, such as those of "
            "princeton-nlp/SWE-bench_oracle, show the files too.",
            bare,
        )
    return Splits([], [], tasks)
