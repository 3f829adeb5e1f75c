"""Time this checkout beside an earlier commit. They take turns, and the median counts.

    python scripts/benchmark_release.py 1236d52 groups quickstart busy infill scaling typo tests --out runs/benchmark

groups      groups of 8 whose replies end at about 40% of the canvas, beside the bare trunk on the whole canvas
quickstart  the whole command, with another seed in each round
busy        this checkout's quickstart beside one busy process, and alone
infill      the evaluation of the earlier mbpp_infill_cpu, in the default dtype, and in float32 if that is another
scaling     this checkout on ten times the tasks, and on ten times the samples
typo        the wait for the error about a mistyped option
tests       scripts/test

Each timing is saved in --out, so the same command resumes. benchmark_grading.py takes an earlier commit too.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import fmean, median
from time import perf_counter
from typing import Any

from checkouts import ROOT, export

Timing = dict[str, Any]
_COMPARE = """
import json, sys, time
from anchordlm import compare, load_comparison
recipe, start = load_comparison("compare_cpu", sys.argv[2:]), time.perf_counter()
success = {row["arm"]: row["success_rate"] for row in compare(recipe, sys.argv[1])["rows"]}
print(json.dumps({"seconds": time.perf_counter() - start, "success": success}))
"""
_CPU_DTYPE = "from anchordlm.utils.devices import pick_device, pick_dtype; print(pick_dtype(pick_device('cpu')))"


class Benchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.out = options, options.out.resolve()
        self.before, self.now = export(options.commit, self.out / "before"), export(None, self.out / "now")

    def python(self, code: Path, *arguments: Any, exit_code: int = 0) -> Timing:
        return self.run(code, [sys.executable, *map(str, arguments)], [exit_code])

    def run(self, code: Path, command: list[str], exit_codes: Sequence[int]) -> Timing:
        paths = {"PYTHONPATH": os.pathsep.join(map(str, [code / "package", code / "scripts"])), "PYTHONSAFEPATH": "1"}
        start = perf_counter()
        done = subprocess.run(command, env=os.environ | paths, capture_output=True, text=True)
        if done.returncode not in exit_codes:
            sys.exit(done.stdout[-2000:] + done.stderr[-2000:])
        return {"seconds": perf_counter() - start, "last line": done.stdout.strip().rpartition("\n")[2]}

    def new_folder(self, name: str) -> Path:
        shutil.rmtree(self.out / name, ignore_errors=True)
        return self.out / name

    def race(self, title: str, jobs: dict[str, Callable[[int], Timing]]) -> dict[str, list[Timing]]:
        """Each job is given the round's number. Times are also shown over the first job's."""
        timings: dict[str, list[Timing]] = {name: [] for name in jobs}
        for number in range(self.options.rounds):
            for name, job in jobs.items():
                if not (path := self.out / f"{title}, {name}, {number}.json").exists():
                    path.write_text(json.dumps(job(number)))
                timings[name].append(json.loads(path.read_text()))
        seconds = {name: [timing["seconds"] for timing in runs] for name, runs in timings.items()}
        first = median(next(iter(seconds.values())))
        print(title)
        for name, times in seconds.items():
            spread = f"({min(times):.1f} to {max(times):.1f})"
            print(f"  {name:<24}{median(times):8.1f} s{median(times) / first:7.2f}x  {spread}", flush=True)
        return timings

    def groups(self) -> None:
        def run(code: Path, job: str, _: int) -> Timing:
            script = ROOT / "scripts/benchmark_groups.py"
            return json.loads(self.python(code, script, self.options.shape, job)["last line"])

        jobs = {"trunk": partial(run, self.now, "trunk"), "before": partial(run, self.before, "denoise")}
        timings = self.race("groups", jobs | {"now": partial(run, self.now, "denoise")})
        before, now = (timings[name][0]["texts"] for name in ("before", "now"))
        same = sum(ours == theirs for ours, theirs in zip(now, before, strict=True))
        print(f"  {same} of {len(now)} texts are the same, with {fmean(len(text.split()) for text in now):.0f} tokens")

    def _quickstart(self, code: Path, seed: int, name: str = "") -> Timing:
        folder = self.new_folder(f"quickstart-{name or code.name}-{seed}")
        timing = self.python(code, "-m", "anchordlm", "quickstart", f"seed={seed}", "--out", folder)
        rows = json.loads((folder / "results.json").read_text())["rows"]
        return timing | {"success": {row["arm"]: row["success_rate"] for row in rows}}

    def quickstart(self) -> None:
        jobs = {code.name: partial(self._quickstart, code) for code in (self.before, self.now)}
        for name, timings in self.race("quickstart", jobs).items():
            rates = [timing["success"]["policy"] for timing in timings]
            print(f"  {name}: the policy succeeds on {', '.join(f'{rate:.1%}' for rate in rates)}")

    def busy(self) -> None:
        def beside(seed: int) -> Timing:
            with _busy_process():
                return self._quickstart(self.now, seed, "busy")

        self.race("quickstart", {"now": partial(self._quickstart, self.now), "now beside a busy one": beside})

    def _compare(self, code: Path, changes: Sequence[str], _: int) -> Timing:
        arguments = [self.new_folder("comparison"), "sweeps={}", "probes=null", *changes]
        return json.loads(self.python(code, "-c", _COMPARE, *arguments)["last line"])

    def infill(self) -> None:
        """Both evaluate one policy, which the earlier commit trains, with the arms that its recipe lists."""
        run = self.out / "infill"
        data = f"data={Path(self.options.mbpp).resolve() if self.options.mbpp else 'null'}"
        brief = ["evaluation.tasks=1", "evaluation.arms=[none]", f"env.{data}"]
        self.python(self.before, "-m", "anchordlm", "train", "mbpp_infill_cpu", *brief, "--out", run)
        changes = [f"envs.0.{data}", "envs.0.holes_per_problem=2", f"policies=[{run}]"]
        changes += ["arms=[none_matched, policy_alone, guess_alone, policy]", f"evaluation.tasks={self.options.holes}"]

        def job(code: Path, dtype: str) -> Callable[[int], Timing]:
            backbones = f"backbones=[{{model: answerdotai/ModernBERT-base, dtype: {dtype}}}]"
            return partial(self._compare, code, [*changes, backbones])

        jobs = {"before": job(self.before, "auto"), "now": job(self.now, "auto")}
        if self.python(self.now, "-c", _CPU_DTYPE)["last line"] != "torch.float32":
            jobs["now in float32"] = job(self.now, "float32")
        for name, timings in self.race("infill", jobs).items():
            print(f"  {name}:", ", ".join(f"{arm} {rate:.1%}" for arm, rate in timings[0]["success"].items()))

    def scaling(self) -> None:
        """At a temperature above 0 and with a reward that runs tests, so that nothing is remembered."""
        if not (run := self.out / "quickstart-now-0" / "results.json").exists():
            self._quickstart(self.now, 0)
        common = [f"backbones=[{run.parent / 'backbone'}]", f"policies=[{run.parent}]", "arms=[policy]"]
        common += ["decoding={length: 44, steps: 22, temperature: 1.0}", "evaluation.tasks=null"]
        sizes = {"": (280, 1), "10 times the tasks": (2800, 1), "10 times the samples": (280, 10)}
        jobs = {
            name or "280 tasks": partial(
                self._compare,
                self.now,
                [
                    *common,
                    f"envs=[{{name: generated, train: 1, validation: 1, test: {tasks}}}]",
                    f"seeds={[*range(seeds)]}",
                ],
            )
            for name, (tasks, seeds) in sizes.items()
        }
        self.race("scaling", jobs)

    def typo(self) -> None:
        def run(code: Path, _: int) -> Timing:
            return self.python(code, "-m", "anchordlm", "quickstart", "env.trian=5", "--out", self.out, exit_code=2)

        self.race("typo", {code.name: partial(run, code) for code in (self.before, self.now)})

    def tests(self) -> None:
        """Each commit's own scripts/test, which is lent this environment so that it installs nothing."""

        def run(code: Path, _: int) -> Timing:
            return self.run(code, [str(code / "scripts/test"), "-q"], [0, 1])  # its last line counts any failures

        for code in (self.before, self.now):
            (code / ".venv").mkdir()
            (code / ".venv/bin").symlink_to(Path(sys.executable).parent)
            shutil.copy(code / "pyproject.toml", code / ".venv/installed.toml")
        jobs = {code.name: partial(run, code) for code in (self.before, self.now)}
        for name, timings in self.race("tests", jobs).items():
            print(f"  {name}: {timings[-1]['last line']}")


@contextmanager
def _busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def main() -> None:
    suites = ["groups", "quickstart", "busy", "infill", "scaling", "typo", "tests"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commit")
    parser.add_argument("suites", nargs="+", choices=suites)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--shape", default="smollm2", help="of the model in `groups`, as in benchmark_sampler.py")
    parser.add_argument("--mbpp", help="mbpp.jsonl; by default it comes from the hub")
    parser.add_argument("--holes", type=int, default=500, help="how many `infill` evaluates")
    benchmark = Benchmark(options := parser.parse_args())
    for suite in options.suites:
        getattr(benchmark, suite)()


if __name__ == "__main__":
    main()
