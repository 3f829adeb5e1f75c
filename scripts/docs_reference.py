"""A MkDocs hook that fills docs/reference/ from the code.

`<!-- generate: NAME ARGUMENT... -->` in a page becomes the Markdown that the generator of that name yields.
mkdocstrings renders docstrings, and this hook lists keys and options. A missing description fails the build.
"""

import inspect
import json
import re
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from tempfile import TemporaryDirectory
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import griffe
import typer
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.plugins import event_priority, get_plugin_logger
from mkdocs.structure.pages import Page
from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

import anchordlm
from anchordlm.backbones import families as backbone_families
from anchordlm.backbones.gemma import DiffusionGemma
from anchordlm.cli import app
from anchordlm.evaluation import results
from anchordlm.evaluation.arms import ARMS
from anchordlm.policy import candidates
from anchordlm.policy.base import LanguageModelPolicy
from anchordlm.policy.kinds import Guesser, Writer
from anchordlm.policy.loading import policy_class
from anchordlm.policy.reviser import sources
from anchordlm.policy.settings import GUESSER, KIND_DESCRIPTIONS, WRITER
from anchordlm.recipes.catalogue import shipped_recipes
from anchordlm.recipes.comparison import Comparison
from anchordlm.recipes.schema import Recipe
from anchordlm.training.settings import StageSettings

ROOT = Path(__file__).parents[1]
Model = type[BaseModel]
# A recipe's sections that most readers want. They come first, and the others follow in the order of the fields.
_FIRST_SECTIONS = ("env", "backbone", "policy", "rewards", "decoding", "warm_start", "grpo", "evaluation", "logging")
# The pages that list a key's possible values.
_SEE_ALSO = {
    "env.name": "[Environments](envs.md)",
    "backbone.family": "[Backbone families](families.md)",
    "policy.kind": "[Policies](policies.md)",
    "policy.scorer.menu": "[Sources of candidates](policies.md#sources-of-candidates)",
    "policy.reviser.menu": "[Sources of edits](policies.md#sources-of-edits)",
    "rewards.N.name": "[Rewards](rewards.md)",
    "evaluation.arms": "[Arms](arms.md)",
    "evaluation.overlap": "[Environments](envs.md)",
    "arms": "[Arms](arms.md)",
}
_FAMILY_CLASSES = {"diffusion_gemma": DiffusionGemma}  # a family with no constant is described by its class
_TYPE_WORDS = {bool: "true or false", int: "integer", float: "number", str: "string", Path: "path"}
_PROSE_ONLY = {
    **dict.fromkeys(["members", "show_root_heading", "show_root_toc_entry", "separate_signature"], False),
    **dict.fromkeys(["show_docstring_parameters", "show_docstring_attributes", "show_docstring_returns"], False),
    "merge_init_into_class": False,
}

log = get_plugin_logger("reference")
_layout = TemporaryDirectory()
_generators: dict[str, Callable[..., Iterator[str]]] = {}


@event_priority(100)
def on_config(config: MkDocsConfig) -> None:
    """Give mkdocstrings a copy of the source that is laid out as it is installed, with envs/ and rewards/ inside."""
    package, caches = Path(_layout.name, "anchordlm"), shutil.ignore_patterns("__pycache__")
    for name, target in {"anchordlm": package, "envs": package / "envs", "rewards": package / "rewards"}.items():
        shutil.copytree(ROOT / name, target, ignore=caches, dirs_exist_ok=True)
    config.plugins["mkdocstrings"].config["handlers"]["python"]["paths"] = [_layout.name]


def on_shutdown() -> None:
    _layout.cleanup()


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    if page.file.src_uri == "reference/python.md":
        for name in vars(anchordlm)["__all__"]:
            is_listed = f"::: anchordlm.{name}" in markdown.splitlines()
            _required(is_listed and _own_docstring(getattr(anchordlm, name)), f"anchordlm.{name}, in python.md,")

    def expand(directive: re.Match[str]) -> str:
        name, *arguments = directive[1].split()
        return "\n\n".join(_generators[name](*arguments))

    return re.sub(r"^<!-- generate: (.+) -->$", expand, markdown, flags=re.MULTILINE)


def generator(function: Callable[..., Iterator[str]]) -> Callable[..., Iterator[str]]:
    _generators[function.__name__] = function
    return function


# Reading docstrings


@cache
def _source(module: str) -> griffe.Module:
    file = Path(inspect.getfile(sys.modules[module]))
    return griffe.visit(module, file, file.read_text(encoding="utf-8"), docstring_parser="google")


def _own_docstring(owner: Any) -> str:
    """Return the docstring that is written in the source. A dataclass with none would have its signature."""
    written = _source(owner.__module__)[owner.__qualname__].docstring
    return written.value if written else ""


def _member_docs(owner: Any) -> dict[str, str]:
    """Return what a class's or a function's own source says about each of its attributes or parameters."""
    parsed = _source(owner.__module__)[owner.__qualname__]
    sections = parsed.docstring.parse(warnings=False) if parsed.docstring else []
    listed = [item for section in sections if section.kind in ("parameters", "attributes") for item in section.value]
    docs = {item.name.lstrip("*"): item.description for item in listed}
    return docs | {name: each.docstring.value for name, each in parsed.attributes.items() if each.docstring}


def _required(text: str | Literal[False] | None, what: str) -> str:
    if not text:
        log.warning("%s has no description. Write one in the source.", what)
    return text or ""


def _prose(owner: Any) -> str:
    """Return the directive that renders an object's docstring, without its lists of parameters and attributes."""
    path = f"{owner.__module__}.{owner.__qualname__}"
    _required(_own_docstring(owner), path)
    return next(docstring(path))


# Writing Markdown


def _heading(level: int, name: str, anchor: str = "") -> str:
    return f"{'#' * level} `{name}` {{#{anchor or name}}}"


def _entry(name: str, facts: Sequence[str], description: str) -> str:
    """Return one item of a definition list."""
    small = f" <small>{' · '.join(filter(None, facts))}</small>" if any(facts) else ""
    return f"`{name}`{small}\n:   {textwrap.indent(description, '    ').lstrip()}"


def _as_yaml(value: Any) -> str:
    """Write a value as a recipe would. A section that only has a name is written as that name."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(_as_yaml(getattr(item, 'name', item)) for item in value)}]"
    is_plain = isinstance(value, str) and re.fullmatch(r"\w[\w./:-]*", value)
    return value if is_plain else json.dumps(to_jsonable_python(value))


def _default(value: Any) -> str:
    if value is inspect.Parameter.empty:
        return "required"
    return (
        "" if value is None or value in ([], {}, ()) or isinstance(value, BaseModel) else f"default `{_as_yaml(value)}`"
    )


def _type(annotation: Any, anchors: Mapping[Model, str] = {}) -> str:
    """Say in words which values a type takes. A model that has an anchor becomes a link."""
    origin, inner = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _type(inner[0], anchors)
    if origin is Literal:
        return " | ".join(f"`{value}`" for value in inner)
    if origin in (Union, UnionType):
        words = (_type(each, anchors) for each in inner if each is not NoneType)
        return " or ".join(dict.fromkeys(filter(None, words)))
    if annotation in anchors:
        return f"[{anchors[annotation]}](#{anchors[annotation]})"
    if isinstance(origin, type) and issubclass(origin, Sequence):
        item = _type(inner[0], anchors)
        return f"list of {item}{'s' if item.isalpha() else ''}" if item else "list"
    if isinstance(origin, type) and issubclass(origin, Mapping):
        return f"mapping to {_type(inner[1], anchors)}" if inner[1] in anchors else "mapping"
    return _TYPE_WORDS.get(annotation, "")


def _with_options(level: int, name: str, function: Any, skipped: int = 0, anchor: str = "") -> Iterator[str]:
    """Describe a plug-in whose options are its parameters, after the first `skipped`."""
    yield _heading(level, name, anchor)
    yield _prose(function)
    docs = _member_docs(function)
    for option in list(inspect.signature(function, eval_str=True).parameters.values())[skipped:]:
        description = _required(docs.get(option.name), f"The option {option.name} of {name}")
        if option.kind is option.VAR_KEYWORD:
            yield f"Other options\n:   {description}"
        else:
            yield _entry(option.name, [_type(option.annotation), _default(option.default)], description)


def _entry_points(group: str) -> Iterator[tuple[str, Any]]:
    for entry in distribution("anchordlm").entry_points.select(group=f"anchordlm.{group}"):
        yield entry.name, entry.load()


# Recipe keys


def _model_in(annotation: Any) -> Model | None:
    inner = (annotation, *get_args(annotation))
    return next((each for each in inner if isinstance(each, type) and issubclass(each, BaseModel)), None)


def _field_default(field: FieldInfo) -> Any:
    return inspect.Parameter.empty if field.is_required() else field.get_default(call_default_factory=True)


def _fields(model: Model) -> list[tuple[str, FieldInfo]]:
    """Return a model's fields with the likeliest to be wanted first: required ones, then its own, then inherited."""

    def rank(name: str) -> tuple[int, bool, bool]:
        if model is Recipe and _model_in(model.model_fields[name].annotation):
            return 1 + (*_FIRST_SECTIONS, name).index(name), False, False
        return 0, not model.model_fields[name].is_required(), name not in model.__annotations__

    return [(name, model.model_fields[name]) for name in sorted(model.model_fields, key=rank)]


def _sections(model: Model, path: str, found: dict[Model, str]) -> None:
    """Note the dotted path at which each section's class first occurs. `N` stands for an index in a list."""
    for name, field in _fields(model):
        if (inner := _model_in(field.annotation)) and inner not in found:
            if issubclass(inner, StageSettings):
                found.setdefault(StageSettings, "stages")
            found[inner] = f"{path}{name}{'.N' if get_origin(field.annotation) is list else ''}"
            _sections(inner, f"{found[inner]}.", found)


def _keys(model: Model, prefix: str, anchors: Mapping[Model, str], shown: dict[Any, Model]) -> Iterator[str]:
    """Describe a section's keys. Those that it shares with an earlier section only get a link to that one."""
    entries, shared = [], dict[Model, list[str]]()
    for name, field in _fields(model):
        inner, default = _model_in(field.annotation), _field_default(field)
        owner = next((base for base in model.__mro__ if _describes(base, name)), model)
        first = shown.setdefault((owner, name), model)
        if first is not model:
            is_same = default == _field_default(first.model_fields[name])
            shared.setdefault(first, []).append(f"`{name}`" if is_same else f"`{name}` ({_default(default)})")
            continue
        text = _member_docs(owner).get(name) or (_own_docstring(inner).split("\n\n")[0] if inner else "")
        text = _required(text, f"The key {prefix}{name}")
        link = f" See {_SEE_ALSO[prefix + name]}." if prefix + name in _SEE_ALSO else ""
        kind = _type(field.annotation, anchors)
        facts = [re.sub(r"\[[\w.]+\]", "[sections]" if "list" in kind else "[section]", kind), _default(default)]
        entries.append(_entry(prefix + name, facts, text + link))
    for first, names in shared.items():
        yield f"It also takes {', '.join(names)}, as described under {_type(first, anchors)}."
    yield from entries


def _describes(base: type, name: str) -> bool:
    return name in vars(base).get("__annotations__", {}) and name in _member_docs(base)


@generator
def recipe_keys() -> Iterator[str]:
    paths: dict[Model, str] = {}
    shown: dict[Any, Model] = {}
    for root, title in ((Recipe, "Training recipes"), (Comparison, "Comparisons")):
        earlier = len(paths)
        _sections(root, "", paths)
        anchors = {model: path.replace(".N", "") for model, path in paths.items()}
        if root is Comparison:  # its `evaluation` is another class than a training recipe's
            names = list(anchors.values())[:earlier]
            anchors |= {model: f"comparison.{name}" for model, name in list(anchors.items())[earlier:] if name in names}
        yield from (f"## {title}", _prose(root), *_keys(root, "", anchors, shown))
        for model, path in list(paths.items())[earlier:]:
            is_stage = model is StageSettings
            yield "### Stages" if is_stage else _heading(3, path.replace(".N", ""), anchors[model])
            yield from (_prose(model), *_keys(model, "STAGE." if is_stage else f"{path}.", anchors, shown))


# The other pages


@generator
def docstring(path: str) -> Iterator[str]:
    yield f"::: {path}\n    options: {json.dumps(_PROSE_ONLY)}"


def _commands(group: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from _commands(command, f"{prefix}{name} ")
        else:
            yield prefix + name, command


def _spelling(parameter: Any) -> str:
    """Return an argument or an option as it is typed."""
    value = parameter.metavar or parameter.name.upper()
    if parameter.param_type_name == "argument":
        return value
    return ", ".join(parameter.opts + parameter.secondary_opts) + ("" if parameter.is_flag else f" {value}")


def _usage(name: str, parameters: Sequence[Any]) -> str:
    words = ["anchordlm", name]
    for parameter in sorted(parameters, key=lambda each: each.param_type_name):
        if parameter.required:
            words.append(_spelling(parameter))
        elif parameter.param_type_name == "argument":
            words.append(f"[{_spelling(parameter)}]" + ("..." if parameter.nargs != 1 else ""))
        elif "[OPTIONS]" not in words:
            words.append("[OPTIONS]")
    return " ".join(sorted(words, key=lambda word: word == "[OPTIONS]"))


def _help(command: Any) -> tuple[str, str]:
    """Return the part of a command's docstring that `--help` prints, and the details after its form feed."""
    text, _, details = inspect.cleandoc(_required(command.help, f"The command {command.name}")).partition("\f")
    return text, details


@generator
def commands() -> Iterator[str]:
    program = typer.main.get_command(app)
    anchors = {name: name.replace(" ", "-") for name, _ in _commands(program)}
    yield _help(program)[0].partition("\n\n")[2]
    rows = [f"| [{name}](#{anchors[name]}) | {_help(each)[0].splitlines()[0]} |" for name, each in _commands(program)]
    yield "\n".join(["| Command | What it does |", "|---|---|", *rows])
    for name, command in _commands(program):
        text, details = _help(command)
        yield from (_heading(2, name, anchors[name]), f"```text\n{_usage(name, command.params)}\n```", text)
        types = get_type_hints(command.callback)
        for each in command.params:
            choices = _type(types[each.name]) if get_origin(types[each.name]) is Literal else ""
            default = "required" if each.required else _default(None if each.default is False else each.default)
            description = _required(each.help, f"The option {each.name} of {name}")
            yield _entry(_spelling(each), [choices, default], description)
        yield details


@generator
def recipes() -> Iterator[str]:
    shipped = shipped_recipes()
    for command in dict.fromkeys(recipe.command for recipe in shipped):
        yield from (f"## For `{command}`", f"```text\nanchordlm {command} NAME --out DIR\n```")
        for recipe in (each for each in shipped if each.command == command):
            yield _entry(recipe.name, [recipe.hardware, recipe.time], recipe.purpose)


@generator
def envs() -> Iterator[str]:
    for name, env in _entry_points("envs"):
        yield from _with_options(2, name, env)


@generator
def rewards() -> Iterator[str]:
    for name, reward in _entry_points("rewards"):
        yield from _with_options(3, name, reward, skipped=3)


@generator
def arms() -> Iterator[str]:
    for name, arm in ARMS.items():
        yield from (_heading(2, name), _prose(arm))


@generator
def kinds() -> Iterator[str]:
    for name in KIND_DESCRIPTIONS:
        policy = policy_class(name)
        yield _heading(2, name)
        yield _prose({WRITER: Writer, GUESSER: Guesser}[name] if policy is LanguageModelPolicy else policy)


@generator
def candidate_sources() -> Iterator[str]:
    for name, source in candidates.SOURCES.items():
        yield from _with_options(3, name, source, skipped=1)


@generator
def edit_sources() -> Iterator[str]:
    yield from docstring(sources.__name__)
    for name, source in sources.SOURCES.items():
        unwrapped = inspect.getclosurevars(source).nonlocals.get("source", source)
        yield from _with_options(3, name, unwrapped, skipped=2, anchor=f"edit-{name}")


@generator
def families() -> Iterator[str]:
    """Describe each constant. A variant extends a constant's name, or is named in its docstring."""
    names, texts = [], []
    for constant, attribute in _source(backbone_families.__name__).attributes.items():
        family = getattr(backbone_families, constant)
        if isinstance(family, backbone_families.Family) or family == backbone_families.CAUSAL:
            names.append(getattr(family, "name", family))
            texts.append(_required(attribute.docstring and attribute.docstring.value, f"The family {names[-1]}"))
            yield from (_heading(2, names[-1]), texts[-1])
            if recommended := getattr(family, "decoding", None) and family.decoding.model_dump(exclude_unset=True):
                pairs = ", ".join(f"`{key}: {_as_yaml(value)}`" for key, value in recommended.items())
                yield f"Recommended decoding: {pairs}."
    for family in backbone_families.FAMILIES:
        is_variant = f"{family.name}_".startswith(tuple(f"{name}_" for name in names))
        if not is_variant and f"`{family.name}`" not in "".join(texts):
            yield _heading(2, family.name)
            if _required(family.name in _FAMILY_CLASSES and family.name, f"The family {family.name}"):
                yield _prose(_FAMILY_CLASSES[family.name])


@generator
def result_fields() -> Iterator[str]:
    defined = [getattr(results, name) for name in _source(results.__name__).classes]
    models = [each for each in defined if _model_in(each) and each.model_fields]
    anchors = {model: model.__name__ for model in models}
    for model in sorted(models, key=lambda each: (each is not results.Results, each is not results.Row)):
        yield _heading(3, model.__name__)
        if model.__doc__:
            yield _prose(model)
        yield from (f"It also has the fields of {_type(base, anchors)}." for base in model.__bases__ if base in anchors)
        docs = _member_docs(model)
        own = {name: field for name, field in model.model_fields.items() if name in model.__annotations__}
        for name in (name for name in own if name in docs):
            yield _entry(name, [_type(own[name].annotation, anchors)], docs[name])
        if plain := [f"`{name}`" for name in own if name not in docs]:
            yield f"{'Other fields' if own.keys() & docs.keys() else 'Fields'}: {', '.join(plain)}."
