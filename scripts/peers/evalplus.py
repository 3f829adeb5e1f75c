"""Mutate references, grade them with EvalPlus and with us, and list each verdict that differs.

    scripts/check_against evalplus humaneval HumanEvalPlus.jsonl.gz --evalplus CHECKOUT
    scripts/check_against evalplus mbpp MbppPlus.jsonl.gz --evalplus CHECKOUT

EvalPlus runs the mutants in its own way, outside our sandbox. Each is a reference with one operator or number changed.
"""

import random
import sys
from argparse import ArgumentParser, Namespace
from collections import Counter

from anchordlm import load_env, rewards
from peers.graders import read_records
from peers.verdicts import mutate, print_agreement

SLOWEST = 1.0  # seconds; slower references are skipped, to keep the run short


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("dataset", choices=["humaneval", "mbpp"])
    parser.add_argument("data", help="the publisher's file")
    parser.add_argument("--evalplus", required=True, help="a checkout of evalplus/evalplus, with its dependencies")
    parser.add_argument("--seed", type=int, default=0)


def run(options: Namespace) -> None:
    sys.path.append(options.evalplus)
    from evalplus.data.mbpp import mbpp_deserialize_inputs
    from evalplus.eval import MBPP_OUTPUT_NOT_NONE_TASKS, untrusted_check
    from evalplus.gen.util import trusted_exec

    records, rng = read_records(options.data), random.Random(options.seed)
    tally: Counter[tuple[bool, bool]] = Counter()
    for record, task in zip(records, load_env(f"{options.dataset}_plus", data=options.data).test, strict=True):
        assert task.reference is not None
        mutant = mutate(task.reference, rng)
        if not mutant or rewards.verdicts([task], [task.reference])[0].cpu_seconds > SLOWEST:
            continue
        entry, inputs = record["entry_point"], [*record["base_input"], *record["plus_input"]]
        if options.dataset == "mbpp":
            inputs = mbpp_deserialize_inputs(task.task_id, inputs)
        expected, seconds = trusted_exec(task.reference, inputs, entry, True, entry in MBPP_OUTPUT_NOT_NONE_TASKS)
        theirs, _ = untrusted_check(options.dataset, mutant, inputs, entry, expected, record["atol"], seconds, True)
        ours = rewards.verdicts([task], [mutant])[0]
        tally[theirs == "pass", ours.status == "passed"] += 1
        if (theirs == "pass") != (ours.status == "passed"):
            print(f"{task.task_id}: EvalPlus says {theirs}, we say {ours.status} {ours.detail}\n{mutant}\n", flush=True)
    print_agreement("EvalPlus", tally)
