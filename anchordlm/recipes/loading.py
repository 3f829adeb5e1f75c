"""Read a recipe from YAML or a mapping, with KEY=VALUE overrides."""

import re
from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from importlib.resources import files
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import yaml

from anchordlm.backbones.settings import SCRATCH
from anchordlm.recipes.comparison import Comparison
from anchordlm.recipes.schema import Recipe
from anchordlm.recipes.unused_keys import UnusedKey, has_value, unused_keys
from anchordlm.utils.errors import InputError, suggest
from anchordlm.utils.plugins import name_of
from anchordlm.utils.storage import CARD
from anchordlm.utils.validation import Settings, validate

MAX_BYTES = 100_000
MAX_DEPTH = 20
Source = str | Path | Mapping[str, Any] | Recipe | Comparison


def shipped_recipes() -> dict[str, Path]:
    return {
        Path(item.name).stem: Path(str(item))
        for item in files("anchordlm.configs").iterdir()
        if item.name.endswith(".yaml")
    }


def load_recipe(recipe: Source, overrides: Iterable[str] = ()) -> Recipe:
    """Read and check a recipe for `train` or `train_backbone`. No weights are loaded.

    Args:
        recipe: A YAML file, the name of a shipped recipe, a loaded recipe, or a mapping with the same keys. In a
            mapping, paths start at the current folder, and a plug-in may be given as the function or class itself.
        overrides: Changes such as `"grpo.steps=100"`.

    Returns:
        A `Recipe`.

    Example:
        >>> load_recipe({"env": {"name": "text", "data": "prompts.txt"}, "backbone": {"model": "runs/x/backbone"}})
    """
    if isinstance(loaded := load_any(recipe, overrides), Comparison):
        raise InputError(f"{_title(recipe)} lists backbones, so it is a comparison. Run it with `anchordlm compare`.")
    return loaded


def load_comparison(recipe: Source, overrides: Iterable[str] = ()) -> Comparison:
    """As `load_recipe`, for `compare`."""
    if isinstance(loaded := load_any(recipe, overrides), Recipe):
        raise InputError(
            f"{_title(recipe)} is for training. A comparison lists backbones and envs; start from compare_cpu."
        )
    return loaded


def load_any(recipe: Source, overrides: Iterable[str]) -> Recipe | Comparison:
    if isinstance(recipe, str | Path):
        settings = _read(recipe)
    else:
        settings = _plain(recipe)
        _locate(settings, Path.cwd())
    as_given, overrides = deepcopy(settings), list(overrides)
    if "backbone" in settings and any(change.startswith("seed=") for change in overrides):
        settings.pop("seeds", None)
    _locate(apply_overrides(settings, overrides), Path.cwd())
    loaded = _validate(settings)
    for unused in unused_keys(loaded):
        if not _is_left_over(unused, recipe, as_given):
            raise InputError(f"{unused.key} would have no effect: it needs {unused.needs}. Set that, or leave it out.")
    return loaded


def _validate(settings: dict[str, Any]) -> Recipe | Comparison:
    is_comparison = "backbone" not in settings and {"backbones", "envs"} & settings.keys()
    return validate(Comparison, settings) if is_comparison else validate(Recipe, settings)


def _is_left_over(unused: UnusedKey, source: Source, as_given: dict[str, Any]) -> bool:
    """Whether the key stood in the recipe until an override switched it off, as an ablation does.

    A run's own recipe.yaml and a loaded recipe may hold such a key from an earlier override.
    """
    try:
        before = _validate(as_given)
    except InputError:  # only the overrides complete it
        return False
    if not has_value(before, unused):
        return False
    is_stored = (
        isinstance(source, str | Path) and Path(source).name == "recipe.yaml" and Path(source).with_name(CARD).exists()
    )
    return is_stored or isinstance(source, Settings) or unused not in unused_keys(before)


def _title(recipe: Source) -> str:
    return f"'{recipe}'" if isinstance(recipe, str | Path) else "The recipe"


def _read(recipe: str | Path) -> dict[str, Any]:
    path = Path(recipe)
    if not path.is_file():
        shipped = shipped_recipes()
        if str(recipe) not in shipped:
            raise InputError(f"'{recipe}' is neither a file nor a shipped recipe. {suggest(str(recipe), shipped)}")
        path = shipped[str(recipe)]
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES:,} bytes, too large for a recipe. Name a task file in env.data.")
    settings = _parse(path.read_bytes(), str(path))
    if not isinstance(settings, dict):
        raise InputError(f"{path} must hold keys and values, such as 'seed: 0'.")
    _locate(settings, path.parent)
    return settings


def _plain(value: Any, depth: int = 0) -> Any:
    """A copy that holds only what YAML does, since a run stores its recipe."""
    if depth > MAX_DEPTH:
        raise InputError(f"The recipe is nested more than {MAX_DEPTH} deep.")
    if isinstance(value, Settings):
        value = value.model_dump(exclude_unset=True)
    if isinstance(value, Mapping):
        return {key: _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, Real):  # NumPy's, as a sweep gives them
        return int(value) if isinstance(value, Integral) else float(value)
    if callable(value):
        return name_of(value)
    raise InputError(f"A recipe holds text, numbers, lists and mappings, and {value!r:.80} is none of them.")


def apply_overrides(settings: dict[str, Any], overrides: Iterable[str]) -> dict[str, Any]:
    """Change `settings` in place, and return it. Each value is read as YAML."""
    for override in overrides:
        _apply(settings, override)
    return settings


class _Loader(yaml.SafeLoader):
    """Safe YAML that refuses a repeated key, and reads 1e-5 as a number, 010 as ten and 1:30 as text."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"the key '{key.value}' is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_number(self, node: yaml.ScalarNode) -> Any:
        if ":" in node.value:
            return node.value
        if node.tag.endswith("float"):
            return self.construct_yaml_float(node)
        return int(node.value) if re.fullmatch(r"[-+]?\d+(_\d+)*", node.value) else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_number)
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def _parse(text: str | bytes, where: str) -> Any:
    try:
        depth = 0
        for event in yaml.parse(text, _Loader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise InputError(f"{where} is nested more than {MAX_DEPTH} deep.")
            if isinstance(event, yaml.AliasEvent):
                raise InputError(f"{where} uses the YAML alias *{event.anchor}. Write the value out.")
        return yaml.load(text, _Loader)
    except InputError:
        raise
    except (yaml.YAMLError, ValueError) as error:  # an impossible date gives the second
        raise InputError(f"{where} isn't valid YAML: {error}") from None


def _apply(settings: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise InputError(f"The override '{override}' must look like KEY=VALUE, as in grpo.steps=100.")
    *parents, last = key.strip().split(".")
    section: Any = settings
    for name in parents:
        slot = _slot(section, name, key)
        if isinstance(section, dict) and str(section.get(slot)).lower() in ("none", "false"):
            section[slot] = {}
        section = section[slot]
    section[_slot(section, last, key)] = _parse(text, f"The override '{override}'")


def _slot(section: Any, name: str, key: str) -> str | int:
    if isinstance(section, dict):
        return name
    if not isinstance(section, list):
        raise InputError(f"Can't set {key}: '{name}' would lie inside the plain value {section!r}.")
    if not name.isdecimal() or int(name) >= len(section):
        raise InputError(f"Can't set {key}: the list has {len(section)} items, numbered from 0, and no '{name}'.")
    return int(name)


def _spell_out(settings: dict[str, Any], listing: str, key: str) -> None:
    """In this list, a name may stand for a section that holds only `key`."""
    if isinstance(settings.get(listing), list):
        settings[listing] = [{key: item} if isinstance(item, str) else item for item in settings[listing]]


def _locate(settings: dict[str, Any], folder: Path) -> None:
    """Make absolute each path that names something in `folder`."""
    for listing, field in (("envs", "name"), ("backbones", "model"), ("policies", "folder"), ("rewards", "name")):
        _spell_out(settings, listing, field)
    for section, key, is_plugin in _path_keys(settings):
        value = section[key] if isinstance(key, int) else section.get(key) if isinstance(section, dict) else None
        if isinstance(value, str) and value != SCRATCH:
            name, colon, attribute = value.rpartition(":") if is_plugin else (value, "", "")
            path = folder / Path(name).expanduser()
            if name and path.exists() and (not is_plugin or name.endswith(".py")):
                section[key] = f"{path.resolve()}{colon}{attribute}"
    for reward in settings["rewards"] if isinstance(settings.get("rewards"), list) else ():
        if isinstance(reward, dict) and isinstance(options := reward.get("options"), dict):
            options.update({key: _option_from(folder, value) for key, value in options.items()})


def _option_from(folder: Path, value: Any) -> Any:
    """Make absolute what is plainly a path, even if a reward has yet to write that file."""
    if not isinstance(value, str) or not value.startswith(("./", "../")):
        return value
    is_only_here = Path(value).exists() and not (folder / value).exists()
    return str((Path(value) if is_only_here else folder / value).resolve())


def _path_keys(settings: dict[str, Any]) -> Iterator[tuple[Any, str | int, bool]]:
    def listed(key: str) -> list[Any]:
        return settings[key] if isinstance(settings.get(key), list) else []

    def inner(section: str, key: str) -> Any:
        return settings[section].get(key) if isinstance(settings.get(section), dict) else None

    for env in (settings.get("env"), inner("evaluation", "env"), *listed("envs")):
        yield from [(env, "data", False), (env, "name", True), (env, "source", True)]
        yield from [(env, "tokenizer", False), (env, "results", False)]
    for backbone in (settings.get("backbone"), *listed("backbones")):
        yield from [(backbone, "model", False), (backbone, "adapter", False), (backbone, "family", True)]
    yield from [(settings.get("policy"), "model", False), (settings.get("measures"), "judge", False)]
    yield settings.get("policy"), "start", False
    yield from [(settings.get("finetune"), "labels", True), (settings.get("reinforce"), "anchors", False)]
    yield from [(settings.get("policy"), "kind", True), (settings.get("reinforce"), "estimator", True)]
    menu = scorer.get("menu") if isinstance(scorer := inner("policy", "scorer"), dict) else None
    for index, source in enumerate(menu) if isinstance(menu, list) else ():
        yield (menu, index, True) if isinstance(source, str) else (source, "name", True)
    for arms in (inner("evaluation", "arms"), settings.get("arms"), settings.get("sweep_arms")):
        yield from [(arms, index, True) for index in range(len(arms))] if isinstance(arms, list) else ()
    yield from [(inner("finetune", "data"), split, False) for split in ("train", "validation", "test")]
    yield from [(reward, "name", True) for reward in listed("rewards")]
    yield from [(policy, key, False) for policy in listed("policies") for key in ("folder", "backbone")]
