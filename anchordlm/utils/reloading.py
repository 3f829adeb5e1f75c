"""Keep a process from running an old copy of a plug-in whose file, or a module that it imports, has been edited."""

import sys
from collections import defaultdict
from contextlib import suppress
from functools import cache
from importlib import invalidate_caches
from importlib.machinery import ModuleSpec
from importlib.util import cache_from_source
from pathlib import Path
from typing import NamedTuple

from anchordlm.utils.errors import InputError
from anchordlm.utils.own_modules import ImportGraph, SourceFile, data_files, import_graph


class _Import(NamedTuple):
    files: frozenset[SourceFile]  # all of the plug-in that it was imported for, as they were
    data: dict[Path, tuple[int, int]]  # the files that its own code names, which it may have read on import
    spec: ModuleSpec | None  # importlib.reload replaces it; None if the module is only imported in a function


_imports: dict[tuple[str, Path], _Import] = {}
_folders: list[str] = []  # those that we have put on sys.path


def search_beside(file: Path) -> None:
    """Let the file import those beside it. Installed packages come first, and other plug-ins' folders after it."""
    folder = str(file.resolve().parent)
    if folder in sys.path and folder not in _folders:
        return
    if folder in _folders:
        _folders.remove(folder)
    _folders.insert(0, folder)
    sys.path[:] = [*(entry for entry in sys.path if entry not in _folders), *_folders]


def forget_outdated(root: SourceFile) -> bool:
    """Drop each outdated module that the root leads to, so that it is imported anew. Returns whether there was one."""
    graph = import_graph(root)
    outdated = tuple(f"{file.name}." for file in _outdated(graph, _with_other_data(graph)))
    for name in [name for name in sys.modules if f"{name}.".startswith(outdated)]:
        del sys.modules[name]
        package, _, attribute = name.rpartition(".")
        if package in sys.modules:  # or `from package import module` would still find it
            vars(sys.modules[package]).pop(attribute, None)
    if root.name not in sys.modules:
        invalidate_caches()
        for file in graph:
            _drop_old_bytecode(file.path)
    return bool(outdated)


def refuse_outdated(root: SourceFile) -> None:
    """For a module that the running script or notebook has imported itself, and that we therefore can't replace."""
    if outdated := _outdated(import_graph(root), set()):
        reloads = "; ".join(f"importlib.reload({file.name})" for file in reversed(outdated))
        raise InputError(
            f"{outdated[-1].path} has been edited since this script or notebook imported it. Start Python again, or "
            f"run {reloads} and then the cells that import from there."
        )
    remember(root)


def remember(root: SourceFile) -> None:
    """Note that the modules that the root leads to are imported as their files are now."""
    files = frozenset(import_graph(root))
    for file in files:
        spec = getattr(sys.modules.get(file.name), "__spec__", None)
        _imports[file.name, file.path] = _Import(files, data_files(file), spec)


def _with_other_data(graph: ImportGraph) -> set[SourceFile]:
    before = {file: _imports.get((file.name, file.path)) for file in graph}
    return {file for file, known in before.items() if known and known.data != data_files(file)}


def _outdated(graph: ImportGraph, changed: set[SourceFile]) -> list[SourceFile]:
    """The imported modules that lead to an edited file, to one of `changed` or to another project's of its name."""
    loaded = {file: sys.modules[file.name] for file in graph if getattr(sys.modules.get(file.name), "__file__", None)}
    foreign = {file for file, module in loaded.items() if Path(str(module.__file__)).resolve() != file.path}
    affected = _leading_to(foreign | changed, graph)
    affected_since = cache(lambda files: _leading_to(graph.keys() - files, graph))
    outdated = []
    for file, module in loaded.items():
        before = _imports.get((file.name, file.path))
        is_as_imported = before and (before.spec is None or before.spec is module.__spec__)
        if file in affected or (before and is_as_imported and file in affected_since(before.files)):
            outdated.append(file)
    return outdated


def _leading_to(targets: set[SourceFile], graph: ImportGraph) -> set[SourceFile]:
    """These files, and all that import one of them, directly or through each other."""
    importers = defaultdict(set)
    for file, imports in graph.items() if targets else ():
        for imported in imports:
            importers[imported].add(file)
    found, waiting = set(targets), list(targets)
    while waiting:
        waiting += (new := importers[waiting.pop()] - found)
        found |= new
    return found


def _drop_old_bytecode(path: Path) -> None:
    """Python would keep it after an edit that left the file's size as it was, and its time to the second."""
    with suppress(OSError):
        if (bytecode := Path(cache_from_source(str(path)))).stat().st_mtime_ns <= path.stat().st_mtime_ns:
            bytecode.unlink()
