"""Time the grading of reference solutions, beside human-eval and EvalPlus.

    scripts/benchmark grading HumanEval.jsonl.gz --human-eval CHECKOUT \\
        --plus HumanEvalPlus.jsonl.gz --evalplus CHECKOUT

Every grader gets the same number of workers and a process of its own. They take turns, and the median counts. Ours has
full isolation and caches no verdict. Both EvalPlus and we compute the expected outputs before the timing begins.
HumanEval+ gets a fifth of the rounds, rounded down.
"""

import multiprocessing
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import count
from statistics import median
from time import perf_counter

from peers.graders import GradeAll, evalplus_grader, human_eval_grader

from benchmarks.common import add_rounds, print_times, take_turns

_grade_all: GradeAll  # in a grader's own process


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("humaneval", help="HumanEval.jsonl.gz")
    parser.add_argument("--plus", help="HumanEvalPlus.jsonl.gz")
    parser.add_argument("--human-eval", help="a checkout of openai/human-eval")
    parser.add_argument("--evalplus", help="a checkout of evalplus/evalplus; needs --plus")
    add_rounds(parser, 15)


def run(options: Namespace) -> None:
    # The peers fork their own process for each program, and importing our graders there would slow that.
    from anchordlm.rewards import isolation
    from anchordlm.rewards.sandbox.pool import POOL_SIZE

    print(f"{POOL_SIZE} workers, isolation: {isolation()}")
    base = {"ours": partial(our_grader, "humaneval", options.humaneval)}
    plus = {"ours": partial(our_grader, "humaneval_plus", options.plus)}
    if options.human_eval:
        base["human-eval"] = partial(human_eval_grader, options.human_eval, options.humaneval, POOL_SIZE)
    if options.evalplus and options.plus:
        evalplus = partial(evalplus_grader, options.evalplus, options.plus, POOL_SIZE)
        base["EvalPlus"] = partial(evalplus, with_plus_inputs=False)
        plus["EvalPlus"] = partial(evalplus, with_plus_inputs=True)
    race("HumanEval", base, options.rounds)
    if options.plus and options.rounds >= 5:
        race("HumanEval+", plus, options.rounds // 5)


def our_grader(env: str, path: str) -> GradeAll:
    from anchordlm import load_env, rewards

    tasks, rounds = load_env(env, data=path, instruct=False).test, count()

    def grade_all() -> list[bool]:
        ending = f"# {next(rounds)}\n"  # so that not even a parse is cached
        verdicts = rewards.verdicts(tasks, [f"{task.reference}\n{ending}" for task in tasks], remember=False)
        return [verdict.status == "passed" for verdict in verdicts]

    return grade_all


def race(title: str, graders: dict[str, partial[GradeAll]], rounds: int) -> None:
    with ExitStack() as stack:
        jobs = {}
        for name, make_grader in graders.items():
            process = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            process.submit(_warm_up, make_grader).result()
            jobs[name] = partial(_time_round_in, process)
        results = take_turns(jobs, rounds)
    times, notes = {}, {}
    for name, runs in results.items():
        times[name], passed = [seconds for seconds, _ in runs], runs[-1][1]
        notes[name] = f"{len(passed) / median(times[name]):.1f} a second, {sum(passed)} of {len(passed)} passed"
    print_times(title, times, notes)


def _warm_up(make_grader: Callable[[], GradeAll]) -> None:
    global _grade_all
    multiprocessing.set_start_method("fork", force=True)  # as the peers expect
    _grade_all = make_grader()
    _grade_all()


def _time_round_in(process: ProcessPoolExecutor) -> tuple[float, list[bool]]:
    return process.submit(_time_round).result()


def _time_round() -> tuple[float, list[bool]]:
    start = perf_counter()
    passed = _grade_all()
    return perf_counter() - start, passed
