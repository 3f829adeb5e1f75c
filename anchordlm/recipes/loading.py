"""Read a recipe from YAML or a mapping, with the recipes that it extends and KEY=VALUE overrides."""

import re
from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from difflib import get_close_matches
from importlib.resources import files
from itertools import accumulate
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import yaml

from anchordlm import migrations
from anchordlm.backbones.settings import SCRATCH
from anchordlm.recipes.checks import UnusedKey, has_value, unused_keys
from anchordlm.recipes.comparison import Comparison
from anchordlm.recipes.schema import Recipe
from anchordlm.utils.errors import InputError, suggest
from anchordlm.utils.plugins import name_of
from anchordlm.utils.problems import Problems
from anchordlm.utils.storage import CARD
from anchordlm.utils.validation import Settings, find_faults, validate

MAX_BYTES = 100_000
MAX_DEPTH = 20
Source = str | Path | Mapping[str, Any] | Recipe | Comparison
Fields = dict[str, Any]  # a recipe before it is validated

# The keys that may name a file or a folder. A * stands for each item of a list.
_ENVS, _BACKBONES = ("env", "evaluation.env", "envs.*", "envs.*.tune_on"), ("backbone", "backbones.*")
_PATH_KEYS = (
    *(f"{env}.{key}" for env in _ENVS for key in ("data", "data.*", "replies", "tokenizer", "results")),
    *(f"{backbone}.{key}" for backbone in _BACKBONES for key in ("model", "adapter")),
    *(f"finetune.data.{split}" for split in ("train", "validation", "test")),
    *("policy.model", "policy.start", "policies.*.folder", "policies.*.backbone"),
    *("measures.judge", "reinforce.anchors"),
)
# The keys that may name a plug-in as file.py:object.
_PLUGIN_KEYS = (
    *(f"{env}.{key}" for env in _ENVS for key in ("name", "source")),
    *(f"{backbone}.family" for backbone in _BACKBONES),
    *("policy.kind", "policy.scorer.menu.*", "policy.scorer.menu.*.name"),
    *("evaluation.arms.*", "arms.*", "sweep_arms.*"),
    *("rewards.*.name", "finetune.labels", "reinforce.estimator"),
)
# In these lists, a plain name stands for a section that holds only this key.
_SHORT_FORMS = {"envs": "name", "backbones": "model", "policies": "folder", "rewards": "name"}


def shipped_paths() -> dict[str, Path]:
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

    Examples:
        >>> load_recipe({"env": {"name": "text", "data": "prompts.txt"}, "backbone": {"model": "runs/x/backbone"}})
    """
    if isinstance(loaded := load_any(recipe, overrides), Comparison):
        raise InputError(f"{_title(recipe)} lists backbones, so it is a comparison. Run it with `anchordlm compare`.")
    return loaded


def load_comparison(recipe: Source, overrides: Iterable[str] = ()) -> Comparison:
    """Read and check a recipe for `compare`. It takes the same arguments as `load_recipe`."""
    if isinstance(loaded := load_any(recipe, overrides), Recipe):
        raise InputError(
            f"{_title(recipe)} is for training. A comparison lists backbones and envs; start from compare_cpu."
        )
    return loaded


def load_any(recipe: Source, overrides: Iterable[str], problems: Problems | None = None) -> Recipe | Comparison:
    """Load a recipe of either kind. Given `problems`, note faulty keys there and go on without them, where possible."""
    versions = _with_ancestors(recipe)
    settings, overrides = deepcopy(versions[-1]), list(overrides)
    if "backbone" in settings and any(change.startswith("seed=") for change in overrides):
        settings.pop("seeds", None)
    _locate(apply_overrides(settings, overrides), Path.cwd())
    found = problems or Problems()
    try:
        loaded = _validate(settings)
    except InputError:
        if problems is None:
            raise
        return _without_faulty_keys(settings, problems)
    for unused in unused_keys(loaded):
        if not any(_is_left_over(unused, recipe, earlier) for earlier in versions):
            fault = f"{unused.key} would have no effect: it needs {unused.needs}. Set that, or leave it out."
            found.add(InputError(fault))
    if problems is None:
        found.raise_any()
    return loaded


def _schema(settings: Fields) -> type[Recipe] | type[Comparison]:
    return Comparison if "backbone" not in settings and {"backbones", "envs"} & settings.keys() else Recipe


def _validate(settings: Fields) -> Recipe | Comparison:
    return validate(_schema(settings), settings)


def _without_faulty_keys(settings: Fields, problems: Problems) -> Recipe | Comparison:
    """Note each faulty key, put its section in doubt, and return the rest. Raise if the rest is no recipe."""
    schema = _schema(settings)
    for path, error in find_faults(schema, settings):
        name = str(path[0]) if path else ""
        # An unknown section is most likely a known one, misspelt, which then has only its defaults.
        problems.add(error, next(iter(get_close_matches(name, schema.model_fields, n=1)), None))
        if len(path) > 1 and isinstance(section := settings.get(name), dict):
            section.pop(path[1], None)
        else:
            settings.pop(name, None)
    try:
        return validate(schema, settings)
    except InputError:
        raise problems.error from None


def _is_left_over(unused: UnusedKey, source: Source, earlier: Fields) -> bool:
    """Return whether the key had an effect before an override or an extending recipe switched it off.

    That is how an ablation is written. A run's own recipe.yaml and a loaded recipe may hold such a key from before.
    """
    try:
        before = _validate(earlier)
    except InputError:  # only the later changes complete it
        return False
    if not has_value(before, unused):
        return False
    is_file = isinstance(source, str | Path)
    is_stored = is_file and Path(str(source)).name == "recipe.yaml" and Path(str(source)).with_name(CARD).exists()
    return is_stored or isinstance(source, Settings) or unused not in unused_keys(before)


def _title(recipe: Source) -> str:
    return f"'{recipe}'" if isinstance(recipe, str | Path) else "The recipe"


def _with_ancestors(recipe: Source) -> list[Fields]:
    """Return each recipe that this one extends, oldest first, and then itself. Each is merged with those before it."""
    if isinstance(recipe, str | Path):
        paths = [_find(recipe, Path())]
        layers = [_read(paths[0])]
    else:
        paths, layers = [], [_plain(recipe)]
        _locate(layers[0], Path.cwd())
    while (parent := layers[-1].pop("extends", None)) is not None:
        if not isinstance(parent, str):
            raise InputError(f"extends takes one file or the name of one shipped recipe, not {parent!r:.80}.")
        path = _find(parent, paths[-1].parent if paths else Path())
        if any(map(path.samefile, paths)):
            raise InputError(f"{path} extends itself. For the shipped recipe of that name, leave out the .yaml.")
        paths.append(path)
        layers.append(_read(path))
    return list(accumulate(reversed(layers), _extended))


def _extended(parent: Fields, child: Fields) -> Fields:
    """Merge sections key by key. A list, a null and a template are taken whole, and so is an env with another name."""
    merged = parent | child
    if "seed" in child and "seeds" not in child and "backbone" in merged:
        merged.pop("seeds", None)
    for key in parent.keys() & child.keys():
        before, now = parent[key], child[key]
        if not (isinstance(before, dict) and isinstance(now, dict)):
            continue
        if key == "templates":
            merged[key] = before | now
        elif key != "env" or now.get("name") in (None, before.get("name")):
            merged[key] = _extended(before, now)
    return merged


def _find(name: str | Path, folder: Path) -> Path:
    """Look for a recipe in the folder, then among the shipped ones, and then in the current folder."""
    path, shipped = Path(name).expanduser(), shipped_paths()
    for candidate in (folder / path, shipped.get(str(name), path), path):
        if candidate.is_file():
            return candidate
    raise InputError(f"'{name}' is neither a file nor a shipped recipe. {suggest(str(name), shipped)}")


def _read(path: Path) -> Fields:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES:,} bytes, too large for a recipe. Name a task file in env.data.")
    settings = _parse(path.read_bytes(), str(path))
    if not isinstance(settings, dict):
        raise InputError(f"{path} must hold keys and values, such as 'seed: 0'.")
    _locate(settings, path.parent)
    return migrations.recipe(settings)


def _plain(value: Any, depth: int = 0) -> Any:
    """Return a copy that holds only what YAML can, since a run stores its recipe."""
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
    """Apply KEY=VALUE overrides to `settings` in place, and return it. Each value is read as YAML."""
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


def _locate(settings: Fields, folder: Path) -> None:
    """Make absolute each path that names something in `folder`."""
    for listing, field in _SHORT_FORMS.items():
        if isinstance(settings.get(listing), list):
            settings[listing] = [{field: item} if isinstance(item, str) else item for item in settings[listing]]
    for section, key in _texts_at(settings, _PATH_KEYS):
        path = folder / Path(section[key]).expanduser()
        if section[key] not in ("", SCRATCH) and path.exists():
            section[key] = str(path.resolve())
    for section, key in _texts_at(settings, _PLUGIN_KEYS):
        file, _, name = section[key].rpartition(":")
        path = folder / Path(file).expanduser()
        if file.endswith(".py") and path.exists():
            section[key] = f"{path.resolve()}:{name}"
    for options, key in _texts_at(settings, ["rewards.*.options.*"]):
        if options[key].startswith(("./", "../")):  # plainly a path, even if the reward has yet to write that file
            here, beside = Path(options[key]), folder / options[key]
            options[key] = str((here if here.exists() and not beside.exists() else beside).resolve())


def _texts_at(section: Any, patterns: Iterable[str]) -> Iterator[tuple[Any, Any]]:
    """Yield the container and the key of each string that one of these dotted patterns leads to."""
    if not isinstance(section, dict | list):
        return
    keys = list(section) if isinstance(section, dict) else range(len(section))
    for pattern in patterns:
        first, _, rest = pattern.partition(".")
        for key in (key for key in keys if first in ("*", key)):
            if rest:
                yield from _texts_at(section[key], [rest])
            elif isinstance(section[key], str):
                yield section, key
