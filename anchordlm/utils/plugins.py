"""Find plug-ins by entry point, `module:object` or `file.py:object`."""

import inspect
import sys
from collections.abc import Callable, Collection, Mapping
from functools import partial, reduce
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from anchordlm.utils.digests import of_code, of_module, used_by
from anchordlm.utils.errors import InputError, suggest
from anchordlm.utils.own_modules import SourceFile, find_source, read_source
from anchordlm.utils.reloading import forget_outdated, refuse_outdated, remember, search_beside
from anchordlm.utils.seeds import derive_seed

Base = TypeVar("Base")


def find(kind: str, name: str) -> Callable[..., Any]:
    """The function that `name` stands for. `kind` is reward or env."""
    if not callable(function := import_object(_in_full(kind, name))):
        raise InputError(f"{name} is a {type(function).__name__}, not a function.")
    return function


def code_of(name: str, kind: str = "reward") -> str:
    """The digest of a plug-in's code: the file that its name points at, and the user's modules that it imports.

    `kind` matters only for the name of an entry point.
    """
    name = _in_full(kind, name)
    module = _import(name.rpartition(":")[0])
    plugin = _object_in(module, name)
    if module.__name__.startswith("anchordlm.") or not Path(getattr(module, "__file__", None) or "").is_file():
        return of_code(plugin)
    return of_module(read_source(module.__name__, str(module.__file__)))


def _in_full(kind: str, name: str) -> str:
    """The `module:object` that an entry point stands for. Any other name stays as it is."""
    if name.rpartition(":")[0]:
        return name
    installed = entry_points(group=f"anchordlm.{kind}s")
    if name not in installed.names:
        raise InputError(
            f"Unknown {kind} '{name}'. {suggest(name, installed.names)} For your own, write file.py:function."
        )
    return f"{installed[name].module}:{installed[name].attr}"


def find_class(name: str, built_in: Mapping[str, type[Base]], base: type[Base], what: str) -> type[Base]:
    """A built-in class by its name, or a user's subclass of `base`."""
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
    """`module:object` or `file.py:object`."""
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
            refuse_outdated(file)
    try:
        return reduce(getattr, inner, plugin)
    except AttributeError as error:
        raise InputError(f"There is no {name}: {error}.") from None


def name_of(plugin: Any) -> str:
    """The name by which `import_object` finds a function or class again."""
    module, name = inspect.getmodule(plugin), getattr(plugin, "__name__", "")
    if module is None or getattr(module, name, None) is not plugin:
        raise InputError(
            f"{plugin!r:.80} can't be named in a saved file. Give a function or class that is defined at the top "
            "level of a module, and any arguments as its options."
        )
    return f"{module.__name__}:{name}"


def lasting_name_of(plugin: Any) -> str:
    """As `name_of`, but a module in no package is named by its file, which can be found from any folder."""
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
        return _up_to_date(file, partial(import_module, name)) if file else import_module(name)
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
    return _up_to_date(file._replace(name=name), load)


def _up_to_date(file: SourceFile, load: Callable[[], ModuleType]) -> ModuleType:
    """Load a module as its file, and the user's files that it imports, are now."""
    forget_outdated(file)
    is_new = file.name not in sys.modules
    try:
        module = load()
        if is_new and forget_outdated(file):  # it has added a folder to sys.path, which shows more of its imports
            module = load()
    finally:  # a helper may have been imported before the failure, and is about to be mended
        remember(file)
    return module
