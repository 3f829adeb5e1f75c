"""Judge answers: run a task's tests in the sandbox, check the final answer, or ask the task's verifier."""

import pickle
import threading
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, ClassVar

from anchordlm.core.chat import as_text
from anchordlm.core.task import Task
from anchordlm.rewards import languages
from anchordlm.rewards.maths.checking import check_answer
from anchordlm.rewards.parsing import MAX_CHARACTERS, syntax_error
from anchordlm.rewards.programs import program
from anchordlm.rewards.pytest_files import pytest_files_among
from anchordlm.rewards.sandbox.isolation import isolation, start_server
from anchordlm.rewards.sandbox.pool import POOL_SIZE, Pool, WorkerDied
from anchordlm.rewards.sandbox.protocol import (
    KILLED,
    Calls,
    Commands,
    Invocation,
    Job,
    Statements,
    Status,
    Streams,
    Verdict,
    is_doctest,
    loads,
)
from anchordlm.rewards.shadowing import requested_names, shadowed_names, starter_helpers
from anchordlm.utils.errors import RewardError

_REFERENCE_FACTOR = 5  # an answer may use this many times the reference's CPU time
_REFERENCE_SECONDS = 120
_MAX_FAULTS = 3
_MAX_KILLS = 50  # kills from outside are counted apart from faults, since a long job is the likeliest to be hit
_CACHE_SIZE = 50_000  # verdicts; GRPO meets the same programs again and again
_verdicts: dict[tuple[object, ...], Verdict] = {}
_references: dict[Job, Verdict] = {}
_pools: dict[tuple[str, str, tuple[str, ...]], Pool] = {}
_reference_locks = [threading.Lock() for _ in range(256)]


class Verifier(ABC):
    """A task's `verifier` that takes an answer out of a reply, and returns a whole `Verdict`.

    Its settings aren't part of the key of saved rollouts, so `compare` asks it about those again.
    """

    @abstractmethod
    def answer(self, text: str) -> str:
        """Return the part of a reply that is judged."""

    @abstractmethod
    def __call__(self, task: Task, text: str) -> Verdict: ...


class SandboxedVerifier(ABC):
    """A task's `verifier` that may run a reply as code, and so does its work through `call_in_sandbox`."""

    module: ClassVar[str]  # the module of the sandbox's package that it calls

    @abstractmethod
    def __call__(self, task: Task, text: str) -> Verdict: ...


def run_tests(task: Task, text: str) -> Status:
    """Grade one answer, and return its `Status`, such as `"passed"`. Code runs in the sandbox."""
    return verdicts([task], [text])[0].status


def run_all(tasks: Sequence[Task], texts: Sequence[str]) -> list[Status]:
    """Return the statuses of many answers, which are graded in parallel."""
    return [verdict.status for verdict in verdicts(tasks, texts)]


def verdicts(
    tasks: Sequence[Task], texts: Sequence[str], every: bool = False, remember: bool = True, *, traced: bool = False
) -> list[Verdict]:
    """Return the verdicts of many answers, which are graded in parallel.

    With `every`, the tests go on after one fails, so that each verdict's `share` is complete. With `remember`, an
    answer that was graded before isn't graded again. `traced` is for internal use.
    """
    pairs = list(zip(tasks, texts, strict=True))
    keys = [_cache_key(*pair, every, traced) if remember else (row,) for row, pair in enumerate(pairs)]
    grade = partial(_verdict, every=every, traced=traced)
    known = {key: verdict for key in keys if remember and (verdict := _verdicts.get(key))}
    fresh = {key: pair for key, pair in zip(keys, pairs, strict=True) if key not in known}
    if len(fresh) > 1:
        threads = ThreadPoolExecutor(POOL_SIZE + 1)  # the extra thread prepares its job while the others wait
        try:
            known |= zip(fresh, threads.map(lambda pair: grade(*pair), fresh.values()), strict=True)
        finally:
            threads.shutdown(cancel_futures=True)
    else:
        known |= {key: grade(*pair) for key, pair in fresh.items()}
    if remember:
        if len(_verdicts) > _CACHE_SIZE:
            _verdicts.clear()
        _verdicts.update((key, known[key]) for key in fresh if known[key].status is not Status.GRADER_FAULT)
    return [known[key] for key in keys]


def run_survey(suite: Statements) -> Verdict:
    """Run a project's own code with its tests and record the `Findings`, with as much time as a reference gets."""
    task = Task("survey", "")
    return _run(task, Job(suite._replace(survey=True), _REFERENCE_SECONDS, task.memory_mb))


def call_in_sandbox(
    module: str, function: str, arguments: tuple[Any, ...], cpu_seconds: float, memory_mb: int
) -> tuple[Verdict, Any]:
    """Call a function of a module in the sandbox's package, in a fresh confined process.

    Each server imports the module once. Return the verdict, which is `passed` if the function returned, and its result.
    """
    job = Job(Invocation(module, function, pickle.dumps(arguments)), cpu_seconds, memory_mb)
    verdict = _run(Task(function, ""), job)
    if verdict.status is not Status.PASSED or verdict.outputs is None:
        return verdict, None
    (result,) = loads(zlib.decompress(verdict.outputs))
    return verdict, loads(result)


def needs_sandbox(task: Task) -> bool:
    """Return whether an answer to this task is graded in the sandbox."""
    return (task.is_code and task.has_verdict) or isinstance(task.verifier, SandboxedVerifier)


def require_sandbox(tasks: Sequence[Task]) -> None:
    """Raise an `InputError` if the sandbox, or a toolchain that these tasks need, is missing."""
    for language in {task.language if task.is_code else "python" for task in tasks if needs_sandbox(task)}:
        _pool(language)


def _cache_key(task: Task, text: str, every: bool, traced: bool) -> tuple[object, ...]:
    """Return all that a verdict depends on. Code tasks that differ only in their ids or constraints share verdicts."""
    if not task.is_code:
        return task, text
    program_parts = (text, task.stop, task.hole, task.project, task.starter, task.language, as_text(task.prompt))
    test_parts = (task.tests, task.setup, task.harness, task.cases, task.reference, task.cpu_seconds, task.memory_mb)
    return *program_parts, *test_parts, every, traced


def _verdict(task: Task, text: str, *, every: bool, traced: bool) -> Verdict:
    source = program(task, text)
    if task.verifier:
        return _verify(task, source)
    if task.answer is not None:
        return check_answer(task, source)
    if not task.is_code:
        return Verdict(Status.UNJUDGED, "the task has no tests and no answer")
    verdict = _grade_program(task, source, every, traced)
    if verdict.status not in (Status.WRONG_ANSWER, Status.EXCEPTION):
        return verdict
    with_demos = program(task, text, keeps_demos=True)  # what looked like a demo may have set something up
    if with_demos == source:
        return verdict
    second = _grade_program(task, with_demos, every, traced)
    return second if second.status is Status.PASSED else verdict


def _grade_program(task: Task, source: str, every: bool, traced: bool) -> Verdict:
    if task.is_python and (error := syntax_error(source)):
        return Verdict(Status.SYNTAX_ERROR, error)
    if len(source) > MAX_CHARACTERS:
        return Verdict(Status.SYNTAX_ERROR, f"over {MAX_CHARACTERS:,} characters")
    job = Job(_suite(task, source), task.cpu_seconds, task.memory_mb, every)
    if traced and isinstance(job.suite, Statements):
        job = job._replace(suite=job.suite._replace(traced=True))
    if task.cases and task.cases.outputs is None:
        reference = _run_reference(task)
        if reference.outputs is None:
            detail = f"the reference gave no outputs ({reference.status}: {reference.detail})"
            return Verdict(Status.GRADER_FAULT, detail)
        job = job._replace(suite=job.suite._replace(outputs=reference.outputs))  # type: ignore[call-arg]
        return _run(task, _with_time_for(job, reference))
    verdict = _run_in_time(task, job)
    if not (isinstance(suite := job.suite, Statements) and suite.shadowed and verdict.status is Status.PASSED):
        return verdict
    # An answer's own `abs` or `math` can fail it, as in plain Python, but it must pass with the real one too.
    asked_for = requested_names(task)
    requested = tuple(name for name in suite.shadowed if name in asked_for)
    if requested == suite.shadowed:
        return verdict
    return _run_in_time(task, job._replace(suite=suite._replace(shadowed=requested)))


def _run_in_time(task: Task, job: Job) -> Verdict:
    """Run a job. If it runs out of time, time the reference, and run the job again if that earns it more."""
    verdict = _run(task, job)
    is_near_limit = verdict.status is not Status.PASSED and verdict.cpu_seconds >= 0.9 * job.cpu_seconds
    if task.reference and (is_near_limit or verdict.status is Status.TIMEOUT):
        if (reference := _run_reference(task)).status is Status.GRADER_FAULT:
            return reference
        if (longer := _with_time_for(job, reference)) != job:
            return _run(task, longer)
    return verdict


def _with_time_for(job: Job, reference: Verdict) -> Job:
    """Extend a job's CPU limit to a multiple of the time that the reference took."""
    allowance = _REFERENCE_FACTOR * reference.cpu_seconds if reference.status is Status.PASSED else 0
    return job._replace(cpu_seconds=max(job.cpu_seconds, allowance))


def _run_reference(task: Task) -> Verdict:
    """Run the task's reference for its CPU time and any missing outputs. It runs once, however many threads ask."""
    source = program(task, task.reference or "")
    if task.is_python and (error := syntax_error(source)):
        return Verdict(Status.SYNTAX_ERROR, error)
    job = Job(_suite(task, source), max(_REFERENCE_SECONDS, task.cpu_seconds), task.memory_mb)
    with _reference_locks[hash(job) % len(_reference_locks)]:
        verdict = _references.get(job) or _run(task, job)
        if len(_references) > _CACHE_SIZE:
            _references.clear()
        if verdict.status is not Status.GRADER_FAULT:
            _references[job] = verdict
    return verdict


def _suite(task: Task, source: str) -> Statements | Calls | Streams | Commands:
    if not task.is_python:
        return languages.commands(task, source)
    if cases := task.cases:
        if cases.function:
            return Calls(source, cases.function, cases.inputs, cases.outputs, cases.rule, cases.tolerance)
        return Streams(source, cases.inputs, cases.outputs, cases.tolerance)
    return _statements(task, source)


def _statements(task: Task, source: str) -> Statements:
    """Sort a task's tests into those that the judge runs itself and those that it gives to pytest."""
    suite = Statements(source, task.setup, starter_helpers(task) + task.harness, (), shadowed_names(task, source))
    if project := task.project:  # its tests are doctests, and ids of tests in its own files
        modules = tuple((name, path, source if path == project.path else text) for name, path, text in project.modules)
        for_pytest = tuple(test for test in task.tests if not is_doctest(test))
        suite = suite._replace(modules=modules, test_modules=project.test_modules, selected=for_pytest)
    elif for_pytest := pytest_files_among(task.tests):
        names = ["test_solution", *(f"test_solution_{number}" for number in range(2, len(for_pytest) + 1))]
        files = tuple((name, f"{name}.py", test) for name, test in zip(names, for_pytest, strict=True))
        suite = suite._replace(test_modules=files, selected=tuple(path for _, path, _ in files))
    return suite._replace(tests=tuple(test for test in task.tests if test not in for_pytest))


def _verify(task: Task, text: str) -> Verdict:
    assert task.verifier
    try:
        right = task.verifier(task, text)
    except Exception as error:
        raise RewardError(f"The verifier of task {task.task_id} raised {error!r} on {text!r:.200}.") from error
    if isinstance(right, Verdict):
        return right
    if right:
        return Verdict(Status.PASSED, share=1.0)
    return Verdict(Status.WRONG_ANSWER, "the answer breaks the task's rules")


def _run(task: Task, job: Job) -> Verdict:
    """Send a job to the sandbox, and send it again after a grader fault."""
    pool = _pool(task.language, _server_modules(job))
    faults = kills = 0
    while faults < _MAX_FAULTS and kills < _MAX_KILLS:
        try:
            status, *rest = pool.ask(job.flatten())
            verdict = Verdict(Status(status), *rest)
        except WorkerDied as error:
            verdict = Verdict(Status.GRADER_FAULT, KILLED if error.was_killed else str(error))
        except OSError as error:
            verdict = Verdict(Status.GRADER_FAULT, str(error))
        if verdict.status is not Status.GRADER_FAULT:
            break
        if verdict.detail == KILLED:
            kills += 1
        else:
            faults += 1
    return verdict


def _server_modules(job: Job) -> tuple[str, ...]:
    """Return the slow modules of the sandbox's package that a server for this job loads as it starts."""
    if isinstance(job.suite, Invocation):
        return (job.suite.module,)
    # A judge that has run pytest is replaced, and the next one shouldn't have to import these again.
    return ("judge", "runners") if isinstance(job.suite, Statements) and job.suite.needs_runners else ()


def _pool(language: str, modules: tuple[str, ...] = ()) -> Pool:
    level = isolation()
    if (key := (level, language, modules)) not in _pools:
        tools = () if language == "python" else languages.toolchain(language).folders
        _pools.setdefault(key, Pool(partial(start_server, level, tools, modules)))
    return _pools[key]
