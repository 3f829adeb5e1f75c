"""Call human-eval's and EvalPlus's graders, unchanged, from checkouts. `scripts/benchmark grading` times them."""

import gzip
import json
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing.util import Finalize
from typing import Any

GradeAll = Callable[[], list[bool]]  # grades every reference, and returns whether each passed
_evalplus_jobs: list[tuple[Any, ...]] = []


def read_records(path: str) -> list[dict[str, Any]]:
    """Read a publisher's .jsonl.gz file."""
    with gzip.open(path) as lines:
        return [json.loads(line) for line in lines]


def human_eval_grader(checkout: str, path: str, workers: int) -> GradeAll:
    sys.path.append(checkout)
    from human_eval.execution import check_correctness

    def passes(problem: dict[str, Any]) -> bool:
        return check_correctness(problem, problem["canonical_solution"], 3)["passed"]

    problems, threads = read_records(path), ThreadPoolExecutor(workers)
    return lambda: list(threads.map(passes, problems))


def evalplus_grader(checkout: str, path: str, workers: int, with_plus_inputs: bool) -> GradeAll:
    sys.path.append(checkout)
    from evalplus.gen.util import trusted_exec

    for problem in read_records(path):
        code, entry = problem["prompt"] + problem["canonical_solution"], problem["entry_point"]
        inputs = problem["base_input"] + (problem["plus_input"] if with_plus_inputs else [])
        inputs = list({repr(arguments): arguments for arguments in inputs}.values())  # we drop repeats too
        expected, seconds = trusted_exec(code, inputs, entry, record_time=True)
        _evalplus_jobs.append(("humaneval", code, inputs, entry, expected, problem["atol"], seconds, True))
    processes = ProcessPoolExecutor(workers)  # they are forked, so they have the jobs without being sent them
    Finalize(processes, processes.shutdown, exitpriority=100)
    return lambda: list(processes.map(_passes_evalplus, range(len(_evalplus_jobs))))


def _passes_evalplus(index: int) -> bool:
    from evalplus.eval import untrusted_check

    return untrusted_check(*_evalplus_jobs[index])[0] == "pass"
