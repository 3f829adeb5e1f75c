"""The workflows behind `train`, `train-backbone`, `measure` and `check`."""

import shutil
from functools import partial
from pathlib import Path
from typing import Any

from anchordlm.backbones.description import describe
from anchordlm.backbones.settings import SCRATCH
from anchordlm.core.fingerprint import fingerprint
from anchordlm.core.task import Splits
from anchordlm.evaluation.cells import GRADED_BY
from anchordlm.evaluation.measures import Measurer
from anchordlm.policy.locating import find_policy
from anchordlm.recipes.comparison import Comparison
from anchordlm.recipes.loading import Source, load_recipe
from anchordlm.recipes.schema import Recipe
from anchordlm.report.page import write_report
from anchordlm.rewards.execution import require
from anchordlm.rewards.grader import Grader
from anchordlm.rollouts.engine import RolloutEngine
from anchordlm.training.backbone_grpo import reinforce
from anchordlm.training.backbone_sft import finetune
from anchordlm.utils import distributed, own_modules
from anchordlm.utils.digests import digest, of_packages
from anchordlm.utils.errors import InputError
from anchordlm.utils.logging import log
from anchordlm.utils.storage import (
    BEFORE_RL,
    CARD,
    COMPARISON,
    EVALUATION,
    MEASURES,
    read_versioned,
    write_versioned,
)
from anchordlm.utils.validation import validate
from anchordlm.workflows.check import Audit, audit, check_signal
from anchordlm.workflows.compare import compare
from anchordlm.workflows.extending import keep_earlier
from anchordlm.workflows.held_out import unchecked
from anchordlm.workflows.memory import estimate_memory
from anchordlm.workflows.preflight import (
    Job,
    Prepared,
    check_same_tasks,
    prepare,
    prepare_chains,
    read,
    with_shared_batches,
)
from anchordlm.workflows.restating import has_faults, provenance, restate
from anchordlm.workflows.rounds import Rounds
from anchordlm.workflows.run_identity import has_other_rewards
from anchordlm.workflows.runs import as_begun, cache_folder, open_cache, open_run
from anchordlm.workflows.seeds import train_seeds
from anchordlm.workflows.stages import (
    MEMO,
    backbone_card,
    engine_around,
    evaluate,
    open_engine,
    stage_run,
    trained_policy,
    warmed_policy,
)


@own_modules.frozen()
def train(recipe: Source, out: str | Path) -> dict[str, Any]:
    """Train an anchor policy, evaluate it, and write the report. A second call with the same arguments resumes.

    With a `finetune` section the backbone is trained first, and with `alongside` between rounds of GRPO too.
    With `seeds`, each seed is a run in a folder of its own, and the results pool them. On a finished run, more
    `grpo.steps` extend it, and other or edited `rewards` grade its saved rollouts again.

    Args:
        recipe: From `load_recipe`, or what that takes.
        out: The run folder, which is new, empty or this same run's.

    Returns:
        What results.json holds.

    Example:
        >>> rows = train(load_recipe("quickstart"), "runs/quickstart")["rows"]
    """
    recipe = recipe if isinstance(recipe, Recipe) else load_recipe(recipe)
    if recipe.policy is None:
        raise InputError(
            "The recipe has no policy section. Add policy.kind=scorer or a policy.model, or use train-backbone."
        )
    folder = Path(out)
    if recipe.seeds:
        return train_seeds(recipe, folder, train)
    splits, grader, prepared = _begin(recipe, "policy", folder)
    require(splits.all)
    check_signal(splits.train, grader, prepared.checkpoint.codec.encode)
    with open_cache(recipe, folder), open_run(folder, prepared.recipe, splits, prepared.data_identity):
        if distributed.on_main(partial(_is_finished, folder, recipe, splits), share=True):
            distributed.on_main(partial(restate, folder, recipe, splits, grader))
            _update_measures(prepared, grader, folder)
        else:
            distributed.on_main(lambda: (folder / "report.html").unlink(missing_ok=True))
            _train(prepared, splits, grader, folder)
        if not distributed.exists(folder / "report.html"):
            distributed.on_main(lambda: write_report(folder))
        return read_versioned(folder / "results.json", "results")


def _is_finished(folder: Path, recipe: Recipe, splits: Splits) -> bool:
    """After a grader fault the evaluation goes on, so that tuned arms choose again, unless the rewards are others."""
    if not (folder / "results.json").exists():
        return False
    can_go_on = (folder / EVALUATION).is_dir() and has_faults(read_versioned(folder / "results.json", "results"))
    return not can_go_on or has_other_rewards(read_versioned(folder / CARD, "run"), recipe, splits)


def _train(prepared: Prepared, splits: Splits, grader: Grader, folder: Path) -> None:
    recipe = prepared.recipe
    more = distributed.on_main(partial(provenance, folder, recipe, splits, grader), share=True)
    starts = [find_policy(recipe.policy.start)] if recipe.policy and recipe.policy.start else []
    more |= unchecked([recipe.backbone], starts)
    if recipe.alongside:
        rounds = Rounds(prepared, splits, grader, folder)
        start, engine, more["rounds"] = rounds.run(), rounds.engine, rounds.progress
        recipe = rounds.recipe.model_copy(update={"grpo": recipe.grpo.model_copy(update={"steps": 0})})
    else:
        if any(stage.steps for stage in recipe.tunings.values()):
            recipe = recipe.with_backbone(_trained_backbone(prepared, splits, grader, folder))
        engine = open_engine(recipe, grader, cache_folder(recipe) or folder / MEMO)
        start = warmed_policy(recipe, engine, splits.train, folder)
    policy = trained_policy(recipe, engine, splits, start, folder)
    if prepared.measurer:
        _measure(prepared.measurer, engine, folder)
    evaluate(recipe, engine, splits, policy, folder, more)
    distributed.on_main(partial(shutil.rmtree, folder / MEMO, ignore_errors=True))


@own_modules.frozen()
def train_backbone(recipe: Source, out: str | Path) -> Path:
    """Train a backbone. A second call with the same arguments resumes.

    With a `measures` section, the backbone's held-out measures are written to measures.json.

    Args:
        recipe: As for `train`, with a `finetune`, `reinforce` or `acot` section.
        out: The run folder, which is new, empty or this same run's.

    Returns:
        The folder that `load_backbone` takes or, with `acot`, that of a left-to-right model.

    Example:
        >>> backbone = load_backbone(train_backbone(load_recipe("ancoder_cpu"), "runs/ancoder"))
    """
    recipe = recipe if isinstance(recipe, Recipe) else load_recipe(recipe)
    if recipe.seeds:
        raise InputError("Only `train` takes several seeds. Run train-backbone once for each, with seed=N.")
    if recipe.acot:
        return _train_chains(recipe, Path(out))
    if not recipe.tunings:
        raise InputError(
            "The recipe has no finetune or reinforce section. Add one, for example with finetune.steps=1000."
        )
    if recipe.alongside:
        raise InputError("alongside trains a policy too. Use `train`, or set alongside=null.")
    folder = Path(out)
    splits, grader, prepared = _begin(recipe, "backbone", folder)
    if recipe.reinforce:
        require(splits.train)
        check_signal(splits.train, grader, prepared.checkpoint.codec.encode)
    with open_run(folder, prepared.recipe, splits, prepared.data_identity, may_extend=not recipe.policy):
        destination = _trained_backbone(prepared, splits, grader, folder)
        _update_measures(prepared, grader, folder)
        return destination


def _train_chains(recipe: Recipe, folder: Path) -> Path:
    """A model for each method, and their comparison. Returns the first one's folder."""
    recipe, splits, grader = _read(recipe, folder)
    recipe = with_shared_batches(recipe, with_policy=False)
    methods = prepare_chains(recipe, splits)
    check_signal(splits.train, grader)
    with open_run(folder, recipe, splits):
        models = {
            dataset.method: dataset.train(stage_run(recipe, "acot", folder.resolve() / dataset.method))
            for dataset in methods
        }
        compare(_chain_comparison(recipe, models), folder / COMPARISON)
    return next(iter(models.values()))


@own_modules.frozen()
def measure(recipe: Recipe) -> dict[str, Any]:
    """The held-out measures of `backbone.model` as it is."""
    if recipe.backbone.model == SCRATCH:
        raise InputError("Name a trained backbone to measure, as in backbone.model=runs/tiny/backbone.")
    _, grader, prepared = _begin(recipe, "measures")
    assert prepared.measurer is not None
    return prepared.measurer.run(open_engine(prepared.recipe, grader))


@own_modules.frozen()
def check(recipe: Recipe) -> tuple[Splits, Audit, dict[str, int]]:
    """Validate a recipe without loading weights. Returns its tasks, their audit, and the bytes that it needs."""
    recipe, splits, grader = read(recipe)
    memory, encode = {}, None
    if recipe.acot:
        prepare_chains(with_shared_batches(recipe, with_policy=False), splits)
    elif splits.train or recipe.data or not splits.test:  # a set with only a test split can still be checked
        prepared = prepare(recipe, splits, "policy" if recipe.policy else "backbone", True)
        memory, encode = estimate_memory(prepared, splits), prepared.checkpoint.codec.encode
    require(splits.all)
    rewarded = splits.all if recipe.policy or recipe.reinforce else [task for task in splits.all if task.is_graded]
    return splits, audit(rewarded, grader, encode), memory


def _begin(recipe: Recipe, job: Job, folder: Path | None = None) -> tuple[Splits, Grader, Prepared]:
    recipe, splits, grader = _read(recipe, folder)
    return splits, grader, prepare(recipe, splits, job)


def _read(recipe: Recipe, folder: Path | None) -> tuple[Recipe, Splits, Grader]:
    distributed.start(recipe.device)
    recipe, splits, grader = distributed.on_each(partial(read, as_begun(folder, recipe) if folder else recipe))
    check_same_tasks(splits.all)
    return recipe, splits, grader


def _trained_backbone(prepared: Prepared, splits: Splits, grader: Grader, folder: Path) -> Path:
    """Where RL follows supervised training, the backbone that it starts from and that one's measures are kept too."""
    recipe, checkpoint, destination = prepared.recipe, prepared.checkpoint, folder.resolve() / "backbone"
    before = folder.resolve() / BEFORE_RL
    if distributed.exists(destination):
        return destination
    if recipe.finetune and (recipe.finetune.steps or recipe.finetune.denoiser_layers or not recipe.reinforce):
        tuned = before / "backbone" if recipe.reinforce else destination
        if not distributed.exists(tuned):
            finetune(
                stage_run(recipe, "finetune", folder),
                prepared.rows.dataset(),
                checkpoint,
                tuned,
                backbone_card(recipe, checkpoint),
            )
        recipe = recipe.with_backbone(tuned)
        checkpoint = describe(str(tuned)) if recipe.reinforce else checkpoint
    if recipe.reinforce:
        if prepared.measurer and not distributed.exists(before / MEASURES):
            _measure(prepared.measurer, open_engine(recipe, grader), before)
        stage, make_engine = stage_run(recipe, "reinforce", folder), partial(engine_around, recipe, grader)
        reinforce(stage, splits.train, checkpoint, make_engine, destination, backbone_card(recipe, checkpoint))
    return destination


def _measure(measurer: Measurer, engine: RolloutEngine, folder: Path) -> None:
    measures = measurer.run(engine) | {GRADED_BY: _judged_by(measurer)}
    distributed.on_main(lambda: write_versioned(folder / MEASURES, "measures", measures))


def _judged_by(measurer: Measurer) -> str | None:
    """The digest of all that the verdicts in the measures depend on. None if they have none."""
    graders = of_packages("anchordlm.rewards", "anchordlm.envs")
    return digest([fingerprint(measurer.tasks), graders]) if measurer.tasks else None


def _update_measures(prepared: Prepared, grader: Grader, folder: Path) -> None:
    """Measure the run's last backbone, unless that was done with the present tasks and graders."""
    if not (measurer := prepared.measurer):
        return
    if distributed.exists(path := folder / MEASURES):
        stored = distributed.on_main(partial(read_versioned, path, "measures"), share=True)
        if stored.get(GRADED_BY) == _judged_by(measurer):
            return
        if GRADED_BY not in stored:
            log.warning("An earlier release's graders judged %s. Move it away and run again, to measure anew.", path)
            return
        distributed.on_main(partial(keep_earlier, path))
    recipe, trained = prepared.recipe, folder.resolve() / "backbone"
    _measure(
        measurer, open_engine(recipe.with_backbone(trained) if distributed.exists(trained) else recipe, grader), folder
    )


def _chain_comparison(recipe: Recipe, models: dict[str, Path]) -> Comparison:
    """The trained models as left-to-right baselines, on the recipe's held-out tasks."""
    env = recipe.evaluation.env or recipe.env
    assert env is not None
    engine = {"engine": "transformers", "dtype": recipe.backbone.dtype, "batch_size": recipe.backbone.batch_size}
    settings = {
        "seeds": [recipe.seed],
        "device": recipe.device,
        "envs": [env.model_dump()],
        "backbones": [{"model": str(model), "label": method, **engine} for method, model in models.items()],
        "arms": ["none"],
        "decoding": recipe.decoding.model_dump(exclude_unset=True),
        "rewards": [reward.model_dump() for reward in recipe.rewards],
        "evaluation": recipe.evaluation.model_dump(include={"split", "tasks", "overlap"}),
    }
    return validate(Comparison, settings)
