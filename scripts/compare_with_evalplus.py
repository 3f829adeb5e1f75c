"""Mutate references, grade them with EvalPlus and with us, and list each verdict that differs.

    python scripts/compare_with_evalplus.py humaneval HumanEvalPlus.jsonl.gz --evalplus CHECKOUT
    python scripts/compare_with_evalplus.py mbpp MbppPlus.jsonl.gz --evalplus CHECKOUT

EvalPlus runs the mutants in its own way, outside our sandbox. Each is a reference with one operator or number changed.
"""

import argparse
import gzip
import json
import random
import sys
from collections import Counter

from mutants import mutate

from anchordlm import load_env, rewards

SLOWEST = 1.0  # seconds; slower references are skipped, to keep the run short


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", choices=["humaneval", "mbpp"])
    parser.add_argument("data", help="the publisher's file")
    parser.add_argument("--evalplus", required=True, help="a checkout of evalplus/evalplus, with its needs installed")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    sys.path.append(options.evalplus)
    from evalplus.data.mbpp import mbpp_deserialize_inputs
    from evalplus.eval import MBPP_OUTPUT_NOT_NONE_TASKS, untrusted_check
    from evalplus.gen.util import trusted_exec

    with gzip.open(options.data) as lines:
        records = list(map(json.loads, lines))
    rng, tally = random.Random(options.seed), Counter()
    for record, task in zip(records, load_env(f"{options.dataset}_plus", data=options.data).test, strict=True):
        mutant = mutate(task.reference, rng)
        if not mutant or rewards.verdicts([task], [task.reference])[0].cpu_seconds > SLOWEST:
            continue
        entry, inputs = record["entry_point"], [*record["base_input"], *record["plus_input"]]
        inputs = mbpp_deserialize_inputs(task.task_id, inputs) if options.dataset == "mbpp" else inputs
        expected, seconds = trusted_exec(task.reference, inputs, entry, True, entry in MBPP_OUTPUT_NOT_NONE_TASKS)
        theirs, _ = untrusted_check(options.dataset, mutant, inputs, entry, expected, record["atol"], seconds, True)
        ours = rewards.verdicts([task], [mutant])[0]
        tally[theirs == "pass", ours.status == "passed"] += 1
        if (theirs == "pass") != (ours.status == "passed"):
            print(f"{task.task_id}: EvalPlus says {theirs}, we say {ours.status} {ours.detail}\n{mutant}\n", flush=True)
    agreed = tally[True, True] + tally[False, False]
    print(f"{agreed} of {tally.total()} verdicts agree: {tally[True, True]} pass, {tally[False, False]} fail.")


if __name__ == "__main__":
    main()
