"""Programs graded a second, beside human-eval and EvalPlus.

    python scripts/benchmark_grading.py HumanEval.jsonl.gz --human-eval CHECKOUT \\
        --plus HumanEvalPlus.jsonl.gz --evalplus CHECKOUT

Every grader gets the references, the same number of workers and a process of its own. Rounds take turns, and the
median counts. Ours has full isolation and remembers no verdict. Both EvalPlus and we compute expected outputs first.
"""

import argparse
import gzip
import json
import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

from checkouts import export

Round = Callable[[], list[bool]]
_round: Round
_jobs: list[tuple[Any, ...]] = []


def records(path: str) -> list[dict[str, Any]]:
    with gzip.open(path) as lines:
        return list(map(json.loads, lines))


def ours(path: str, workers: int, env: str, inputs: str, package: str | None = None) -> Round:
    sys.path[:0] = [package] if package else []
    from anchordlm import load_env, rewards

    tasks = load_env(env, data=path, instruct=False).test
    turns = iter(range(10**6))

    def grade() -> list[bool]:
        ending = f"# {next(turns)}\n"  # so that not even a parse is remembered
        found = rewards.verdicts(tasks, [f"{task.reference}\n{ending}" for task in tasks], remember=False)
        return [each.status == "passed" for each in found]

    return grade


def human_eval(path: str, workers: int, checkout: str, inputs: str) -> Round:
    sys.path.append(checkout)
    from human_eval.execution import check_correctness

    problems, threads = records(path), ThreadPoolExecutor(workers)
    return lambda: list(
        threads.map(lambda each: check_correctness(each, each["canonical_solution"], 3)["passed"], problems)
    )


def evalplus(path: str, workers: int, checkout: str, inputs: str) -> Round:
    sys.path.append(checkout)
    from evalplus.gen.util import trusted_exec

    for each in records(path):
        code, entry = each["prompt"] + each["canonical_solution"], each["entry_point"]
        given = each["base_input"] + (each["plus_input"] if inputs == "all" else [])
        given = list({repr(arguments): arguments for arguments in given}.values())  # as we drop repeats
        expected, seconds = trusted_exec(code, given, entry, record_time=True)
        _jobs.append(("humaneval", code, given, entry, expected, each["atol"], seconds, True))
    processes = ProcessPoolExecutor(workers)  # forked now, so they have the jobs without being sent them
    multiprocessing.util.Finalize(processes, processes.shutdown, exitpriority=100)
    return lambda: list(processes.map(_evalplus_job, range(len(_jobs))))


def _evalplus_job(index: int) -> bool:
    from evalplus.eval import untrusted_check

    return untrusted_check(*_jobs[index])[0] == "pass"


def prepare(make: Callable[..., Round], *arguments: Any) -> None:
    global _round
    multiprocessing.set_start_method("fork", force=True)  # as the peers expect
    _round = make(*arguments)
    _round()


def timed() -> tuple[float, int, int]:
    start = perf_counter()
    passed = _round()
    return len(passed) / (perf_counter() - start), sum(passed), len(passed)


def race(title: str, rounds: int, graders: dict[str, tuple[Any, ...]]) -> None:
    with ExitStack() as stack:
        homes = {
            name: stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))) for name in graders
        }
        for name, home in homes.items():
            home.submit(prepare, *graders[name]).result()
        results = [{name: home.submit(timed).result() for name, home in homes.items()} for _ in range(rounds)]
    print(title)
    rates = {name: [each[name][0] for each in results] for name in graders}
    for name, each in rates.items():
        ratio = median(rates["anchordlm"]) / median(each)
        print(f"  {name:<11}{median(each):7.1f}/s ({min(each):.1f} to {max(each):.1f}), ours {ratio:.2f}x,", end=" ")
        print("{} of {} passed".format(*results[-1][name][1:]), flush=True)


def main() -> None:
    from anchordlm.rewards import isolation
    from anchordlm.rewards.sandbox.pool import SIZE

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("humaneval", help="HumanEval.jsonl.gz")
    parser.add_argument("--plus", help="HumanEvalPlus.jsonl.gz")
    parser.add_argument("--human-eval", help="a checkout of openai/human-eval")
    parser.add_argument("--evalplus", help="a checkout of evalplus/evalplus; needs --plus")
    parser.add_argument("--rounds", type=int, default=15, help="on HumanEval; a fifth as many on HumanEval+")
    parser.add_argument("--commit", help="an earlier commit of ours, to time on HumanEval too")
    options = parser.parse_args()
    print(f"{SIZE} workers, isolation: {isolation()}")
    base = {"anchordlm": (ours, options.humaneval, SIZE, "humaneval", "base")}
    full = {"anchordlm": (ours, options.plus, SIZE, "humaneval_plus", "all")}
    if options.human_eval:
        base["human-eval"] = (human_eval, options.humaneval, SIZE, options.human_eval, "base")
    if options.evalplus and options.plus:
        base["EvalPlus"] = (evalplus, options.plus, SIZE, options.evalplus, "base")
        full["EvalPlus"] = (evalplus, options.plus, SIZE, options.evalplus, "all")
    with TemporaryDirectory() as folder:
        if options.commit:
            base[options.commit] = (*base["anchordlm"], str(export(options.commit, Path(folder)) / "package"))
        race("HumanEval", options.rounds, base)
    if options.plus and options.rounds >= 5:
        race("HumanEval+", options.rounds // 5, full)


if __name__ == "__main__":
    main()
