"""Fuzz the extractors of answers and code, for crashes and for time that grows faster than the input.

Inputs are spliced from pieces of markup, maths and code, and from the `completion`s of any sample files. Nothing that
is extracted is run. Exits with 1 on any finding.
"""

# ruff: noqa: RUF001
import random
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count
from time import monotonic, process_time
from unittest.mock import patch

from anchordlm import Cases, Task, load_env, rewards
from anchordlm.envs import countdown
from anchordlm.rewards.maths import checking
from anchordlm.utils.files import read_rows

WORDS = r"""
    \boxed{ boxed{ \frac{ \sqrt \text{ \left( \( \) \[ \] { } ( ) [ ] $ $$ ** * _ ` ^ / - + = , . : ; % \ ' " # @
    <answer> </answer> <think> </think> <|eot_id|> <|im_end|> </s> #### A: sqrt( pi 1 0 23 1,250 3.5 1e9 x e ½ ² √ − ±
    答案是 负 万 。 分之 ١٨ Ответ: 🎉 negative million half or not squared and of cm ``` ~~~ ''' lambda: print( >>>
    \{ \} \cup \le \pm \approx \color{ \textbf{ \begin{pmatrix} \end{pmatrix} \\ \overline{ \, & < | ~ ° (B) B p.m.
"""
PIECES = [
    *WORDS.split(),
    *(" ", "  ", "\n", "\n\n", "\r\n", "\r", "\t", "\f", "\0", "\ud800", "\xa0", "\u2028", "\n    ", '"""', "- ", "> "),
    *(
        "The answer is ",
        "Final answer",
        "```python\n",
        "\n```\n",
        "def f(x):\n",
        "    return x\n",
        "class A:\n",
        "if x:",
    ),
    *(
        "import a\n",
        "x = f(x)\n",
        "assert f(1)\n",
        "f(1);",
        "global x\n",
        "def g(): f()\n",
        "Here it is:\n",
        "int f() {",
    ),
]
GOLDS = ["18", "18", "9 (cm)", "B", "east", "1, 1, 23", "(1, 23)", "x < 1", "y = 2x", "1:2:3", "4:30 pm"]
SMALL, LARGE = 4000, 16000  # characters; both are within what is searched for an answer
WORST_RATIO, NOTICEABLE = 9, 0.05  # linear time gives 4, and quadratic 16; seconds
_fresh = count()


def extractors() -> dict[str, Callable[[str], object]]:
    function = Task("t", "p", ("assert f(1)",))
    tasks = {
        "function": function,
        "continuation": replace(function, starter='def f(x):\n    """Doc."""\n'),
        "script": Task("t", "p", cases=Cases.of(["1"], ["1"])),
        **{language: replace(function, language=language, starter="int f() {\n") for language in ("cpp", "java", "go")},
    }
    verified = {
        **{f"maths for {gold}": Task("t", "Is it 23?", answer=gold) for gold in GOLDS},
        "countdown": Task("t", "p", metadata={"numbers": (1, 23, 1), "target": 25}, verifier=countdown.is_solution),
        "sudoku": load_env("sudoku", train=0).test[0],
    }

    def verify(task: Task, text: str) -> object:
        return rewards.verdicts([task], [text], remember=False)

    of_code: dict[str, Callable[[str], object]] = {name: partial(rewards.program, task) for name, task in tasks.items()}
    return of_code | {name: partial(verify, task) for name, task in verified.items()}


def spliced(rng: random.Random, samples: list[str]) -> str:
    text = rng.choice(samples) if samples and rng.random() < 0.5 else "".join(rng.choices(PIECES, k=rng.randint(1, 30)))
    for _ in range(rng.randint(0, 6)):
        at = len(text) - min(len(text), int(rng.expovariate(1 / 80)))  # answers come last
        text = text[:at] + rng.choice(PIECES) + text[at + rng.choice([0, 0, 1, 9]) :]
    return text


def seconds(extract: Callable[[str], object], parts: list[str], size: int) -> float:
    """Time an extractor on an opening, two repeated runs with something between them, and an ending."""
    opening, first, middle, second, ending = parts
    repeats = size // len(first + second) // 2 * 2  # even, so that fences and quotes pair up alike at each size
    runs = [run * repeats for run in (first, second)]
    text, start = opening + runs[0] + middle + runs[1] + ending + " " * (next(_fresh) % 7), process_time()
    extract(text)
    return process_time() - start


def grows_too_fast(extract: Callable[[str], object], parts: list[str]) -> bool:
    """Return whether the time grows too fast in each of three tries, since a single timing may be noise."""
    times = (seconds(extract, parts, LARGE) for _ in range(3))
    return all(large > NOTICEABLE and large > WORST_RATIO * seconds(extract, parts, SMALL) for large in times)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("replies", nargs="*", default=[], help="JSON Lines files with a `completion` in each record")
    parser.add_argument("--minutes", type=float, default=60, help="(default: 60)")
    parser.add_argument("--seed", type=int, default=0)


def find_fault(extract: Callable[[str], object], given: str | list[str]) -> str | None:
    """Run an extractor on a text, or time it on the parts of one. Return what went wrong, if anything did."""
    try:
        if isinstance(given, str):
            extract(given)
        elif grows_too_fast(extract, given):
            return "grows too fast"
    except Exception as error:
        return f"raises {error!r:.100}"
    return None


def run(options: Namespace) -> int:
    samples = [row.fields["completion"] for path in options.replies for row in read_rows(path)]
    rng, named = random.Random(options.seed), list(extractors().items())
    tally: Counter[str] = Counter()
    end = monotonic() + 60 * options.minutes
    # math-verify is left out, since it has a process and a time limit of its own.
    with patch.object(checking, "_ask", lambda _: rewards.Status.WRONG_ANSWER):
        while monotonic() < end:
            (name, extract), is_timed = rng.choice(named), rng.random() < 0.05
            parts = ["".join(rng.choices(PIECES, k=rng.randint(least, 3))) for least in (0, 1, 0, 0, 0)]
            given = parts if is_timed else spliced(rng, samples)
            tally["timed" if is_timed else "spliced"] += 1
            if fault := find_fault(extract, given):
                tally["findings"] += 1
                print(f"{name} {fault}: {given!a}", flush=True)
    print(f"{tally['spliced']:,} spliced inputs, {tally['timed']:,} timed ones, {tally['findings']} findings.")
    return 1 if tally["findings"] else 0
