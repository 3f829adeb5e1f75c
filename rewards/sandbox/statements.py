"""The suite of Python tests. It runs statements, test classes and doctests, and then any pytest files."""

import ast
import random
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from functools import lru_cache
from types import CodeType, CoroutineType, GeneratorType
from typing import Any, NamedTuple

from . import answer
from .bridge import AnswerNames, forward_patches, import_hooks, shared_environment
from .observing import TRACING_SHARE, Observer, keep_compared_values
from .protocol import ANSWER_FILE, PROJECT_ROOT, SOLUTION, Job, Statements, is_doctest
from .rpc import Connection, ConnectionLost
from .suite import MAX_DETAIL, PASSED, Launcher, Outcome, Suite, attempt, compile_answer, failed_statement, outcome_of

_REAL_SEED = random.seed
_ENVIRONMENT_WORDS = ("warnings", "assertWarns", "environ", "chdir")  # signs that tests use the environment
# Tests that import only these, and assign to no attribute, leave the judge as they found it.
_HARMLESS_MODULES = {"collections", "copy", "functools", "itertools", "math", "random", "re", "string", "typing"}
_DOCTEST_CHANGES = re.compile(r"import|\.\w+ *[-+*/|&]?=[^=]|\bdel\b")  # in a doctest, which isn't parsed here
_CLASS_RUNNER = "__run_test_class__"


class StatementSuite(Suite):
    def __init__(self, job: Job, launcher: Launcher) -> None:
        super().__init__(job, launcher)
        assert isinstance(job.suite, Statements)
        self.suite = suite = job.suite
        self.compiled = _compile_tests(suite.setup, suite.harness, suite.tests, suite.traced)
        self.count = max(1, len(suite.tests) + bool(suite.selected))  # until pytest has collected its own
        self._needs_imports = bool(suite.modules or suite.selected) or SOLUTION in self.compiled.text
        hides_a_module = any(name in sys.stdlib_module_names for name, _, _ in suite.modules)
        self.taints_judge = self.compiled.taints_judge or bool(suite.selected) or hides_a_module
        self._failed: dict[int, str | None] = {}  # by the test's index: the statement that failed
        self._pytest_done = 0  # how many of pytest's tests have ended or been skipped; a new process starts there
        self._observer: Observer | None = None
        if suite.traced:
            self._observer = Observer(suite.program, job.cpu_seconds)
            self.launch = self.launch._replace(cpu_seconds=job.cpu_seconds * (1 + TRACING_SHARE))

    def name(self, index: int) -> str:
        if failed := self._failed.get(index):
            return failed
        if index >= len(self.suite.tests):
            return "the program"
        test = self.suite.tests[index].rpartition("\nassert ")[2]
        return (test.partition("\n")[0] if is_doctest(test) else test)[:MAX_DETAIL]

    def run(self, first: int) -> Iterator[Outcome]:
        suite = self.suite
        link = self._start()
        text = "\n".join([self.compiled.text, *(source for _, _, source in suite.test_modules)])
        answer_names = AnswerNames(link, text, suite.shadowed)
        answer_names[_CLASS_RUNNER] = _run_class
        names: dict[str, Any] = {"__name__": "__main__", "__builtins__": answer_names}
        random.seed = lambda *given, **named: _seed_both(link, *given, **named)
        _REAL_SEED(0)

        def load() -> None:
            link.wait()
            forward_patches(link, suite, text)
            if any(word in self.compiled.text for word in _ENVIRONMENT_WORDS):
                environment.enter_context(shared_environment(link, suite.modules))
            for code in self.compiled.prelude:
                exec(code, names)

        imports = import_hooks(suite, link, answer_names) if self._needs_imports else nullcontext()
        with imports, ExitStack() as environment:
            if (outcome := self._attempt(link, first, load)) != PASSED or not (suite.tests or suite.selected):
                if self._observer:
                    self.observed |= dict.fromkeys(range(first, self.count), self.observed[first])
                yield from [outcome] * (self.count - first)
                return
            for index in range(first, len(suite.tests)):
                yield self._attempt(link, index, self._run_test, index, names, link)
            if suite.selected:
                environment.close()  # pytest's run shares it again
                names["__builtins__"].update(names)  # what the statements have defined
                yield from self._run_pytest(max(first, len(suite.tests)), link)

    def _start(self) -> Connection:
        suite, traced_file, marks = self.suite, "", None
        if self._observer:
            self._observer.begin()
            traced_file = f"{PROJECT_ROOT}/{suite.modules[0][1]}" if suite.modules else ANSWER_FILE
            marks = self._observer.file.fileno()
        codes = compile_answer("" if suite.modules else suite.program, suite.setup)
        task = ("serve", codes, suite.modules, bool(suite.tests), traced_file)
        return self.launcher.start_python(self.launch, task, (None, None, marks))

    def _attempt(self, link: Connection, index: int, step: Callable[..., None], *args: Any) -> Outcome:
        """Run a step of the test at `index`. In a try, record what is observed of it."""
        if not (observer := self._observer):
            return attempt(link, step, *args)

        def observed_step() -> None:
            try:
                step(*args)
            finally:
                self.observed[index] = observer.end(sys.exception())
                observer.begin()

        return attempt(link, observed_step)

    def _run_test(self, index: int, names: dict[str, Any], link: Connection) -> None:
        link.last_result = ()
        if is_doctest(test := self.suite.tests[index]):
            from .runners import run_doctest  # slow to import, so only the servers that need it load it

            if failure := run_doctest(test, names):
                self._failed[index] = failure[0][:MAX_DETAIL]
                raise failure[1]
        try:
            exec(self.compiled.tests[index], names)
        except Exception as error:
            self._failed[index] = failed_statement(error, self.compiled.sources, link.last_result)
            raise

    def _run_pytest(self, index: int, link: Connection) -> Iterator[Outcome]:
        """Run the pytest files, and yield their outcomes from number `index`. A skipped test has none."""
        from .runners import PytestRun, Result

        run = PytestRun(self.suite, link, self._pytest_done, self.job.every, self._observer)
        run.run()
        self.recorded += run.recorded
        self._pytest_done += len(run.results)
        results, waiting = list(filter(None, run.results)), run.names[len(run.results) :]
        if not (index or results):
            results = [Result("pytest", RuntimeError("no test ran"))]
        self.count = index + len(results) + len(waiting)
        for position, (name, error, seen) in enumerate(results, index):
            self._failed[position] = name
            if self._observer:  # pytest's own failure, or a test that didn't end, has no observation yet
                self.observed[position] = seen or self._observer.end(None if link.lost else error)
            if link.lost and position == index + len(results) - 1:
                raise ConnectionLost
            yield outcome_of(error) if error else PASSED


def _seed_both(link: Connection, a: Any = None, version: int = 2) -> None:
    """Stand in for `random.seed`, since a test that seeds it means to fix the answer's draws too."""
    _REAL_SEED(a, version)
    link.call(answer.SEED, (a, version), {})


class _CompiledTests(NamedTuple):
    prelude: list[CodeType]  # the setup and the harness
    tests: list[CodeType]
    text: str
    taints_judge: bool
    sources: dict[str, str]  # by the file name that their code has


@lru_cache(maxsize=1024)
def _compile_tests(setup: str, harness: str, tests: tuple[str, ...], traced: bool) -> _CompiledTests:
    """Compile a task's tests.

    The setup runs in the answer's process, which may need it. The judge repeats only its imports and functions.
    """
    sources = {f"<tests {index}>": source for index, source in enumerate((setup, harness, *tests))}
    trees = [ast.parse("" if is_doctest(source) else source) for source in sources.values()]
    trees[0].body = [node for node in trees[0].body if isinstance(node, ast.Import | ast.ImportFrom | ast.FunctionDef)]
    _add_class_runs(trees[1:])
    if traced:
        trees = list(map(keep_compared_values, trees))
    codes = [compile(tree, file, "exec") for file, tree in zip(sources, trees, strict=True)]
    text = "\n".join(sources.values())
    taints = any(_DOCTEST_CHANGES.search(test) for test in filter(is_doctest, tests))
    if not taints and ("import" in text or "." in text):
        taints = any(_taints_judge(node) for tree in trees for node in ast.walk(tree))
    return _CompiledTests(codes[:2], codes[2:], text, taints, sources)


def _taints_judge(node: ast.AST) -> bool:
    if isinstance(node, ast.Import):
        return any(alias.name not in _HARMLESS_MODULES for alias in node.names)
    if isinstance(node, ast.ImportFrom):
        return node.module not in _HARMLESS_MODULES
    return isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load)


def _add_class_runs(trees: list[ast.Module]) -> None:
    """Append a statement that runs each test class to the last piece of code that names the class."""
    classes = [(node, tree) for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)]
    if not classes:
        return
    called = _called_methods([node for tree in trees for node in ast.walk(tree)])
    last_named = {node.id: tree for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name)}
    mixins = {ast.unparse(base) for node, _ in classes for base in node.bases}
    for node, tree in classes:
        if _may_hold_tests(node) and (node.name.startswith("Test") or node.name not in mixins):
            last = max(tree, last_named.get(node.name, tree), key=trees.index)
            last.body += ast.parse(f"{_CLASS_RUNNER}({node.name}, {sorted(called)})").body


def _called_methods(nodes: list[ast.AST]) -> set[str]:
    """Return the methods that the tests call by name, which the judge needn't run again."""
    definitions = Counter(node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef))
    return {node.attr for node in nodes if isinstance(node, ast.Attribute) and definitions[node.attr] == 1}


def _may_hold_tests(node: ast.ClassDef) -> bool:
    """Tell a test class from a helper, which may have a method called `test` too."""
    return "Test" in node.name or bool(node.bases) or "assert" in ast.unparse(node)


def _run_class(kind: Any, done: Sequence[str]) -> None:
    """Run a test class's methods as pytest or unittest would, and raise what the first failing one raises.

    The methods in `done` are left out, since the tests call those themselves.
    """
    if (unittest := sys.modules.get("unittest")) and issubclass(kind, unittest.TestCase):
        return _run_unittest_case(unittest, kind, done)
    members = {name: each for base in kind.__mro__[::-1] for name, each in vars(base).items() if name not in done}
    tests = [name for name in members if name.lower().startswith("test") and callable(getattr(kind, name))]
    if not tests or _needs_arguments(kind.__init__):  # then it is up to the tests to make an instance
        return
    _call_if_present(kind, "setup_class")
    for name in tests:
        if isinstance(members[name], type):
            _run_class(members[name], done)
        elif kind.__name__.startswith("Test") or not _needs_arguments(members[name]):
            instance = kind()
            for step in ("setUp", "setup", "setup_method", name, "teardown_method", "teardown", "tearDown"):
                _call_if_present(instance, step)
    _call_if_present(kind, "teardown_class")


def _needs_arguments(method: Any) -> bool:
    return hasattr(method, "__code__") and method.__code__.co_argcount - len(method.__defaults__ or ()) > 1


def _call_if_present(owner: Any, name: str) -> None:
    """Call a method, if there is one, and run any coroutine or generator that it returns to its end."""
    method = getattr(owner, name, None)
    if not callable(method):
        return
    takes_method = name.endswith("_method") and method.__code__.co_argcount > 1  # optional in pytest
    result = method(None) if takes_method else method()
    if isinstance(result, CoroutineType):
        import asyncio  # slow to import, and seldom needed

        asyncio.run(result)
    elif isinstance(result, GeneratorType):
        list(result)


def _run_unittest_case(unittest: Any, kind: Any, done: Sequence[str]) -> None:
    errors: list[Any] = []
    result = unittest.TestResult()
    result.addError = result.addFailure = result.addSubTest = lambda *report: errors.append(report[-1])
    cases = unittest.defaultTestLoader.loadTestsFromTestCase(kind)
    unittest.TestSuite(case for case in cases if case._testMethodName not in done).run(result)
    for _, error, trace in filter(None, errors):
        raise error.with_traceback(trace)
