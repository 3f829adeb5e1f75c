"""Grade answers: run a task's tests in the sandbox, or check the final answer."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from anchordlm import Task
from anchordlm.core.chat import as_text
from anchordlm.rewards import languages
from anchordlm.rewards.maths.checking import check_answer
from anchordlm.rewards.parsing import MAX_CHARACTERS, syntax_error
from anchordlm.rewards.programs import program
from anchordlm.rewards.pytest_files import files_among
from anchordlm.rewards.sandbox.isolation import isolation, start_server
from anchordlm.rewards.sandbox.jobs import (
    KILLED,
    Calls,
    Commands,
    Job,
    Statements,
    Status,
    Streams,
    Verdict,
    is_doctest,
)
from anchordlm.rewards.sandbox.pool import SIZE, Pool, WorkerDied
from anchordlm.rewards.shadowing import asked_for, given_helpers, shadowed
from anchordlm.utils.errors import RewardError

SLACK = 5  # an answer may use this many times the reference's CPU time
_REFERENCE_SECONDS = 120
_TRIES = 3
_MOST_KILLS = 50  # of one job's processes from outside; a long job is the likeliest to be hit, so these aren't tries
_REMEMBERED = 50_000  # verdicts; GRPO meets the same programs again and again
_verdicts: dict[tuple[object, ...], Verdict] = {}
_references: dict[Job, Verdict] = {}
_pools: dict[tuple[str, str, bool], Pool] = {}
_measuring = [threading.Lock() for _ in range(256)]


def run_tests(task: Task, text: str) -> Status:
    """The status of one answer."""
    return verdicts([task], [text])[0].status


def run_all(tasks: Sequence[Task], texts: Sequence[str]) -> list[Status]:
    """The statuses of many answers, graded side by side."""
    return [verdict.status for verdict in verdicts(tasks, texts)]


def verdicts(tasks: Sequence[Task], texts: Sequence[str], every: bool = False, remember: bool = True) -> list[Verdict]:
    """With `every`, tests go on after one fails, so that each verdict's `share` is complete.

    With `remember`, an answer that was graded before isn't graded again.
    """
    pairs = list(zip(tasks, texts, strict=True))
    keys = [_key(task, text, every) if remember else (row,) for row, (task, text) in enumerate(pairs)]
    known = {key: verdict for key in keys if remember and (verdict := _verdicts.get(key))}
    fresh = {key: pair for key, pair in zip(keys, pairs, strict=True) if key not in known}
    if len(fresh) > 1:
        threads = ThreadPoolExecutor(SIZE + 1)  # the one more prepares its job while the others wait
        try:
            known |= zip(fresh, threads.map(lambda pair: _grade(*pair, every=every), fresh.values()), strict=True)
        finally:
            threads.shutdown(cancel_futures=True)
    else:
        known |= {key: _grade(*pair, every=every) for key, pair in fresh.items()}
    if remember:
        if len(_verdicts) > _REMEMBERED:
            _verdicts.clear()
        _verdicts.update((key, known[key]) for key in fresh if known[key].status is not Status.GRADER_FAULT)
    return [known[key] for key in keys]


def run_survey(suite: Statements) -> Verdict:
    """Run a project's own code with its tests, with as much time as a reference gets."""
    task = Task("survey", "")
    return _run(task, Job(suite._replace(survey=True), _REFERENCE_SECONDS, task.memory_mb))


def require(tasks: Sequence[Task]) -> None:
    """Raise now if the sandbox or a toolchain that these tasks need is missing."""
    for language in {task.language for task in tasks if task.is_code and task.is_graded}:
        _pool(language)


def _key(task: Task, text: str, every: bool) -> tuple[object, ...]:
    if not task.is_code:
        return task, text
    graded_by = (task.tests, task.setup, task.harness, task.cases, task.reference, task.cpu_seconds, task.memory_mb)
    return (
        text,
        task.stop,
        task.hole,
        task.project,
        task.starter,
        task.language,
        as_text(task.prompt),
        *graded_by,
        every,
    )


def _grade(task: Task, text: str, *, every: bool) -> Verdict:
    source = program(task, text)
    if task.verifier:
        return _verify(task, source)
    if task.answer is not None:
        return check_answer(task, source)
    if not task.is_code:
        return Verdict(Status.UNJUDGED, "the task has no tests and no answer")
    verdict = _grade_program(task, source, every)
    if (
        verdict.status in (Status.WRONG_ANSWER, Status.EXCEPTION)
        and (whole := program(task, text, keeps_demos=True)) != source
    ):
        as_written = _grade_program(task, whole, every)  # what looked like a demo may have set something up
        return as_written if as_written.status is Status.PASSED else verdict
    return verdict


def _grade_program(task: Task, source: str, every: bool) -> Verdict:
    if task.is_python and (error := syntax_error(source)):
        return Verdict(Status.SYNTAX_ERROR, error)
    if len(source) > MAX_CHARACTERS:
        return Verdict(Status.SYNTAX_ERROR, f"over {MAX_CHARACTERS:,} characters")
    job = Job(_suite(task, source), task.cpu_seconds, task.memory_mb, every)
    if task.cases and task.cases.outputs is None:
        reference = _reference(task)
        if reference.outputs is None:
            return Verdict(
                Status.GRADER_FAULT, f"the reference gave no outputs ({reference.status}: {reference.detail})"
            )
        job = job._replace(suite=job.suite._replace(outputs=reference.outputs))  # type: ignore[call-arg]
        return _run(task, _scaled(job, reference))
    verdict = _run_in_time(task, job)
    if not (isinstance(suite := job.suite, Statements) and suite.shadowed and verdict.status is Status.PASSED):
        return verdict
    # An answer's own `abs` or `math` counts against it, as in plain Python, but never for it.
    asked = tuple(name for name in suite.shadowed if name in asked_for(task))
    return (
        verdict if asked == suite.shadowed else _run_in_time(task, job._replace(suite=suite._replace(shadowed=asked)))
    )


def _run_in_time(task: Task, job: Job) -> Verdict:
    # Most answers never near the limit, so the reference is timed only when one runs out of time.
    verdict = _run(task, job)
    spent = verdict.status is not Status.PASSED and verdict.cpu_seconds >= 0.9 * job.cpu_seconds
    if task.reference and (spent or verdict.status is Status.TIMEOUT):
        if (reference := _reference(task)).status is Status.GRADER_FAULT:
            return reference
        if (longer := _scaled(job, reference)) != job:
            return _run(task, longer)
    return verdict


def _scaled(job: Job, reference: Verdict) -> Job:
    earned = SLACK * reference.cpu_seconds if reference.status is Status.PASSED else 0
    return job._replace(cpu_seconds=max(job.cpu_seconds, earned))


def _reference(task: Task) -> Verdict:
    """Its CPU time and, if the task has no outputs, its results. It runs once, whatever the number of threads."""
    source = program(task, task.reference or "")
    if task.is_python and (error := syntax_error(source)):
        return Verdict(Status.SYNTAX_ERROR, error)
    job = Job(_suite(task, source), max(_REFERENCE_SECONDS, task.cpu_seconds), task.memory_mb)
    with _measuring[hash(job) % len(_measuring)]:
        verdict = _references.get(job) or _run(task, job)
        if len(_references) > _REMEMBERED:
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
    """A project's tests are doctests, and pytest's ids. Any other task holds its test files themselves."""
    suite = Statements(source, task.setup, given_helpers(task) + task.harness, task.tests, shadowed(task, source))
    if project := task.project:
        modules = tuple((name, path, source if path == project.path else its) for name, path, its in project.modules)
        selected = for_pytest = tuple(test for test in task.tests if not is_doctest(test))
        suite = suite._replace(modules=modules, test_modules=project.test_modules, selected=selected)
    elif for_pytest := files_among(task.tests):
        names = [
            f"test_solution_{number}" if number > 1 else "test_solution" for number in range(1, len(for_pytest) + 1)
        ]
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
    return (
        Verdict(Status.PASSED, share=1.0)
        if right
        else Verdict(Status.WRONG_ANSWER, "the answer breaks the task's rules")
    )


def _run(task: Task, job: Job) -> Verdict:
    pool = _pool(task.language, isinstance(job.suite, Statements) and job.suite.needs_runners)
    faults = kills = 0
    while faults < _TRIES and kills < _MOST_KILLS:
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


def _pool(language: str, with_runners: bool = False) -> Pool:
    if (key := (isolation(), language, with_runners)) not in _pools:
        tools = () if language == "python" else languages.toolchain(language).folders
        _pools.setdefault(key, Pool(partial(start_server, key[0], tools, with_runners)))
    return _pools[key]
