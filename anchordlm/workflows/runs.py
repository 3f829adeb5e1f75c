"""The run folder: whose it is, and what it was made with."""

import hashlib
import platform
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from anchordlm.backbones.description import describe
from anchordlm.backbones.settings import SCRATCH
from anchordlm.core.fingerprint import fingerprint, format_2_fingerprint, rollout_fingerprint
from anchordlm.core.task import Splits
from anchordlm.recipes.schema import Recipe
from anchordlm.utils import distributed
from anchordlm.utils.devices import dtype_name, float32_on_cpu, pick_device, pick_dtype
from anchordlm.utils.digests import digest
from anchordlm.utils.errors import InputError, RewardError
from anchordlm.utils.hub import model_digest, weights_digest
from anchordlm.utils.logging import log
from anchordlm.utils.storage import CARD, FORMAT_VERSIONS, read_versioned, write_text, write_versioned, writing
from anchordlm.utils.validation import validate

_LOCK = ".lock"
_HALTED = ".halted"  # a reward or a verifier has raised, so its code may be fixed
_PACKAGES = (
    "anchordlm",
    "torch",
    "transformers",
    "trl",
    "peft",
    "accelerate",
    "datasets",
    "tokenizers",
    "tree-sitter",
    "math-verify",
)
# Keys that may change between a run and its resumption. The tasks themselves are compared, so their source may move.
_FREE_KEYS = (
    "device",
    "cache",
    "backbone.batch_size",
    "backbone.compile",
    "backbone.cuda_graphs",
    "evaluation.overlap",
)
_FREE_ENDINGS = (
    "env.data",
    ".data.train",
    ".data.validation",
    ".data.test",
    ".activation_checkpointing",
    "env.name",
    "env.source",
    ".every",
    ".report_to",
    ".save_every",
    ".accumulation",
    "vllm.url",
    ".memory_share",
)
_PLUGIN_KEYS = ("backbone.family", "finetune.labels", "policy.kind", "reinforce.estimator")
# What an older run did, by the keys that it didn't have.
_BEFORE_KEYS = {"policy": {"guesses": 0}, "warm_start": {"search_tasks": 0}, "grpo": {"validate_every": 0}}
_LATER_ARMS = ("none_tuned", "best_of_n")  # a folder whose card has no `cpu_dtype` began before these were defaults


def as_begun(folder: Path, recipe: Recipe) -> Recipe:
    """An older run goes on by the methods and with the arms that it began with, unless the recipe names others."""
    stored = _stored_card(folder, "run")
    arms = [arm for arm in recipe.evaluation.arms if arm not in _LATER_ARMS]
    if stored and "cpu_dtype" not in stored and arms == stored["recipe"]["evaluation"]["arms"]:
        recipe = recipe.model_copy(update={"evaluation": recipe.evaluation.model_copy(update={"arms": arms})})
    for name, keys in _BEFORE_KEYS.items():
        if stored and (section := getattr(recipe, name)):
            stated = {*section.model_fields_set, *(stored["recipe"][name] or ())}
            unset = {key: value for key, value in keys.items() if key not in stated}
            recipe = recipe.model_copy(update={name: section.model_copy(update=unset)})
    return recipe


def dtype_as_begun(folder: Path, kind: str, is_float32: bool = False) -> AbstractContextManager[None]:
    """Within it, a run or comparison that began in float32 on a CPU goes on in it, whatever this CPU has."""
    stored = _stored_card(folder, kind)
    began_in = stored.get("cpu_dtype", "float32") if stored else _cpu_dtype()
    if began_in == "bfloat16" and _cpu_dtype() == "float32" and pick_device().type == "cpu":
        work = "What is left is done" if kind == "run" else "Its rollouts are kept, and are made again"
        log.warning("%s began on a CPU with bfloat16, which this one lacks. %s in float32.", folder, work)
    return float32_on_cpu(is_float32 or began_in == "float32")


def arms_left_out(folder: Path) -> Sequence[str]:
    """Default arms that a comparison began without."""
    stored = _stored_card(folder, "comparison")
    return stored.get("arms_left_out", _LATER_ARMS) if stored else ()


def stops_early(folder: Path, kind: str) -> bool:
    """A folder from before rows stopped early goes on filling whole canvases, so that its arms' costs compare."""
    stored = _stored_card(folder, kind)
    return not stored or ("cpu_dtype" in stored and not stored.get("arms_left_out"))


def _cpu_dtype() -> str:
    """What `auto` stands for on a CPU."""
    return dtype_name(pick_dtype(pick_device("cpu")))


@contextmanager
def open_run(folder: Path, recipe: Recipe, splits: Splits, data: str | None = None) -> Iterator[None]:
    """Claim a new or empty folder, or return to this very run, and keep other runs out meanwhile.

    `data` identifies any corpus.
    """

    def enter(held: ExitStack) -> None:
        card = _describe(recipe, splits, data)
        if stored := _stored_card(folder, "run"):
            _check_same_run(folder, stored, card | {"tasks": _fingerprints(splits, stored["format_version"])})
        held.enter_context(_lock(folder))
        if not (folder / CARD).exists():
            write_versioned(folder / CARD, "run", card)
        elif stored and "verifiers" in stored and (folder / _HALTED).exists():
            write_versioned(folder / CARD, "run", stored | {"verifiers": card["verifiers"]})
        (folder / _HALTED).unlink(missing_ok=True)
        if not (folder / "results.json").exists():
            write_text(folder / "recipe.yaml", yaml.safe_dump(card["recipe"], sort_keys=False))

    with dtype_as_begun(folder, "run", recipe.backbone.dtype == "float32"), writing(folder), ExitStack() as held:
        distributed.on_main(lambda: enter(held))
        try:
            yield
        except RewardError:
            (folder / _HALTED).touch()
            raise


@contextmanager
def open_cache(recipe: Recipe, run: Path) -> Iterator[None]:
    """Keep other runs out of the recipe's cache, if it has one."""
    with ExitStack() as held:
        if recipe.cache:
            if (cache := Path(recipe.cache).expanduser()).resolve().is_relative_to(run.resolve()):
                raise InputError(f"The cache serves other runs too, so it can't lie in {run}. Put it beside that.")
            distributed.on_main(lambda: held.enter_context(_lock(cache, "cache")))
        yield


def cache_folder(recipe: Recipe) -> Path | None:
    """The part of the recipe's cache that is for its backbone, and for this release."""
    if not recipe.cache:
        return None
    backbone = recipe.backbone
    models = [model_digest(name) for name in (backbone.model, backbone.adapter) if name]
    checkpoint = describe(backbone.model, backbone.family, backbone.adapter, backbone.chat)
    template = checkpoint.codec.tokenizer.chat_template
    identity = [models, checkpoint.traits, template, backbone.quantize, version("anchordlm")]
    return Path(recipe.cache).expanduser() / digest(identity)


@contextmanager
def open_comparison(folder: Path, recipe: dict[str, Any]) -> Iterator[None]:
    """Any comparison may go on in another's folder, since cells are kept apart by what they depend on."""

    def enter(held: ExitStack) -> None:
        began_in = (_stored_card(folder, "comparison") or {}).get("cpu_dtype", _cpu_dtype())
        card = {"cpu_dtype": began_in, "arms_left_out": arms_left_out(folder), "versions": _versions()}
        held.enter_context(_lock(folder))
        write_versioned(folder / CARD, "comparison", card)
        write_text(folder / "recipe.yaml", yaml.safe_dump(recipe, sort_keys=False))

    with writing(folder), ExitStack() as held:
        distributed.on_main(lambda: enter(held))
        yield


def _stored_card(folder: Path, kind: str) -> dict[str, Any] | None:
    """None for a new or empty folder."""
    ours = (_LOCK, CARD + ".partial")
    if not folder.exists() or (folder.is_dir() and all(item.name in ours for item in folder.iterdir())):
        return None
    if not (folder / CARD).exists():
        raise InputError(f"{folder} already exists and isn't a run folder. Choose a new or empty folder for --out.")
    return read_versioned(folder / CARD, kind)


def _lock(folder: Path, named_by: str = "--out") -> AbstractContextManager[Any]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return FileLock(folder / _LOCK).acquire(timeout=0)
    except Timeout:
        raise InputError(
            f"Another process is running in {folder}. Wait for it, or choose another {named_by}."
        ) from None
    except OSError as error:
        raise InputError(f"Can't write to {folder}: {error.strerror}. Choose another {named_by}.") from None


def _versions() -> dict[str, str]:
    return {"python": platform.python_version(), **{name: version(name) for name in _PACKAGES}}


def _own_files(recipe: Recipe) -> dict[str, str]:
    keys = _flatten(recipe.model_dump())
    names = [reward.name for reward in recipe.rewards] + recipe.evaluation.arms
    names += [keys.get(key) or "" for key in _PLUGIN_KEYS if key != "backbone.family"]
    names += [source.name for source in recipe.policy.scorer.menu] if recipe.policy else []
    files = [Path(name.rpartition(":")[0]) for name in names]
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files if path.is_file()}


def _describe(recipe: Recipe, splits: Splits, data: str | None) -> dict[str, Any]:
    models = {
        "backbone.model": recipe.backbone.model,
        "backbone.adapter": recipe.backbone.adapter or SCRATCH,
        "reinforce.anchors": (recipe.reinforce and recipe.reinforce.anchors) or SCRATCH,
        "policy.model": recipe.policy.model if recipe.policy else SCRATCH,
    }
    return {
        "recipe": recipe.model_dump(),
        "tasks": _fingerprints(splits, FORMAT_VERSIONS["run"]),
        "verifiers": fingerprint(task for task in splits.all if task.verifier),
        "data": data,
        "model_folders": {
            key: weights_digest(Path(name)) for key, name in models.items() if name != SCRATCH and Path(name).is_dir()
        },
        "reward_files": _own_files(recipe),
        "cpu_dtype": _cpu_dtype(),
        "versions": _versions(),
    }


def _fingerprints(splits: Splits, format_version: int) -> str | list[str]:
    """Of the tasks, as a run of that format stored them."""
    if format_version < 3:
        return format_2_fingerprint(splits)
    of_tasks = rollout_fingerprint if format_version == 3 else fingerprint
    return [of_tasks(tasks, with_verifiers=False) for tasks in (splits.train, splits.validation, splits.test)]


def _check_same_run(folder: Path, stored: dict[str, Any], current: dict[str, Any]) -> None:
    there, here = _identity(stored), _identity(current)
    differences = [
        f"{key} is {there.get(key)!r} there and {here.get(key)!r} here"
        for key in {**there, **here}
        if there.get(key) != here.get(key) and key not in _FREE_KEYS and not key.endswith(_FREE_ENDINGS)
    ]
    if stored.get("data") != current["data"]:
        differences.append("the content of finetune.data differs")
    if not differences and stored["tasks"] != current["tasks"]:
        differences.append("its tasks differ")
    elif stored.get("verifiers", current["verifiers"]) != current["verifiers"] and not (folder / _HALTED).exists():
        differences.append("its tasks' verifier, or the file that holds it, differs")
    if differences:
        cause = "; ".join(differences[:3])
        raise InputError(
            f"{folder} holds another run: {cause}. Choose another --out, or go on with that run by giving "
            f"{folder / 'recipe.yaml'} as the recipe."
        )
    if stored["reward_files"] != current["reward_files"]:
        log.warning(
            "A file of rewards or other plug-ins has changed since this run began. Finished work isn't done again."
        )


def _identity(card: dict[str, Any]) -> dict[str, Any]:
    """The recipe by dotted key. No path is left in it, so that a project can move."""
    older = {name: keys | card["recipe"][name] for name, keys in _BEFORE_KEYS.items() if card["recipe"][name]}
    recipe = validate(Recipe, card["recipe"] | older)
    rewards = [
        (Path(reward.name).name, reward.weight, *filter(None, [reward.label, _movable(reward.options)]))
        for reward in recipe.rewards
    ]
    models = {key: f"a folder with weights {weights}" for key, weights in card["model_folders"].items()}
    keys = _flatten(recipe.model_dump())
    plugins = {key: Path(keys[key]).name for key in _PLUGIN_KEYS if keys.get(key)}
    arms = [Path(arm).name for arm in recipe.evaluation.arms]
    menu = [(Path(source.name).name, source.options) for source in recipe.policy.scorer.menu] if recipe.policy else None
    return {**keys, "policy.scorer.menu": menu, "rewards": rewards, "evaluation.arms": arms, **plugins, **models}


def _movable(options: dict[str, Any]) -> dict[str, Any]:
    return {
        key: Path(value).name if isinstance(value, str) and Path(value).is_absolute() else value
        for key, value in options.items()
    }


def _flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in settings.items():
        flat.update(_flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value})
    return flat
