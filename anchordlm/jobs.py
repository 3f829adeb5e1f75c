"""The jobs behind the commands. Each stage leaves a folder or file when it is done, and is then skipped."""

from functools import partial
from pathlib import Path
from typing import Any

from anchordlm import parallel
from anchordlm.auditing import Audit, audit
from anchordlm.backbones.loading import load_backbone
from anchordlm.errors import InputError
from anchordlm.evaluation.arms import Arms
from anchordlm.evaluation.results import evaluate
from anchordlm.finetuning.training import finetune
from anchordlm.footprint import estimate_memory
from anchordlm.grading import Grader
from anchordlm.overlap import load_tasks
from anchordlm.policy.grpo import train_grpo
from anchordlm.policy.policy import load_policy
from anchordlm.policy.warm_start import warm_start
from anchordlm.preflight import Prepared, check_signal, prepare
from anchordlm.progress import log
from anchordlm.recipes.schema import Recipe
from anchordlm.rewards.execution import require
from anchordlm.rollouts import Road
from anchordlm.runs import open_run
from anchordlm.storage import read_versioned
from anchordlm.task import Splits


def train(recipe: Recipe, out: str | Path) -> dict[str, Any]:
    """Train an anchor policy, evaluate it, and return what results.json holds.

    With a `finetune` section the backbone is trained first. A second call with the same arguments resumes.
    """
    if recipe.policy is None:
        raise InputError("The recipe has no policy section. Add one with policy.model, or use train-backbone.")
    folder = Path(out)
    splits, grader, prepared = _begin(recipe, with_policy=True)
    require(splits.all)
    check_signal(splits.train, grader)
    recipe = prepared.recipe
    with open_run(folder, recipe, splits):
        if _is_done(folder / "results.json"):
            log.info("This run is already finished.")
            return read_versioned(folder / "results.json", "results")
        settings = recipe.backbone
        name = str(_trained_backbone(prepared, folder)) if recipe.finetune else settings.model
        speed: dict[str, Any] = {"compile": settings.compile, "cuda_graphs": settings.cuda_graphs}
        backbone = load_backbone(name, recipe.device, settings.dtype, **settings.options, **speed)
        road = Road(backbone, recipe.decoding, grader, settings.batch_size)
        policies = {"warm_start": folder / "warm_start", "policy": folder / "policy"}
        if not _is_done(policies["warm_start"]):
            parallel.on_main(partial(warm_start(recipe, road, splits.train, folder).save, policies["warm_start"]))
        if not _is_done(policies["policy"]):
            policy = load_policy(policies["warm_start"], backbone.device, trainable=True)
            if recipe.grpo.steps:
                train_grpo(recipe, road, policy, splits.train, folder)
            parallel.on_main(partial(policy.save, policies["policy"]))
            del policy
        evaluate(Arms(recipe, road, splits, policies, folder / "checkpoints" / "evaluation"), folder)
        return read_versioned(folder / "results.json", "results")


def train_backbone(recipe: Recipe, out: str | Path) -> Path:
    """Train a backbone, and return the folder that `load_backbone` takes. A second call resumes."""
    if recipe.finetune is None:
        raise InputError("The recipe has no finetune section. Add one, for example with finetune.steps=1000.")
    folder = Path(out)
    splits, _, prepared = _begin(recipe, with_policy=False)
    with open_run(folder, prepared.recipe, splits):
        return _trained_backbone(prepared, folder)


def check(recipe: Recipe) -> tuple[Splits, Audit, dict[str, int]]:
    """Validate a recipe without loading weights. Returns its tasks, their audit, and the bytes that it needs."""
    grader, splits = Grader(recipe.rewards), _tasks(recipe)
    memory = {}
    if splits.train or not splits.test:  # a set with only a test split can still be checked
        memory = estimate_memory(prepare(recipe, splits, with_policy=recipe.policy is not None), splits)
    require(splits.all)
    return splits, audit([task for task in splits.all if task.is_graded], grader), memory


def _begin(recipe: Recipe, with_policy: bool) -> tuple[Splits, Grader, Prepared]:
    parallel.start(recipe.device)
    grader, splits = Grader(recipe.rewards), _tasks(recipe)
    return splits, grader, prepare(recipe, splits, with_policy)


def _tasks(recipe: Recipe) -> Splits:
    splits = load_tasks(recipe)
    log.info("Tasks: %d train, %d validation, %d test.", len(splits.train), len(splits.validation), len(splits.test))
    return splits


def _trained_backbone(prepared: Prepared, folder: Path) -> Path:
    destination = folder.resolve() / "backbone"
    if not _is_done(destination):
        finetune(prepared.recipe, prepared.pairs, prepared.found, folder, destination)
    return destination


def _is_done(path: Path) -> bool:
    """The main process decides, since a shared file system may show the others an older state."""
    return parallel.on_main(path.exists, share=True)
