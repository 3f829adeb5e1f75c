"""Find the user's modules and data files that a plug-in depends on, by reading its source. No code is run."""

import ast
import os
import sys
import sysconfig
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, lru_cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import resolve_name
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
_LONGEST_PATH = 1024
Value = TypeVar("Value")
_first_read: ContextVar[dict[Any, Any] | None] = ContextVar("first_read", default=None)


class SourceFile(NamedTuple):
    name: str  # the module's, with its packages
    path: Path
    text: bytes


ImportGraph = dict[SourceFile, list[SourceFile]]


@contextmanager
def frozen() -> Iterator[None]:
    """Read each file only once within the block, so that an edit can't change a command that is under way."""
    outer = _first_read.get()
    token = _first_read.set({} if outer is None else outer)
    try:
        yield
    finally:
        _first_read.reset(token)


def read_source(name: str, path: str | Path) -> SourceFile:
    path = Path(path).resolve()
    return SourceFile(name, path, _read_once_if_frozen(path, path.read_bytes))


def data_files(file: SourceFile) -> dict[Path, tuple[int, int]]:
    """Return the files that the user's code names in its strings, each with its size and modification time.

    A name is looked for in the code's folder, the current folder, and any folder there that another string names.
    """

    def find() -> dict[Path, tuple[int, int]]:
        names = list(filter(may_be_path, _imports_and_strings(file.text)[1]))
        folders = [start / name for start in (file.path.parent, Path.cwd()) for name in ("", *names)]
        paths = (folder / name for folder in filter(os.path.isdir, folders) for name in names)
        return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in filter(os.path.isfile, paths)}

    return {} if is_installed(file.path) else _read_once_if_frozen(("data", file.path), find)


def may_be_path(text: str) -> bool:
    """Whether a string may name a file. One such as "/" or ".." is more likely a separator."""
    return len(text) < _LONGEST_PATH and text.isprintable() and Path(text).name not in ("", "..")


def _read_once_if_frozen(key: Any, read: Callable[[], Value]) -> Value:
    if (known := _first_read.get()) is None:
        return read()
    if key not in known:
        known[key] = read()
    return known[key]


def import_graph(root: SourceFile) -> ImportGraph:
    """Map a file, and each of the user's files that it imports at any depth, to its direct imports.

    The order doesn't depend on where the files lie. An import inside a function counts too. An installed package is
    followed only if the root belongs to it.
    """
    return _read_once_if_frozen(("imports", root, *sys.path), lambda: _follow_imports(root))


def _follow_imports(root: SourceFile) -> ImportGraph:
    graph: ImportGraph = {}
    package, waiting = root.name.partition(".")[0], [root]
    files_for = cache(lambda name: list(_files_for(name, package)))
    while waiting:
        if (file := waiting.pop()) not in graph:
            graph[file] = [each for name in _imported_names(file) for each in files_for(name)]
            waiting += graph[file]
    return graph


def is_installed(path: Path) -> bool:
    """Whether the file came with Python or from a package index. An editable install is the user's own."""
    return path.is_relative_to(_STANDARD_LIBRARY) or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def find_source(name: str) -> SourceFile | None:
    """Find the Python file of a module, without importing it or its packages."""
    spec = dict(_specs(name)).get(name)
    return read_source(name, path) if spec and (path := _python_file(spec)) else None


@lru_cache(maxsize=4096)
def _imports_and_strings(text: bytes) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the names that a file imports, relative ones with their dots, and its strings except names of logs."""
    try:
        nodes = list(ast.walk(ast.parse(text)))
    except (SyntaxError, ValueError):  # importing it will say so
        return (), ()
    imports = []
    for node in nodes:
        match node:
            case ast.Import():
                imports += [alias.name for alias in node.names]
            case ast.ImportFrom():
                module = "." * node.level + (node.module or "")
                prefix = f"{module}." if node.module else module
                imports += [module, *(prefix + alias.name for alias in node.names)]  # each may be a submodule
            case ast.Call(func, [ast.Constant(str(name)), *_]):
                if ast.unparse(func).endswith(("import_module", "__import__")):
                    imports.append(name)
    logs = _log_names(nodes)
    constants = (node.value for node in nodes if isinstance(node, ast.Constant) and node not in logs)
    return tuple(dict.fromkeys(imports)), tuple(dict.fromkeys(each for each in constants if isinstance(each, str)))


def _log_names(nodes: list[ast.AST]) -> set[ast.Constant]:
    """Find the literals that name a file which the code appends or logs to, directly or through a variable."""
    stores = Counter(node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    stores.update(node.arg for node in nodes if isinstance(node, ast.arg))
    values = {ast.unparse(node.targets[0]): node.value for node in nodes if isinstance(node, ast.Assign)}
    names, waiting = set(), [path for node in nodes if isinstance(node, ast.Call) for path in _appended_to(node)]
    while waiting:
        match path := waiting.pop():
            case ast.Constant():
                names.add(path)
            case ast.BinOp(_, ast.Div(), last) | ast.Call(_, [*_, last]):  # as in Path(folder, "log.txt")
                waiting.append(last)
            case ast.Name(name) if stores[name] == 1 and name in values:
                waiting.append(values.pop(name))
    return names


def _appended_to(call: ast.Call) -> list[ast.expr]:
    """Return the path argument, if this call opens a file to append to it or sends a logger's output there."""
    function, keywords = ast.unparse(call.func), {each.arg: each.value for each in call.keywords}
    if function.endswith(("basicConfig", "FileHandler")):
        return [keywords["filename"]] if "filename" in keywords else call.args[:1]
    if function.rpartition(".")[2] != "open":
        return []
    given = [*call.args, keywords.get("mode")]
    if isinstance(call.func, ast.Attribute):  # a Path's method takes the mode first
        given.insert(0, call.func.value)
    pairs = pairwise(given)
    return [path for path, mode in pairs if path and isinstance(mode, ast.Constant) and mode.value in ("a", "ab", "at")]


def _imported_names(file: SourceFile) -> Iterator[str]:
    package = file.name if file.path.name == "__init__.py" else file.name.rpartition(".")[0]
    for name in _imports_and_strings(file.text)[0]:
        with suppress(ImportError):  # a relative import outside any package
            yield resolve_name(name, package)


def _files_for(name: str, package: str) -> Iterator[SourceFile]:
    """Yield the user's files that importing this name runs. Of the installed `package`, yield only the module."""
    top = name.partition(".")[0]
    if top in ("", "anchordlm", "__main__"):
        return
    for part, spec in _specs(name):
        if path := _python_file(spec):
            if not is_installed(path) or (top == package and part == name):
                yield read_source(part, path)
            elif top != package:
                return


def _specs(name: str) -> Iterator[tuple[str, ModuleSpec]]:
    """Yield the spec of each of the name's packages and then of the module itself, as far as they exist."""
    found, *rest = name.split(".")
    spec = next(filter(None, (finder.find_spec(found, None) for finder in sys.meta_path)), None)
    while spec:
        yield found, spec
        if not rest or spec.submodule_search_locations is None:
            return
        part = rest.pop(0)
        spec = PathFinder.find_spec(part, list(spec.submodule_search_locations))
        found += f".{part}"


def _python_file(spec: ModuleSpec) -> Path | None:
    return Path(spec.origin).resolve() if spec.origin and spec.origin.endswith(".py") else None
