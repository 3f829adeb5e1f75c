"""Run programs and their tests in plain Python and in the sandbox, and list each verdict that differs.

    python scripts/compare_with_python.py doctests python.tar.gz
    python scripts/compare_with_python.py leetcode train.jsonl.gz test.jsonl.gz --mutants 2

`doctests` takes an archive of TheAlgorithms/Python, and `leetcode` the files of newfacade/LeetCodeDataset. Plain Python
runs them outside the sandbox, so give it only code that you trust.
"""

import argparse
import ast
import doctest
import gzip
import json
import random
import subprocess
import sys
import tarfile
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from tempfile import TemporaryDirectory
from typing import NamedTuple

from mutants import mutate

from anchordlm import Task, rewards
from anchordlm.rewards.sandbox.pool import SIZE

ALONE = sys.stdlib_module_names - {"http", "socket", "subprocess", "tkinter", "turtle", "urllib"}  # what it may import
# As a module, with the sandbox's seed and memory. It is stopped after a second of CPU time, or 20 of waiting.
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
    """A case for each docstring with examples, in the files that need only the standard library."""
    with tarfile.open(archive) as files:
        sources = {each.name: files.extractfile(each).read().decode() for each in files if each.name.endswith(".py")}
    for name, source in sources.items():
        try:
            nodes = list(ast.walk(ast.parse(source)))
        except SyntaxError:  # it is for a later Python
            continue
        modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
        modules |= {"." * node.level + (node.module or "") for node in nodes if isinstance(node, ast.ImportFrom)}
        if not {module.partition(".")[0] for module in modules} <= ALONE:
            continue
        for node in nodes:
            is_documented = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node)
            if examples := doctest.DocTestParser().get_examples(is_documented or ""):
                test = "\n".join(["import contextlib as _contextlib, io as _io", *map(as_statements, examples)])
                yield Case(f"{name}:{getattr(node, 'name', '')}", source, test)


def as_statements(example: doctest.Example) -> str:
    """What an example prints must match, but for white space. Of an exception, its message must."""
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
        with gzip.open(path) as lines:
            records = list(map(json.loads, lines))
        for record in records:
            changed = dict.fromkeys(mutate(record["completion"], rng) for _ in range(mutants))
            test = f"{record['test']}\ncheck({record['entry_point']})"
            for number, code in enumerate([record["completion"], *filter(None, changed)]):
                yield Case(f"{record['task_id']}, mutant {number}", f"{record['prompt']}\n{code}", test)


def verdicts(case: Case) -> tuple[bool, rewards.Verdict]:
    with TemporaryDirectory() as folder:
        command, whole = [sys.executable, "-Pc", PLAIN], f"{case.program}\n{case.test}".encode()
        quiet = dict.fromkeys(["stdout", "stderr"], subprocess.DEVNULL)
        code = subprocess.run(command, input=whole, cwd=folder, env={"PYTHONHASHSEED": "0"}, **quiet).returncode
    task = Task(case.name, "", case.test, **({"cpu_seconds": 0.5} if code < 0 else {}))
    return code == 0, rewards.verdicts([task], [case.program], remember=False)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=["doctests", "leetcode"])
    parser.add_argument("data", nargs="+")
    parser.add_argument("--mutants", type=int, default=2, help="of each reference")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.kind == "doctests":
        cases = [case for archive in options.data for case in doctests(archive)]
    else:
        cases = list(leetcode(options.data, options.mutants, random.Random(options.seed)))
    tally = Counter()
    with ThreadPoolExecutor(SIZE) as threads:
        for case, (plain, ours) in zip(cases, threads.map(verdicts, cases), strict=True):
            tally[plain, ours.status == "passed"] += 1
            if plain != (ours.status == "passed"):
                theirs = "passes" if plain else "fails"
                print(f"{case.name}: plain Python {theirs}, we say {ours.status} {ours.detail!r:.300}", flush=True)
    agreed = tally[True, True] + tally[False, False]
    print(f"{agreed} of {tally.total()} verdicts agree: {tally[True, True]} pass, {tally[False, False]} fail.")
    print(f"Only plain Python passes {tally[True, False]}, and only we pass {tally[False, True]}.")


if __name__ == "__main__":
    main()
