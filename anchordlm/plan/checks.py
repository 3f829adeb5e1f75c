"""Refuse a recipe that can't run, and estimate the memory of one that can, before any weights load."""

from collections.abc import Sequence
from functools import partial

from transformers.integrations import get_available_reporting_integrations, get_reporting_integration_callbacks

from anchordlm.backbones.settings import SCRATCH
from anchordlm.backbones.spec import BackboneSpec
from anchordlm.causal_lm.local import describe_causal_lm
from anchordlm.core.fingerprint import fingerprint
from anchordlm.core.task import Splits, Task, name_task_in_errors
from anchordlm.evaluation.arm import check_arms
from anchordlm.evaluation.arms import find_arms
from anchordlm.policy.card import read_policy_card
from anchordlm.policy.loading import find_policy, policy_class, prompt_checker
from anchordlm.policy.settings import GUESSER, REVISER, SCORER, WRITER, PolicySettings
from anchordlm.recipes.schema import Recipe
from anchordlm.rewards.execution import require_sandbox
from anchordlm.rewards.grader import Grader
from anchordlm.rewards.verifiers import is_patch_task
from anchordlm.training.policy_trainer import policy_trainer
from anchordlm.training.settings import ORACLE
from anchordlm.training.starting_model import backbone_memory, check_training, rollout_memory
from anchordlm.utils import distributed
from anchordlm.utils.errors import InputError
from anchordlm.utils.problems import Problems

_RUNTIME_BYTES = 2**30  # CUDA's own


def check_inputs(recipe: Recipe, splits: Splits, grader: Grader, with_policy: bool, problems: Problems) -> None:
    """Check all that needs no model's files."""
    problems.attempt(partial(check_judgeable, splits), "env", gives="env")
    problems.attempt(partial(check_trackers, recipe.logging.report_to))
    if with_policy:
        problems.attempt(partial(_check_held_out, recipe, splits), "env", "evaluation", gives="evaluation")
    if with_policy or recipe.reinforce:
        graded = splits.all if with_policy else splits.train
        problems.attempt(partial(grader.check_tasks, graded), "env", "rewards", gives="rewards")
        problems.attempt(partial(require_sandbox, graded), "env", gives="sandbox")
    if with_policy or recipe.reinforce or not recipe.data:
        needs = ["env"] if with_policy else ["env", "finetune"]
        problems.attempt(partial(require_split, splits, "train", "to train on"), *needs, gives="env")


def _check_held_out(recipe: Recipe, splits: Splits) -> None:
    if recipe.alongside:
        require_split(splits, "validation", "to measure each round on")
        if not all(task.has_verdict for task in splits.all):
            raise InputError("alongside learns from rollouts that succeed, so it needs tasks with tests or answers.")
    require_split(splits, recipe.evaluation.split, "to evaluate on")


def check_judgeable(splits: Splits) -> None:
    if any(map(is_patch_task, splits.all)):
        raise InputError("Only SWE-bench's harness can judge a patch. Train on another env, and use this in `compare`.")


def require_split(splits: Splits, split: str, purpose: str) -> None:
    if getattr(splits, split):
        return
    message = f"The env has no {split} tasks {purpose}. Add some, or loosen its options."
    if split == "train":
        message += " To report on this set, train on another and name this one in evaluation.env."
    raise InputError(message)


def check_same_tasks(tasks: Sequence[Task]) -> None:
    """Refuse to go on if the processes of one job have read different tasks."""
    if distributed.size() > 1:
        distributed.check_same(fingerprint(tasks, with_verifiers=False), "tasks")


def check_trackers(names: list[str]) -> None:
    try:
        get_reporting_integration_callbacks(names)
    except ValueError as error:
        raise InputError(f"logging.report_to: {error}") from None
    if missing := set(names) - set(get_available_reporting_integrations()):
        raise InputError(f"logging.report_to names {min(missing)}, which isn't installed. Install it with pip.")


def check_backbone_training(recipe: Recipe, splits: Splits, backbone: BackboneSpec, ignore_devices: bool) -> None:
    """Check the stages that train the backbone. With `ignore_devices`, they may be meant for another machine."""
    check_training(
        recipe.tunings,
        backbone,
        recipe.decoding,
        splits.train,
        quantize=recipe.backbone.quantize,
        device=None if ignore_devices else recipe.device,
        alongside=recipe.alongside is not None,
    )
    anchors = recipe.reinforce.anchors if recipe.reinforce else None
    if anchors and anchors != ORACLE:
        folder = find_policy(anchors)
        check_prompt = prompt_checker(folder, read_policy_card(folder))
        for task in splits.train:
            with name_task_in_errors(task):
                check_prompt(backbone.codec.prompt(task), recipe.decoding.length)


def check_policy_and_arms(recipe: Recipe, splits: Splits, backbone: BackboneSpec, problems: Problems) -> None:
    def arms() -> None:
        found = find_arms(recipe.evaluation.arms, recipe.templates)
        check_arms(found, recipe.templates, splits, recipe.evaluation.split, backbone.codec, recipe.decoding)

    def policy() -> None:
        assert recipe.policy is not None
        policy_trainer(recipe.policy).check(splits.all, backbone.codec, recipe.decoding.length, backbone.config)

    problems.attempt(arms, "env", "decoding", "evaluation", "templates")
    problems.attempt(policy, "env", "decoding", "policy")


def check_policy_alone(settings: PolicySettings) -> None:
    """Check what can be known of a policy without the tasks and the backbone: its kind, and its causal LM."""
    policy_class(settings.kind)
    if settings.model != SCRATCH and settings.kind in (None, WRITER, GUESSER, SCORER, REVISER):
        describe_causal_lm(settings.model)


def estimate_memory(recipe: Recipe, tasks: Sequence[Task], backbone: BackboneSpec, longest_row: int) -> dict[str, int]:
    """Return one process's bytes, by part. Rollouts and updates take turns, but the allocator keeps what each took."""
    codec = backbone.codec
    canvases = [codec.canvas(codec.prompt(task), recipe.decoding.length) for task in tasks]
    longest = max([longest_row, *(canvas.size for canvas in canvases)])
    memory = backbone_memory(backbone, recipe.backbone, recipe.tunings, longest)
    if recipe.policy:
        memory["rollouts"] = rollout_memory(backbone, recipe.backbone, recipe.decoding, recipe.grpo.batch_size, longest)
        longest_prompt = max(canvas.size - canvas.length for canvas in canvases)
        if size := policy_trainer(recipe.policy).memory(codec, longest_prompt, recipe.warm_start, recipe.grpo):
            memory["policy"] = size
    return {name: int(size) for name, size in memory.items()} | {"runtime": _RUNTIME_BYTES}
