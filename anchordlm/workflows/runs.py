"""Claim the folder of a run or a comparison, and go on there as it began."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from anchordlm.backbones.description import describe
from anchordlm.core.task import Splits
from anchordlm.recipes.schema import Recipe
from anchordlm.utils import distributed
from anchordlm.utils.devices import float32_on_cpu, pick_device
from anchordlm.utils.digests import digest
from anchordlm.utils.errors import InputError, RewardError
from anchordlm.utils.hub import model_digests
from anchordlm.utils.logging import log
from anchordlm.utils.storage import (
    CARD,
    is_scratch,
    read_versioned,
    remove_scratch,
    write_text,
    write_versioned,
    writing,
)
from anchordlm.workflows.edits import check_edits, edited, is_trained, with_edits
from anchordlm.workflows.extending import forget_evaluation, longer_stage, reopened
from anchordlm.workflows.run_identity import (
    BEFORE_KEYS,
    check_same_run,
    cpu_dtype,
    describe_run,
    family_code,
    has_other_rewards,
    versions,
)

_LOCK = ".lock"
_HALTED = ".halted"  # a reward or a verifier has raised, so its code may be fixed
_LATER_ARMS = ("none_tuned", "best_of_n")  # a folder whose card has no `cpu_dtype` began before these were defaults


def as_begun(folder: Path, recipe: Recipe) -> Recipe:
    """An older run goes on by the methods and with the arms that it began with, unless the recipe names others."""
    stored = stored_card(folder, "run")
    arms = [arm for arm in recipe.evaluation.arms if arm not in _LATER_ARMS]
    if stored and "cpu_dtype" not in stored and arms == stored["recipe"]["evaluation"]["arms"]:
        recipe = recipe.model_copy(update={"evaluation": recipe.evaluation.model_copy(update={"arms": arms})})
    for name, keys in BEFORE_KEYS.items():
        if stored and (section := getattr(recipe, name)):
            stated = {*section.model_fields_set, *(stored["recipe"][name] or ())}
            unset = {key: value for key, value in keys.items() if key not in stated}
            recipe = recipe.model_copy(update={name: section.model_copy(update=unset)})
    return recipe


def dtype_as_begun(folder: Path, kind: str, is_float32: bool = False) -> AbstractContextManager[None]:
    """Within it, a run or comparison that began in float32 on a CPU goes on in it, whatever this CPU has."""
    stored = stored_card(folder, kind)
    began_in = stored.get("cpu_dtype", "float32") if stored else cpu_dtype()
    if began_in == "bfloat16" and cpu_dtype() == "float32" and pick_device().type == "cpu":
        work = "What is left is done" if kind == "run" else "Its rollouts are kept, and are made again"
        log.warning("%s began on a CPU with bfloat16, which this one lacks. %s in float32.", folder, work)
    return float32_on_cpu(is_float32 or began_in == "float32")


def arms_left_out(folder: Path) -> Sequence[str]:
    """Default arms that a comparison began without."""
    stored = stored_card(folder, "comparison")
    return stored.get("arms_left_out", _LATER_ARMS) if stored else ()


def stops_early(folder: Path, kind: str) -> bool:
    """A folder from before rows stopped early goes on filling whole canvases, so that its arms' costs compare."""
    stored = stored_card(folder, kind)
    return not stored or ("cpu_dtype" in stored and not stored.get("arms_left_out"))


@contextmanager
def open_run(
    folder: Path, recipe: Recipe, splits: Splits, data: str | None = None, may_extend: bool = True
) -> Iterator[None]:
    """Claim a new or empty folder, or return to this very run, and keep other runs out meanwhile.

    Its last stage may get more steps, or once it is finished its rewards may change. `data` identifies any corpus.
    """

    def enter(held: ExitStack) -> None:
        current, stored = describe_run(recipe, splits, data), stored_card(folder, "run")
        longer = longer_stage(folder, stored, recipe) if stored and may_extend else None
        outdated = edited(stored, current, "evaluation_code") if stored and may_extend else []
        if stored:
            _check_return(folder, stored, current, recipe, splits, longer, bool(outdated))
        held.enter_context(_lock(folder))
        if not (folder / CARD).exists():
            write_versioned(folder / CARD, "run", current)
        card = reopened(folder, stored, longer, recipe) if stored and longer else stored
        if not (folder / "results.json").exists():
            write_text(folder / "recipe.yaml", yaml.safe_dump(current["recipe"], sort_keys=False))
        if card:
            card = with_edits(folder, card, current, recipe)
            if outdated:
                forget_evaluation(folder, recipe, outdated)
            if may_extend:
                card["evaluation_code"] = current["evaluation_code"]
            if "verifiers" in card:  # they differ only after one has raised
                card["verifiers"] = current["verifiers"]
            if card != stored:
                write_versioned(folder / CARD, "run", card)
        (folder / _HALTED).unlink(missing_ok=True)

    with dtype_as_begun(folder, "run", recipe.backbone.dtype == "float32"), writing(folder), ExitStack() as held:
        distributed.on_main(lambda: enter(held))
        try:
            yield
        except RewardError:
            (folder / _HALTED).touch()
            raise


def _check_return(
    folder: Path,
    stored: dict[str, Any],
    current: dict[str, Any],
    recipe: Recipe,
    splits: Splits,
    longer: str | None,
    evaluates_again: bool,
) -> None:
    """Refuse a recipe that isn't this run's, or that asks for what can't be done in its folder."""
    free = ["verifiers"] if (folder / _HALTED).exists() else []
    if longer:
        free.append(f"{longer}.steps")
    elif (folder / "results.json").exists():
        free += ["rewards"] if evaluates_again else ["rewards", "revisions"]
    check_same_run(folder, stored, current, splits, free)
    check_edits(folder, stored, current, recipe)
    if longer and recipe.policy and is_trained(folder, recipe) and has_other_rewards(stored, recipe, splits):
        raise InputError(
            f"A reward's code has changed since {folder} was trained, so more steps would mix two rewards. "
            f"Restore it, or go on in another --out with policy.start={folder}."
        )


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
    """The part of the recipe's cache that is for its backbone. Its files are named by the code that made them."""
    if not recipe.cache:
        return None
    backbone = recipe.backbone
    models = model_digests(backbone.model, backbone.adapter)
    checkpoint = describe(backbone.model, backbone.family, backbone.adapter, backbone.chat)
    template = checkpoint.codec.tokenizer.chat_template
    identity = [models, checkpoint.traits, template, backbone.quantize, family_code(backbone.family)]
    return Path(recipe.cache).expanduser() / digest(identity)


@contextmanager
def open_comparison(folder: Path, recipe: dict[str, Any], first_rewards: dict[str, Any]) -> Iterator[None]:
    """Any comparison may go on in another's folder, since cells are kept apart by what they depend on."""

    def enter(held: ExitStack) -> None:
        began_in = (stored_card(folder, "comparison") or {}).get("cpu_dtype", cpu_dtype())
        card = {"cpu_dtype": began_in, "arms_left_out": arms_left_out(folder), "versions": versions()}
        held.enter_context(_lock(folder))
        write_versioned(folder / CARD, "comparison", card | {"first_rewards": first_rewards})
        write_text(folder / "recipe.yaml", yaml.safe_dump(recipe, sort_keys=False))

    with writing(folder), ExitStack() as held:
        distributed.on_main(lambda: enter(held))
        yield


@contextmanager
def open_pilot(folder: Path) -> Iterator[None]:
    """Any recipe may go on in a pilot's folder, since its files are named by what they depend on."""
    stored_card(folder, "pilot")
    with writing(folder), _lock(folder):
        write_versioned(folder / CARD, "pilot", {"versions": versions()})
        yield


def stored_card(folder: Path, kind: str) -> dict[str, Any] | None:
    """None for a new or empty folder."""
    if not folder.exists() or (folder.is_dir() and all(map(_is_left_over, folder.iterdir()))):
        return None
    if not (folder / CARD).exists():
        raise InputError(f"{folder} already exists and isn't a run folder. Choose a new or empty folder for --out.")
    return read_versioned(folder / CARD, kind)


def _is_left_over(path: Path) -> bool:
    """Whether a command that was killed before it had written the folder's card may have left it."""
    return path.name in (_LOCK, CARD + ".partial") or is_scratch(path)


def _lock(folder: Path, named_by: str = "--out") -> AbstractContextManager[Any]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / _LOCK).acquire(timeout=0)
    except Timeout:
        raise InputError(
            f"Another process is running in {folder}. Wait for it, or choose another {named_by}."
        ) from None
    except OSError as error:
        raise InputError(f"Can't write to {folder}: {error.strerror}. Choose another {named_by}.") from None
    if named_by == "--out":  # a cache may be any folder, however large
        remove_scratch(folder)
    return lock
