"""The folder of a run: refuse another run, resume this one, extend it, and follow edits to the user's code."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, Field

from anchordlm import migrations
from anchordlm.backbones.spec import describe
from anchordlm.evaluation.arms import find_arms
from anchordlm.evaluation.records import search_file
from anchordlm.plan import BasePlan, Plan
from anchordlm.plan.identity import (
    BACKBONE_ROLES,
    GRADING_ROLES,
    RunIdentity,
    cache_name,
    edited,
    names_of,
    role_of,
)
from anchordlm.plan.stages import POLICY, Stage, TrainingStage
from anchordlm.recipes.schema import Recipe, with_changes
from anchordlm.store import Store, free_names, keep_earlier, lock, versions
from anchordlm.training.checkpoints import newest_step
from anchordlm.utils import distributed
from anchordlm.utils.errors import InputError, RewardError
from anchordlm.utils.logging import log
from anchordlm.utils.storage import CARD, EVALUATION, MEASURES, RESULTS, ROLLOUTS, VALIDATION, read_lines, write_lines
from anchordlm.utils.validation import validate

ROLLOUT_CACHE = "checkpoints/memo"  # removed once the run is finished
_HALTED = ".halted"  # a reward or a verifier has raised, so the user may fix a verifier's code


class RunCard(RunIdentity):
    """A run's anchordlm.json."""

    model_config = ConfigDict(extra="allow")

    versions: dict[str, str]
    reward_changes: list[dict[str, Any]] = Field(default_factory=list)  # the steps at which edited code took over


class RunStore(Store):
    """A run's folder. It holds one recipe, so its files go by plain names."""

    def __init__(self, folder: str | Path) -> None:
        super().__init__(folder, "run")

    def resumed(self, recipe: Recipe) -> Recipe:
        """If an earlier release began this run, restore its defaults and arms, unless the recipe sets them."""
        if not self.card:
            return recipe
        changes = {}
        for key, value in self.card.get("original_defaults", {}).items():
            section, _, name = key.partition(".")
            if (settings := getattr(recipe, section)) and name not in settings.model_fields_set:
                changes[key] = value
        arms = [arm for arm in recipe.evaluation.arms if arm not in self.arms_left_out]
        if self.arms_left_out and arms == self.card["recipe"]["evaluation"]["arms"]:
            changes["evaluation.arms"] = arms
        return with_changes(recipe, changes)

    @contextmanager
    def open_run(self, plan: BasePlan) -> Iterator[None]:
        """Claim a new or empty folder, or return to this very run, and keep other commands out meanwhile."""
        with ExitStack() as held:
            held.enter_context(self.original_dtype(plan.recipe.backbone.dtype == "float32"))
            if plan.recipe.cache and plan.evaluates:
                held.enter_context(lock(self._cache(plan.recipe.cache), "cache"))
            distributed.on_main(lambda: self._check_same_run(plan))
            held.enter_context(self.locked())
            distributed.on_main(lambda: self._enter(plan))
            try:
                yield
            except RewardError:
                (self.folder / _HALTED).touch()
                raise

    def read_card(self, plan: BasePlan) -> RunCard:
        """Return the card as it is now, in terms that compare with the plan's identity."""
        card = migrations.read(self.folder / CARD, "run")
        card = migrations.run_identity(card, plan.identity.model_dump(), plan.splits)
        return validate(RunCard, {key: value for key, value in card.items() if key not in ("format_version", "kind")})

    def is_done(self, stage: Stage) -> bool:
        return any(self.has(path) for path in (stage.output, stage.skip_if_exists) if path)

    def rollout_cache(self, plan: Plan, trained: Path | None) -> Path:
        """Return the folder that caches the rollouts of a backbone: one that the run trained, or the recipe's."""
        if not plan.recipe.cache:
            return self.folder / ROLLOUT_CACHE / (trained.parent if trained else "start")
        settings = plan.backbone_settings(trained and self.folder.resolve() / trained)
        spec = describe(settings.model, settings.family, settings.adapter, settings.chat)
        return self._cache(plan.recipe.cache) / cache_name(settings, spec)

    def _cache(self, name: str) -> Path:
        cache = Path(name).expanduser()
        if cache.resolve().is_relative_to(self.folder.resolve()):
            raise InputError(f"The cache serves other runs too, so it can't lie in {self.folder}. Put it beside that.")
        return cache

    def _check_same_run(self, plan: BasePlan) -> None:
        """Refuse a recipe that isn't this run's, or that asks for what can't be done in its folder."""
        self.card = self._read_card()  # another command may have begun here while this one made its plan
        if not self.card:
            return
        folder, stored, current = self.folder, self.read_card(plan), plan.identity
        is_extended = self._is_extended(plan, stored)
        is_finished = not is_extended and (folder / RESULTS).exists()
        may_change = [f"{plan.extendable}.steps"] if is_extended else []
        if is_finished:  # its rollouts can be graded again
            may_change.append("rewards")
        self._check_same_work(stored, current, may_change)
        if not is_finished or self._outdated_rollouts(plan, stored):  # it will load a model
            _check_revisions(stored, current)
        self._check_edits(plan, stored)
        if is_extended and plan.recipe.policy and self._is_trained(plan) and current.has_other_rewards(stored):
            raise InputError(
                f"A reward's code has changed since {folder} was trained, so more steps would mix two rewards. "
                f"Restore it, or go on in another --out with policy.start={folder}."
            )

    def _check_same_work(self, stored: RunIdentity, current: RunIdentity, may_change: Collection[str]) -> None:
        folder, differences = self.folder, current.changed_settings(stored, may_change)
        if stored.data != current.data:
            differences.append("the content of finetune.data differs")
        if not differences and stored.tasks != current.tasks:
            raise InputError(
                f"{folder} holds another run: its tasks differ from those that this recipe gives, because the data or "
                "the env has changed, or another release made them. The folder is untouched, and "
                f"`anchordlm report {folder}` still opens a finished run. Choose another --out, or go on with the data "
                "and release that it began with."
            )
        if stored.verifiers != current.verifiers and not (folder / _HALTED).exists():
            differences.append("its tasks' verifier, or the file that holds it, differs")
        if differences:
            raise InputError(
                f"{folder} holds another run: {'; '.join(differences[:3])}. Choose another --out, or go on with that "
                f"run by giving {folder / 'recipe.yaml'} as the recipe, with no overrides."
            )

    def _check_edits(self, plan: BasePlan, stored: RunIdentity) -> None:
        """Refuse an edit that would take effect only if the backbone were trained again.

        If a reward has changed too, the edit counts as one to that reward, since the two may share a file.
        """
        before, now, recipe = stored.training_code, plan.identity.training_code, plan.recipe
        if edited(before, now, GRADING_ROLES):
            is_refused = recipe.reinforce is not None and not recipe.policy and self._is_trained(plan)
        else:
            is_refused = bool(edited(before, now, BACKBONE_ROLES)) and (self.folder / "metrics.jsonl").exists()
        if is_refused:
            raise InputError(
                f"{self.folder} holds another run: the code of {', '.join(names_of(edited(before, now)))}, or a module "
                "that it imports, has changed since it was trained with. Restore that, or choose another --out."
            )

    def _enter(self, plan: BasePlan) -> None:
        """Bring the folder up to date with the plan. Until the card is written, doing it again does no harm."""
        current = plan.identity
        if self.card:
            stored = self.read_card(plan)
            changes: dict[str, Any] = {"verifiers": current.verifiers}
            if self._is_extended(plan, stored):
                changes["recipe"] = self._extend(plan, stored.recipe)
            changes |= self._follow_edits(plan, stored)
            if outdated := self._outdated_rollouts(plan, stored):
                self._forget_evaluation(plan, outdated)
            if plan.evaluates:
                changes["evaluation_code"] = current.evaluation_code
            self.write_card(stored.model_copy(update=changes).model_dump())
        else:
            self.write_card(RunCard(**dict(current), versions=versions()).model_dump())
        if not (self.folder / RESULTS).exists():
            self.write_recipe(plan.recipe.model_dump())
        (self.folder / _HALTED).unlink(missing_ok=True)

    def _is_trained(self, plan: BasePlan) -> bool:
        return (self.folder / plan.product).exists()

    def _is_extended(self, plan: BasePlan, stored: RunIdentity) -> bool:
        """Return whether the last stage has more steps than the stored run's.

        An unfinished extension may also get fewer steps, down to those that are already trained.
        """
        name = plan.extendable
        if not name or not getattr(stored.recipe, name):
            return False
        steps, before = getattr(plan.recipe, name).steps, getattr(stored.recipe, name).steps
        if steps >= before:
            return steps > before
        shorter_runs = _numbered(self.folder, plan.product.name)
        checkpoints = _numbered(self.folder / "checkpoints" / name, "checkpoint")
        return bool(shorter_runs) and not self._is_trained(plan) and steps >= max(shorter_runs + checkpoints)

    def _extend(self, plan: BasePlan, stored: Recipe) -> Recipe:
        """Rename the shorter run's model and results to NAME-STEPS, and return the stored recipe with its new steps."""
        name, product = str(plan.extendable), plan.product
        before, steps = getattr(stored, name).steps, getattr(plan.recipe, name).steps
        outputs = (RESULTS, ROLLOUTS, product) if plan.evaluates else (MEASURES, product)
        renamed = free_names((self.folder / name for name in outputs), str(before))
        if kept := renamed.get(self.folder / product):
            log.info(
                "Extending %s to %d steps. The %s of %d steps stays as %s.", name, steps, product, before, kept.name
            )
        for path, new_path in renamed.items():
            path.rename(new_path)
        self._drop_rollouts(plan, of_policy=True)
        if not newest_step(self.folder / "checkpoints" / name):
            (self.folder / VALIDATION).unlink(missing_ok=True)
            if before:
                log.warning("%s has no checkpoint, so it is run again from its first step.", name)
        return with_changes(stored, {f"{name}.steps": steps})

    def _follow_edits(self, plan: BasePlan, stored: RunCard) -> dict[str, Any]:
        """Return the card's changes: the code that training goes on with, and the step at which that took over."""
        before, now = stored.training_code, plan.identity.training_code
        names = names_of(edited(before, now))
        last_output = plan.stages[-1].output if plan.stages else None
        is_over = last_output is None or (self.folder / last_output).exists()
        if not names or is_over:
            if too_late := names_of(edited(before, now, BACKBONE_ROLES)):
                log.warning("The backbone stays as it was trained, before the edit to %s.", ", ".join(too_late))
            return {"training_code": now | before}
        stages = [stage for stage in plan.stages if isinstance(stage, TrainingStage) and stage.learns_from_rewards]
        if not stages:
            return {"training_code": now}
        stage = next((stage for stage in stages if not (self.folder / stage.output).exists()), stages[-1])
        if (self.folder / stage.output).exists():
            step = stage.settings.steps
        else:
            step = newest_step(self.folder / stage.folder / "checkpoints" / stage.name)
        if (points := self.folder / stage.folder / VALIDATION).exists():  # so that validation measures the start again
            write_lines(points, [point | {"rewards_digest": "outdated"} for point in read_lines(points)])
        if not step and stage is stages[0]:  # nothing was learned from the old code
            return {"training_code": now}
        return {"training_code": now, "reward_changes": _with_change(stored.reward_changes, stage, step, names)}

    def _outdated_rollouts(self, plan: BasePlan, stored: RunIdentity) -> list[str]:
        """Return the keys of the edited plug-ins that the evaluation's rollouts depend on."""
        return edited(stored.evaluation_code, plan.identity.evaluation_code) if plan.evaluates else []

    def _forget_evaluation(self, plan: BasePlan, outdated: list[str]) -> None:
        if (self.folder / POLICY).exists():
            log.warning(
                "The code of %s has changed, so its rollouts are made again. The policy stays as it was trained.",
                ", ".join(names_of(outdated)),
            )
        keep_earlier(self.folder / RESULTS, self.folder / ROLLOUTS)
        for name in (RESULTS, ROLLOUTS):
            (self.folder / name).unlink(missing_ok=True)
        self._drop_rollouts(plan, of_policy=any(role_of(key) != "arm" for key in outdated))

    def _drop_rollouts(self, plan: BasePlan, of_policy: bool) -> None:
        """Remove the saved rollouts of the user's own arms and, with `of_policy`, of all that depend on the policy."""
        for arm in find_arms(plan.recipe.evaluation.arms):
            if not arm.is_builtin or (of_policy and arm.depends_on_policy):
                records = self.folder / EVALUATION / f"{arm.name}.jsonl"
                records.unlink(missing_ok=True)
                search_file(records).unlink(missing_ok=True)


def _check_revisions(stored: RunIdentity, current: RunIdentity) -> None:
    for key, revision in stored.revisions.items():
        if (now := current.revisions.get(key)) != revision:
            model = stored.settings()[key]
            raise InputError(
                f"{model} was at revision {revision} when this run began, and is at {now} now. Choose another --out, "
                f"or go on with the old one: add {key}=$(hf download -q {model} --revision {revision})."
            )


def _with_change(
    changes: list[dict[str, Any]], stage: TrainingStage, step: int, names: list[str]
) -> list[dict[str, Any]]:
    """Record that these plug-ins were edited at this step. Several edits at one step make one entry."""
    place = {"stage": stage.name, **({"round": stage.round} if stage.round else {}), "step": step}
    if changes and place.items() <= changes[-1].items():
        names, changes = list(dict.fromkeys([*changes[-1]["names"], *names])), changes[:-1]
    log.warning(
        "The code of %s has changed. What %s has learned up to step %d stays, and it goes on with the new code. "
        "The run records that step. To train with the new code alone, choose another --out.",
        ", ".join(names),
        f"{stage.name} in round {stage.round}" if stage.round else stage.name,
        step,
    )
    return [*changes, place | {"names": names}]


def _numbered(folder: Path, name: str) -> list[int]:
    """Return each N for which the folder holds NAME-N."""
    endings = (path.name.removeprefix(f"{name}-") for path in folder.glob(f"{name}-*"))
    return [int(ending) for ending in endings if ending.isdecimal()]
