"""Make the tests in the judge and the answer in its own process seem to be one Python program.

The tests see the answer's names and can import its modules. Their patches, environment variables and working folder
reach the answer, and its warnings reach them.
"""

import ast
import builtins
import os
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from importlib.machinery import FileFinder, ModuleSpec
from pathlib import Path
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any

from . import answer
from .observing import keep_compared_values
from .protocol import PROJECT_ROOT, SOLUTION, STAR_IMPORT, Module, Statements
from .rpc import Connection, Remote

# Names by which an answer could control pytest or Python, so no star import brings them.
_CONTROL_NAMES = re.compile(r"pytest.+|collect_ignore.*|(?i:setup|teardown)_?(?i:module|function)|__(?!version__)\w+__")
_PATCH_PATTERNS = (  # each captures the names of a module and of its attribute
    r"""(?:patch|setattr)\(\s*["']([\w.]+)\.(\w+)["']""",
    r"""(?:patch\.object|setattr)\(\s*([\w.]+),\s*["'](\w+)["']""",
    r"(?m)(?:^|[:;]) *([\w.]+)\.(\w+) = ",
)
_CAPTURED = {("sys", "stdout"), ("sys", "stderr")}  # never patched, since each call brings back what was printed


class AnswerNames(dict[str, Any]):
    """The tests' `__builtins__`, through which they see the answer's names.

    A name is looked up among the tests' own, then among Python's built-ins and standard modules, and only then in the
    answer. The `shadowed` names mean the answer's even though Python has them too.
    """

    def __init__(self, link: Connection, text: str, shadowed: tuple[str, ...]) -> None:
        super().__init__(vars(builtins))
        self["callable"] = lambda each: link.ask("callable", each._handle) if type(each) is Remote else callable(each)
        for name in shadowed:
            self.pop(name, None)
        self._link, self.text, self._shadowed = link, text, shadowed
        self._variables: dict[str, Any] = {}

    def __missing__(self, name: str) -> Any:
        if name not in self._shadowed and (module := self.standard_module(name)):
            return self.setdefault(name, module)
        last_result = self._link.last_result
        changed = self._link.call(answer.LOOK_UP, (name,), {})
        self._link.last_result = last_result
        for value in changed:
            if type(value) is Remote:
                return self.setdefault(name, value)
            self._variables[name] = value  # a variable, which the answer may bind again
        return self._variables[name]

    def standard_module(self, name: str) -> Any:
        """Return the standard module of this name, if the tests use it and left its import to the answer."""
        if name in sys.stdlib_module_names and (used := re.findall(rf"\b{name}\.(\w+)", self.text)):
            with suppress(ImportError):
                module = import_module(name)
                if all(hasattr(module, attribute) for attribute in used):
                    return module
        return None


@contextmanager
def import_hooks(suite: Statements, link: Connection, answer_names: AnswerNames) -> Iterator[None]:
    """Let the tests import their own files, and stand-ins for the answer's modules."""
    modules = suite.modules or ((SOLUTION, f"{SOLUTION}.py", ""),)
    answer_names["__import__"] = _StarImports(suite, link, answer_names).import_module
    importers = [_StandInImporter(modules, link), _TestFileImporter(suite, answer_names)]
    for importer in importers:
        importer.install()
    sys.path_hooks.insert(0, partial(_empty_finder, Path.cwd()))
    try:
        yield
    finally:
        del sys.meta_path[: len(importers)], sys.path_hooks[0]


def in_answers_process(link: Connection, function: Callable[..., Any]) -> Any:
    """Return a stand-in that runs one of the sandbox's functions in the answer's process. Don't trust its results."""
    return link.call(answer.MODULE, ("getattr", function.__module__, function.__name__), {})


def _empty_finder(scratch: Path, path: str) -> FileFinder:
    """Find no module in the scratch folder. Tests often put it on sys.path, and the answer can write to it."""
    if not Path(path).resolve().is_relative_to(scratch):
        raise ImportError
    return FileFinder(os.devnull)


class _TestFileImporter(answer.MemoryImporter):
    """Imports the tests' own modules. In a project, or after a star import, they see only what they import."""

    def __init__(self, suite: Statements, answer_names: AnswerNames) -> None:
        super().__init__(suite.test_modules)
        self._answer_names, self._is_project, self._is_traced = answer_names, bool(suite.modules), suite.traced

    def exec_module(self, module: ModuleType) -> None:
        names: dict[str, Any] = self._answer_names
        if self._is_project:
            names = vars(builtins) | {name: names[name] for name in ("callable", "__import__") if name in names}
        elif STAR_IMPORT.search(self._files[module.__name__][1]):
            names = vars(builtins) | dict(names)
        vars(module)["__builtins__"] = names
        super().exec_module(module)

    def _compile(self, source: str, file: str) -> CodeType:
        code = keep_compared_values(ast.parse(source, file)) if self._is_traced else source
        return compile(code, file, "exec", dont_inherit=True)


class _StarImports:
    """Handles star imports from the answer. Only `suite.shadowed` may replace the tests' own names, or Python's."""

    def __init__(self, suite: Statements, link: Connection, answer_names: AnswerNames) -> None:
        self._suite, self._link, self._answer_names = suite, link, answer_names
        self._taken: dict[str, list[Any]] = defaultdict(list)  # the values that each name has had from the answer

    def import_module(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        """Import as `__import__` does. For a star import, return an object with just the names to bind."""
        if fromlist != ("*",):
            return __import__(name, globals, locals, fromlist, level)
        module = __import__(name, globals, locals, ("__name__",), level)
        if type(module) is _StandIn:
            values = self._from_answer(module)
        else:  # a helper of the tests' may pass the answer's names on
            module = __import__(name, globals, locals, fromlist, level)
            public = getattr(module, "__all__", [name for name in vars(module) if not name.startswith("_")])
            values = {name: getattr(module, name) for name in public}
        allowed = {name: value for name, value in values.items() if self._may_bind(name, value, globals)}
        return SimpleNamespace(**{**allowed, "__all__": list(allowed)})

    def _from_answer(self, module: ModuleType) -> dict[str, Any]:
        """Fetch a module's public names, except data that no test mentions and standard modules."""
        own_name = module.__name__ if self._suite.modules else "answer"
        mentioned = set(re.findall(r"\w+", self._answer_names.text))
        values = {}
        for name, is_callable in dict(in_answers_process(self._link, answer.public_names)(own_name)).items():
            if _CONTROL_NAMES.fullmatch(name) or not (is_callable or name in mentioned):
                continue
            standard = None if name in self._suite.shadowed else self._answer_names.standard_module(name)
            values[name] = standard or getattr(module, name)
            self._taken[name].append(values[name])
        return values

    def _may_bind(self, name: str, value: Any, names: dict[str, Any]) -> bool:
        if name in self._suite.shadowed or not self._is_answers(name, value):
            return True
        return self._is_answers(name, names[name]) if name in names else not hasattr(builtins, name)

    def _is_answers(self, name: str, value: Any) -> bool:
        return any(value is taken for taken in self._taken.get(name, ()))


class _StandInImporter(answer.MemoryImporter):
    def __init__(self, modules: Iterable[Module], link: Connection) -> None:
        super().__init__(modules)
        self._link = link

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _StandIn(spec.name, partial(self._ask, spec.name))

    def _ask(self, module: str, action: str, *given: Any) -> Any:
        return self._link.call(answer.MODULE, (action, module, *given), {})

    def exec_module(self, module: Any) -> None:
        module.__ask__("import")


class _StandIn(ModuleType):
    """A module that forwards to one in the answer's process, so that `monkeypatch` and `mock.patch` reach that."""

    def __init__(self, name: str, ask: Callable[..., Any]) -> None:
        super().__init__(name)
        self.__ask__ = ask
        self.__replaced__: dict[str, list[Any]] = defaultdict(list)

    def __getattr__(self, name: str) -> Any:
        if name in ("__path__", "__cached__", "__file__", "__wrapped__", "pytest_plugins"):
            raise AttributeError(name)
        return self.__ask__("getattr", name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("__") or type(value) is ModuleType:
            super().__setattr__(name, value)
        elif type(value) is not _StandIn:  # a package has its submodules in the answer's process already
            with suppress(AttributeError):
                self.__replaced__[name].append(getattr(self, name))
            self.__ask__("setattr", name, value)

    def __delattr__(self, name: str) -> None:
        """Undo the last patch, if any. For a name that isn't in `__dict__`, patchers do that by deleting it."""
        if replaced := self.__replaced__[name]:
            self.__ask__("setattr", name, replaced.pop())
        else:
            self.__ask__("delattr", name)


def forward_patches(link: Connection, suite: Statements, tests: str) -> None:
    """Give the answer the patches that the `tests` put on other modules, as `mock.patch("time.sleep")` does."""
    own_modules = ("answer", SOLUTION, *(name for name, _, _ in suite.modules))
    originals = _patch_targets(tests, (*own_modules, *(name for name, _, _ in suite.test_modules)))
    if not originals:
        return
    sent, patch = dict(originals), in_answers_process(link, answer.patch)

    def send_changes() -> None:
        for (module, name), original in originals.items():
            if (value := getattr(sys.modules[module], name, original)) is not sent[module, name]:
                sent[module, name] = value
                patch(own_modules, module, name, *([] if value is original else [value]))

    link.before_request.append(send_changes)


def _patch_targets(tests: str, own_modules: Collection[str]) -> dict[tuple[str, str], Any]:
    """Find the attributes that the tests' text may patch outside `own_modules`, with their values before it does."""
    if not ("patch" in tests or "setattr" in tests or "import " in tests):
        return {}
    imported = {"builtins", *re.findall(r"\w+", " ".join(re.findall(r"import .*|patch\(.*|setattr\(.*", tests)))}
    targets = {}
    for module, name in {target for pattern in _PATCH_PATTERNS for target in re.findall(pattern, tests)} - _CAPTURED:
        package = module.partition(".")[0]
        if package in imported and package not in own_modules:
            with suppress(Exception):  # it is a variable or a class
                targets[module, name] = getattr(import_module(module), name)
    return targets


@contextmanager
def shared_environment(link: Connection, modules: Iterable[Module]) -> Iterator[None]:
    """Send the tests' working folder and environment variables to the answer, and receive its warnings."""
    module_names = {f"{PROJECT_ROOT}/{path}": name for name, path, _ in modules}
    sent, update = _environment(), in_answers_process(link, answer.update_environment)

    def warn(message: str, category: type[Warning], file: str, line: int) -> None:
        warnings.warn_explicit(message, category, file, line, module_names.get(file, file.removesuffix(".py")))

    def send_changes() -> None:
        nonlocal sent
        if (current := _environment()) != sent:
            (old_folder, old_variables), (folder, variables) = sent, current
            sent = current
            changed = {name: value for name, value in variables.items() if old_variables.get(name) != value}
            update(folder if folder != old_folder else None, changed, list(old_variables.keys() - variables.keys()))

    in_answers_process(link, answer.forward_warnings)(warn)
    link.before_request.append(send_changes)
    try:
        yield
    finally:
        link.before_request.remove(send_changes)


def _environment() -> tuple[str, dict[bytes, bytes]]:
    variables = os.environ._data.copy()  # type: ignore[attr-defined]  # the public mapping is slow
    return os.getcwd(), variables  # noqa: PTH109
