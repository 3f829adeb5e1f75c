"""Import plug-ins, named by an entry point, as `module:object` or as `file.py:object`.

A plug-in is imported again if its file, or one that it depends on, has been edited since this process loaded it.
"""

import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cache, partial, reduce
from importlib import import_module, invalidate_caches
from importlib.machinery import ModuleSpec
from importlib.metadata import EntryPoints, entry_points
from importlib.util import cache_from_source, find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

from anchordlm.utils.digests import code_digest, derive_seed, module_digest, used_by
from anchordlm.utils.errors import InputError, suggest
from anchordlm.utils.own_modules import ImportGraph, SourceFile, data_files, find_source, import_graph, read_source

Base = TypeVar("Base")


class _Import(NamedTuple):
    """What a user's module depended on when it was imported."""

    files: frozenset[SourceFile]  # every file of the plug-in that it was imported for
    data: dict[Path, tuple[int, int]]  # the files that its own code names, which it may have read on import
    spec: ModuleSpec | None  # importlib.reload replaces it; None if the module is only imported in a function


_imports: dict[tuple[str, Path], _Import] = {}
_folders: list[str] = []  # the plug-ins' folders that we have put on sys.path


def find_function(kind: str, name: str) -> Callable[..., Any]:
    """Import the function that `name` stands for. `kind`, such as reward or env, picks the group of entry points."""
    if not callable(function := import_object(_resolve_entry_point(kind, name))):
        raise InputError(f"{name} is a {type(function).__name__}, not a function.")
    return function


def code_of(name: str, kind: str = "reward") -> str:
    """Hash a plug-in's code: the file that its name points at, and the user's modules that it imports.

    `kind` matters only for the name of an entry point.
    """
    name = _resolve_entry_point(kind, name)
    module = _import(name.rpartition(":")[0])
    plugin = _object_in(module, name)
    if module.__name__.startswith("anchordlm.") or not Path(getattr(module, "__file__", None) or "").is_file():
        return code_digest(plugin)
    return module_digest(read_source(module.__name__, str(module.__file__)))


def _resolve_entry_point(kind: str, name: str) -> str:
    """Return the `module:object` that an entry point stands for. Any other name stays as it is."""
    if name.rpartition(":")[0]:
        return name
    if name not in _entry_points(kind).names:  # its package may have been installed since the last scan
        _entry_points.cache_clear()
    installed = _entry_points(kind)
    if name not in installed.names:
        raise InputError(
            f"Unknown {kind} '{name}'. {suggest(name, installed.names)} For your own, write file.py:function."
        )
    return f"{installed[name].module}:{installed[name].attr}"


@cache  # each scan reads the metadata of every installed package
def _entry_points(kind: str) -> EntryPoints:
    return entry_points(group=f"anchordlm.{kind}s")


def find_class(name: str, built_in: Mapping[str, type[Base]], base: type[Base], what: str) -> type[Base]:
    """Return a built-in class by its name, or import a user's subclass of `base` and check its methods."""
    if name in built_in:
        return built_in[name]
    check_name(name, built_in, what)
    if not (isinstance(plugin := import_object(name), type) and issubclass(plugin, base)):
        raise InputError(f"The {what} {name} must be a subclass of anchordlm.{base.__name__}.")
    if inspect.isabstract(plugin):
        raise InputError(f"The {what} {name} must define {' and '.join(sorted(vars(plugin)['__abstractmethods__']))}.")
    for method, ours in inspect.getmembers(base, inspect.isfunction):
        parameters = list(inspect.signature(ours).parameters)
        try:
            if inspect.isfunction(theirs := inspect.getattr_static(plugin, method)):
                inspect.signature(theirs).bind(*parameters)
        except TypeError:
            raise InputError(f"The {what} {name} must define {method} as {method}({', '.join(parameters)}).") from None
    return plugin


def check_name(name: str, built_in: Collection[str], what: str) -> str:
    """Refuse a name that is neither built in nor a plug-in's. Nothing is imported."""
    if name not in built_in and not name.rpartition(":")[0]:
        raise InputError(f"Unknown {what} '{name}'. {suggest(name, built_in)} For your own, write file.py:object.")
    return name


def import_object(name: str) -> Any:
    """Import the object that is named as `module:object` or `file.py:object`."""
    return _object_in(_import(name.rpartition(":")[0]), name)


def _object_in(module: ModuleType, name: str) -> Any:
    source, _, dotted = name.rpartition(":")
    attribute, *inner = dotted.split(".")
    if not hasattr(module, attribute) and source == "__main__":
        raise InputError(
            f"'{attribute}' was defined in the script or notebook that saved this. Define it here too, or move it to a "
            f"file and write FILE.py:{attribute} in place of {name} in the saved recipe or anchordlm.json."
        )
    if not hasattr(module, attribute):
        known = [key for key in vars(module) if not key.startswith("_")]
        raise InputError(f"{source} has no '{attribute}'. {suggest(attribute, known) if known else ''}")
    plugin = getattr(module, attribute)
    if source == "__main__":
        for file in used_by(plugin).files:
            _refuse_outdated(file)
    try:
        return reduce(getattr, inner, plugin)
    except AttributeError as error:
        raise InputError(f"There is no {name}: {error}.") from None


def name_of(plugin: Any) -> str:
    """Return the name by which `import_object` finds a function or class again."""
    module, name = inspect.getmodule(plugin), getattr(plugin, "__name__", "")
    if module is None or getattr(module, name, None) is not plugin:
        raise InputError(
            f"{plugin!r:.80} can't be named in a saved file. Give a function or class that is defined at the top "
            "level of a module, and any arguments as its options."
        )
    return f"{module.__name__}:{name}"


def lasting_name_of(plugin: Any) -> str:
    """Name a plug-in so that it is found from any folder: by its file's path, if its module is in no package."""
    name, module = name_of(plugin), sys.modules[plugin.__module__]
    file = None if module.__package__ or module.__name__ == "__main__" else getattr(module, "__file__", None)
    return f"{Path(file).resolve()}:{plugin.__name__}" if file else name


def _import(source: str) -> ModuleType:
    return _import_file(Path(source)) if source.endswith(".py") else _import_module(source)


def _import_module(name: str) -> ModuleType:
    if name == "__main__":
        return sys.modules[name]
    top = name.partition(".")[0]
    if name not in sys.modules and (not top.isidentifier() or find_spec(top) is None):
        raise InputError(f"No module '{name}' is installed. For a file of your own, write {name}.py:function.")
    file = find_source(name) if top != "anchordlm" else None
    try:
        return _load_current(file, partial(import_module, name)) if file else import_module(name)
    except (ImportError, SyntaxError) as error:
        raise InputError(f"Importing {name} failed: {error}") from error


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"There is no file {path}. A relative path starts at the recipe's folder or the current one.")
    file = read_source("", path)
    name = f"anchordlm_plugin_{derive_seed(file.path, file.text)}"

    def load() -> ModuleType:
        if name not in sys.modules:
            spec = spec_from_file_location(name, path.absolute())
            assert spec and spec.loader
            sys.modules[name] = module_from_spec(spec)
            try:
                spec.loader.exec_module(sys.modules[name])
            except Exception as error:
                del sys.modules[name]
                raise InputError(f"Importing {path} failed: {type(error).__name__}: {error}") from error
        return sys.modules[name]

    search_beside(path)
    return _load_current(file._replace(name=name), load)


def _load_current(file: SourceFile, load: Callable[[], ModuleType]) -> ModuleType:
    """Load the current version of a module and of the user's modules that it imports."""
    _forget_outdated(file)
    is_new = file.name not in sys.modules
    try:
        module = load()
        if is_new and _forget_outdated(file):  # it put a folder on sys.path, so more of its imports are found
            module = load()
    finally:  # a module may have been imported before a failure, and the user is about to edit it
        _remember(file)
    return module


def search_beside(file: Path) -> None:
    """Put a file's folder on sys.path, after the installed packages and before other plug-ins' folders."""
    folder = str(file.resolve().parent)
    if folder in sys.path and folder not in _folders:
        return
    _folders[:] = [folder, *(other for other in _folders if other != folder and other in sys.path)]
    sys.path[:] = [*(entry for entry in sys.path if entry not in _folders), *_folders]


def _forget_outdated(root: SourceFile) -> bool:
    """Unload each outdated module that `root` depends on, so that it is imported anew. Return whether there was one."""
    graph = import_graph(root)
    known = {file: _imports.get((file.name, file.path)) for file in graph}
    with_edited_data = {file for file, before in known.items() if before and before.data != data_files(file)}
    outdated = tuple(f"{file.name}." for file in _outdated(graph, with_edited_data))
    loaded = list(sys.modules) if outdated else []
    for name in (name for name in loaded if f"{name}.".startswith(outdated)):
        del sys.modules[name]
        package, _, attribute = name.rpartition(".")
        if package in sys.modules:  # or `from package import module` would still find it
            vars(sys.modules[package]).pop(attribute, None)
    if root.name not in sys.modules:
        invalidate_caches()
        for file in graph:
            _drop_old_bytecode(file.path)
    return bool(outdated)


def _refuse_outdated(root: SourceFile) -> None:
    """Raise if a module is outdated that the running script or notebook imported itself, so we can't replace it."""
    if outdated := _outdated(import_graph(root), set()):
        reloads = "; ".join(f"importlib.reload({file.name})" for file in reversed(outdated))
        raise InputError(
            f"{outdated[-1].path} has been edited since this script or notebook imported it. Start Python again, or "
            f"run {reloads} and then the cells that import from there."
        )
    _remember(root)


def _remember(root: SourceFile) -> None:
    """Record the present state of the files that `root` depends on, so that a later edit is noticed."""
    files = frozenset(import_graph(root))
    for file in files:
        spec = getattr(sys.modules.get(file.name), "__spec__", None)
        _imports[file.name, file.path] = _Import(files, data_files(file), spec)


def _outdated(graph: ImportGraph, changed: set[SourceFile]) -> list[SourceFile]:
    """List the loaded modules that depend on an edited file, on one in `changed`, or on another project's module."""
    loaded = {file: sys.modules[file.name] for file in graph if getattr(sys.modules.get(file.name), "__file__", None)}
    # Another project may have a module of the same name, which is then the one in sys.modules.
    foreign = {file for file, module in loaded.items() if Path(str(module.__file__)).resolve() != file.path}
    affected = _with_importers(foreign | changed, graph)
    affected_since = cache(lambda files: _with_importers(graph.keys() - files, graph))
    outdated = []
    for file, module in loaded.items():
        before = _imports.get((file.name, file.path))
        is_as_imported = before and (before.spec is None or before.spec is module.__spec__)
        if file in affected or (before and is_as_imported and file in affected_since(before.files)):
            outdated.append(file)
    return outdated


def _with_importers(targets: set[SourceFile], graph: ImportGraph) -> set[SourceFile]:
    """Return these files, and all that import one of them at any depth."""
    if not targets:
        return set()
    importers = defaultdict(set)
    for file, imports in graph.items():
        for imported in imports:
            importers[imported].add(file)
    found, waiting = set(targets), list(targets)
    while waiting:
        new = importers[waiting.pop()] - found
        waiting += new
        found |= new
    return found


def _drop_old_bytecode(path: Path) -> None:
    """Delete stale bytecode, which Python keeps if an edit changed neither the file's size nor its time's second."""
    with suppress(OSError):
        if (bytecode := Path(cache_from_source(str(path)))).stat().st_mtime_ns <= path.stat().st_mtime_ns:
            bytecode.unlink()
