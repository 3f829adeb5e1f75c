"""Run programs and their tests in plain Python and in the sandbox, and list each verdict that differs.

    scripts/check_against python doctests python.tar.gz
    scripts/check_against python leetcode train.jsonl.gz test.jsonl.gz --mutants 2

`doctests` takes an archive of TheAlgorithms/Python, and `leetcode` the files of newfacade/LeetCodeDataset. Plain Python
runs them outside the sandbox, so give it only code that you trust.
"""

import ast
import doctest
import random
import subprocess
import sys
import tarfile
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from tempfile import TemporaryDirectory
from typing import NamedTuple

from anchordlm import Task, rewards
from anchordlm.rewards.sandbox.pool import POOL_SIZE
from peers.graders import read_records
from peers.verdicts import mutate, print_agreement

ALLOWED_IMPORTS = sys.stdlib_module_names - {"http", "socket", "subprocess", "tkinter", "turtle", "urllib"}
# Runs a program as a module, with the sandbox's seed and memory, for at most 1 second of CPU time and 20 in all.
PLAIN = """
import random, resource, signal, sys
signal.alarm(20)
resource.setrlimit(resource.RLIMIT_CPU, (1, 2)), resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
random.seed(0)
module = sys.modules["answer"] = type(sys)("answer")
exec(compile(sys.stdin.read(), "answer", "exec"), vars(module))
"""


class Case(NamedTuple):
    name: str
    program: str
    test: str


def doctests(archive: str) -> Iterator[Case]:
    """Yield a case for each docstring with examples, in the files that need only the standard library."""
    sources = {}
    with tarfile.open(archive) as files:
        for member in files:
            if member.name.endswith(".py") and (file := files.extractfile(member)):
                sources[member.name] = file.read().decode()
    for name, source in sources.items():
        try:
            nodes = list(ast.walk(ast.parse(source)))
        except SyntaxError:  # it is for a later Python
            continue
        modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
        modules |= {"." * node.level + (node.module or "") for node in nodes if isinstance(node, ast.ImportFrom)}
        if not {module.partition(".")[0] for module in modules} <= ALLOWED_IMPORTS:
            continue
        for node in nodes:
            if not isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                continue
            if examples := doctest.DocTestParser().get_examples(ast.get_docstring(node) or ""):
                test = "\n".join(["import contextlib as _contextlib, io as _io", *map(as_statements, examples)])
                yield Case(f"{name}:{getattr(node, 'name', '')}", source, test)


def as_statements(example: doctest.Example) -> str:
    """Return code that checks what an example prints, or the message of its exception, apart from white space."""
    if example.options.get(doctest.SKIP) or not (body := ast.parse(example.source).body):
        return ""
    code = ast.unparse(body)
    if isinstance(body[-1], ast.Expr):
        code = f"{ast.unparse(body[:-1])}\nif (_ := ({ast.unparse(body[-1])})) is not None: print(repr(_))"
    code = "\n".join(f"  {line}" for line in ast.unparse(ast.parse(code)).split("\n"))
    if example.exc_msg:
        message = example.exc_msg.partition(":")[2].split()
        return f"try:\n{code}\nexcept Exception as _error: assert str(_error).split() == {message}\nelse: assert False"
    wanted = example.want.replace("<BLANKLINE>", "").split()
    check = "" if "..." in example.want else f"assert _out.getvalue().split() == {wanted}"
    return f"with _contextlib.redirect_stdout(_io.StringIO()) as _out:\n{code}\n{check}"


def leetcode(paths: list[str], mutants: int, rng: random.Random) -> Iterator[Case]:
    for path in paths:
        for record in read_records(path):
            changed = dict.fromkeys(mutate(record["completion"], rng) for _ in range(mutants))
            test = f"{record['test']}\ncheck({record['entry_point']})"
            for number, code in enumerate([record["completion"], *filter(None, changed)]):
                yield Case(f"{record['task_id']}, mutant {number}", f"{record['prompt']}\n{code}", test)


def verdicts(case: Case) -> tuple[bool, rewards.Verdict]:
    """Return whether plain Python passes a case, and our verdict."""
    with TemporaryDirectory() as folder:
        code = subprocess.run(
            [sys.executable, "-Pc", PLAIN],
            input=f"{case.program}\n{case.test}".encode(),
            cwd=folder,
            env={"PYTHONHASHSEED": "0"},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        ).returncode
    task = Task(case.name, "", (case.test,))
    if code < 0:  # plain Python ran out of time
        task = replace(task, cpu_seconds=0.5)
    return code == 0, rewards.verdicts([task], [case.program], remember=False)[0]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("kind", choices=["doctests", "leetcode"])
    parser.add_argument("data", nargs="+")
    parser.add_argument("--mutants", type=int, default=2, help="of each reference")
    parser.add_argument("--seed", type=int, default=0)


def run(options: Namespace) -> None:
    if options.kind == "doctests":
        cases = [case for archive in options.data for case in doctests(archive)]
    else:
        cases = list(leetcode(options.data, options.mutants, random.Random(options.seed)))
    tally: Counter[tuple[bool, bool]] = Counter()
    with ThreadPoolExecutor(POOL_SIZE) as threads:
        for case, (plain, ours) in zip(cases, threads.map(verdicts, cases), strict=True):
            tally[plain, ours.status == "passed"] += 1
            if plain != (ours.status == "passed"):
                theirs = "passes" if plain else "fails"
                print(f"{case.name}: plain Python {theirs}, we say {ours.status} {ours.detail!r:.300}", flush=True)
    print_agreement("plain Python", tally)
