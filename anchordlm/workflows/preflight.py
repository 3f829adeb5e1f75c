"""Everything about a recipe that can be checked before any weights load."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from math import lcm
from pathlib import Path
from typing import Literal

from transformers.integrations import get_available_reporting_integrations, get_reporting_integration_callbacks

from anchordlm.backbones import scratch
from anchordlm.backbones.codec import Codec
from anchordlm.backbones.description import Description, describe, describe_scratch
from anchordlm.backbones.loading import check_options
from anchordlm.backbones.settings import SCRATCH
from anchordlm.causal_lm.loading import describe_causal_lm, has_full_attention
from anchordlm.causal_lm.local import CausalCodec
from anchordlm.core.canvas import Hole
from anchordlm.core.chat import as_text
from anchordlm.core.decoding import Decoding
from anchordlm.core.fingerprint import fingerprint
from anchordlm.core.task import Splits, Task, naming, with_length
from anchordlm.core.templates import Template, anchors_of
from anchordlm.denoising.sampler import check_decoding
from anchordlm.envs.decontamination import load_splits
from anchordlm.evaluation.arms import find_arms
from anchordlm.evaluation.measures import Measurer
from anchordlm.evaluation.settings import Measures
from anchordlm.policy.card import load_kind, read_policy_card
from anchordlm.policy.format import canvas_length
from anchordlm.policy.kind import PolicyKind
from anchordlm.policy.locating import find_policy
from anchordlm.policy.scorer import check_width
from anchordlm.policy.settings import PolicySettings
from anchordlm.policy.sources import load_source
from anchordlm.recipes.schema import Recipe
from anchordlm.recipes.templates import with_templates
from anchordlm.rewards.grader import Grader
from anchordlm.rewards.patches import is_patch
from anchordlm.training.acot import ChainDataset
from anchordlm.training.documents import Corpus
from anchordlm.training.estimators import find_estimator
from anchordlm.training.policy_grpo import grpo_config
from anchordlm.training.rows import TrainingRows
from anchordlm.training.settings import ORACLE, Finetune, Reinforce
from anchordlm.training.starting_model import check_devices, check_start
from anchordlm.utils import distributed
from anchordlm.utils.errors import InputError
from anchordlm.utils.hub import read_model_files
from anchordlm.utils.logging import log
from anchordlm.workflows.held_out import open_corpus, with_record, without_trained_on
from anchordlm.workflows.stages import stage_run
from anchordlm.workflows.starting_policy import with_start, without_learned

Job = Literal["policy", "backbone", "measures"]
BY_ANCHOR_WEIGHTS = Decoding(order="anchor_weights", schedule="adaptive")  # for a backbone that predicts them
_TOKENIZER_CHARACTERS = 100_000_000


@dataclass(frozen=True)
class Prepared:
    recipe: Recipe  # with its decoding completed from the backbone's, and no guesses unless the tasks are holes
    checkpoint: Description
    rows: TrainingRows  # what `finetune` trains on
    longest_row: int  # among the first of them
    measurer: Measurer | None

    @property
    def data_identity(self) -> str | None:
        return self.rows.corpus.identity if self.rows.corpus else None


def read(recipe: Recipe) -> tuple[Recipe, Splits, Grader]:
    """The recipe with all that a saved policy decides of it, its tasks and its rewards."""
    steps = recipe.reinforce.steps if recipe.reinforce and not recipe.policy else recipe.grpo.steps
    recipe, grader = with_start(recipe), Grader(recipe.rewards, max(1, steps))
    return recipe, without_trained_on(recipe, without_learned(recipe, load_tasks(recipe))), grader


def load_tasks(recipe: Recipe) -> Splits:
    if recipe.env is None:
        return Splits([], [], [])
    splits = load_splits(recipe.env, recipe.evaluation.env, recipe.evaluation.overlap, recipe.evaluation.split)
    log.info("Tasks: %d train, %d validation, %d test.", len(splits.train), len(splits.validation), len(splits.test))
    return splits


def prepare(recipe: Recipe, splits: Splits, job: Job, anywhere: bool = False) -> Prepared:
    """With `anywhere`, the recipe may be meant for other devices than this machine's."""
    if any(map(is_patch, splits.all)):
        raise InputError("Only SWE-bench's harness can judge a patch. Train on another env, and use this in `compare`.")
    trains = job != "measures" and recipe.finetune is not None
    if job != "measures":
        recipe = with_shared_batches(recipe, job == "policy")
        if job == "policy" and recipe.grpo.vllm and not find_spec("vllm"):
            raise InputError("grpo.vllm needs vLLM. Install anchordlm's extra `vllm`, or set grpo.vllm=null.")
        _check_trackers(recipe.logging.report_to)
        _check_splits(recipe, splits, job == "policy")
        if job == "policy" or recipe.reinforce:
            Grader(recipe.rewards).check_tasks(splits.all if job == "policy" else splits.train)
    settings, corpus = recipe.backbone, open_corpus(recipe, splits, trains)
    if settings.model == SCRATCH:
        tokenizer = scratch.train_tokenizer(_texts(splits, corpus), settings.size)
        canvas = recipe.decoding.block or recipe.decoding.length
        checkpoint = describe_scratch(settings.family, settings.size, tokenizer, canvas)
    else:
        checkpoint = describe(settings.model, settings.family, settings.adapter, settings.chat)
    if checkpoint.codec.uniform_canvas and recipe.finetune and "objective" not in recipe.finetune.model_fields_set:
        its_own = recipe.finetune.model_copy(update={"objective": "uniform_diffusion"})
        recipe = recipe.model_copy(update={"finetune": its_own})
    gains_head = trains and _gains_weight_head(recipe, checkpoint)
    if gains_head:
        named = recipe.decoding.model_dump(include=BY_ANCHOR_WEIGHTS.model_fields_set, exclude_unset=True)
        checkpoint = replace(checkpoint, decoding=BY_ANCHOR_WEIGHTS.model_copy(update=named).over(checkpoint.decoding))
    if trains and recipe.finetune and recipe.finetune.group_by_length and corpus and corpus.streams:
        raise InputError("finetune.group_by_length needs all rows at hand. Set finetune.data.stream=false.")
    check_options(checkpoint, settings.quantize, settings.compile, settings.cuda_graphs)
    if job != "measures" and recipe.reinforce:
        _check_reinforce(recipe.reinforce, splits, checkpoint.codec, recipe.decoding.over(checkpoint.decoding))
    if job != "measures":
        check_start(recipe.tunings, checkpoint, settings.quantize)
        if not anywhere:
            check_devices(recipe.tunings, recipe.device)
    codec, decoding = checkpoint.codec, recipe.decoding.over(checkpoint.decoding)
    recipe = recipe.model_copy(update={"decoding": decoding})
    tasks = [*splits.train, *splits.validation, *splits.test]
    if policy := recipe.policy:
        policy = policy if _guesses(policy, tasks) else policy.model_copy(update={"guesses": 0})
        recipe = recipe.model_copy(update={"policy": with_templates(policy, recipe.templates)})
    check_decoding(decoding, codec, checkpoint.family is not None, gains_head)
    check_tasks(tasks, codec, decoding)
    if job == "policy" and recipe.policy:
        check_templates(recipe.templates, tasks, codec, decoding)
        _check_policy(recipe.policy, splits, codec, decoding)
        if recipe.policy.start:
            check_width(find_policy(recipe.policy.start), checkpoint.config)
        if {"oracle", "true_length"} & set(recipe.evaluation.arms):
            _check_true_lengths(getattr(splits, recipe.evaluation.split), codec, decoding)
        if recipe.grpo.trl and recipe.grpo.steps and not anywhere:
            grpo_config(stage_run(recipe, "grpo", Path()), 1, 1)
    if corpus:
        decoding.check_steps(codec.canvas(Hole("", ""), decoding.length).length)
    checkpoint = with_record(recipe, splits, corpus, checkpoint)
    rows = TrainingRows(
        recipe.finetune or Finetune(), recipe.anchortree.decay, codec, decoding.length, splits.train, corpus
    )
    measurer = None
    if recipe.measures or job == "measures":
        measurer = Measurer(recipe.measures or Measures(), recipe.evaluation, rows, splits, decoding, recipe.seed)
    return Prepared(recipe, checkpoint, rows, rows.check() if trains else 0, measurer)


def prepare_chains(recipe: Recipe, splits: Splits) -> list[ChainDataset]:
    assert recipe.acot is not None
    _check_trackers(recipe.logging.report_to)
    _check_splits(recipe, splits, with_policy=False)
    model, size = recipe.backbone.model, recipe.backbone.size
    methods = [
        ChainDataset(recipe.acot, model, method, splits.train, recipe.seed, size)
        for method in dict.fromkeys(recipe.acot.methods)
    ]
    if model != SCRATCH:
        codec = CausalCodec(model, chat=False)
        for task in getattr(splits, recipe.evaluation.split):
            with naming(task):
                codec.encode(task.statement, recipe.decoding.length + recipe.acot.slots + 3)
    return methods


def _gains_weight_head(recipe: Recipe, checkpoint: Description) -> bool:
    """Whether the backbone will have a freshly trained weight head by the time that it decodes."""
    if not (recipe.finetune and recipe.finetune.trains_weight_head) or checkpoint.codec.uniform_canvas:
        return False
    goes_on = recipe.alongside or (recipe.reinforce and not recipe.finetune.denoiser_layers)
    if goes_on and not (recipe.finetune.steps or checkpoint.weight_head):
        raise InputError("finetune.predict_weights needs finetune.steps above 0, as the backbone has no such head.")
    return True


def check_tasks(tasks: Sequence[Task], codec: Codec, decoding: Decoding) -> None:
    for task in tasks:
        with naming(task):
            check_task(task, codec, decoding)


def check_task(task: Task, codec: Codec, decoding: Decoding) -> None:
    decoding.check_steps(codec.canvas(codec.prompt(task), decoding.length).length)


def check_templates(templates: dict[str, Template], tasks: Sequence[Task], codec: Codec, decoding: Decoding) -> None:
    """Each must fit the longest canvas at least."""
    for name, template in templates.items():
        try:
            codec.pin(anchors_of(template), max(canvas_length(codec.prompt(task), decoding.length) for task in tasks))
        except InputError as error:
            raise InputError(f"templates.{name}: {error}") from None


def check_same_tasks(tasks: Sequence[Task]) -> None:
    if distributed.size() > 1:
        distributed.check_same(fingerprint(tasks, with_verifiers=False), "tasks")


def _check_true_lengths(tasks: Sequence[Task], codec: Codec, decoding: Decoding) -> None:
    holes = [task for task in tasks if task.is_open and task.reference]
    told = [with_length(task, len(codec.encode(task.reference or ""))) for task in holes]
    try:
        check_tasks(told, codec, decoding)
    except InputError as error:
        raise InputError(f"The arms oracle and true_length give a hole its reference's length. {error}") from None


def _texts(splits: Splits, corpus: Corpus | None) -> Iterator[str]:
    """What a new tokenizer learns from."""
    for task in splits.train:
        yield from (as_text(task.statement), task.hole.prefix + task.hole.suffix if task.hole else "", *task.solutions)
    size = 0
    for document in corpus.documents("train") if corpus else ():
        yield from (as_text(document.asked), document.text)
        if (size := size + len(document.text)) > _TOKENIZER_CHARACTERS:
            return


def with_shared_batches(recipe: Recipe, with_policy: bool) -> Recipe:
    """Each batch_size becomes the nearest that the processes can share, in whole groups."""
    processes = distributed.size()
    for name in (*recipe.tunings, "acot", *(("warm_start", "grpo") if with_policy else ())):
        if not (stage := getattr(recipe, name)):
            continue
        if stage.batch_size % stage.accumulation:
            raise InputError(
                f"{name}.batch_size ({stage.batch_size}) is split into {stage.accumulation} parts. Make it a multiple "
                f"of {name}.accumulation."
            )
        unit = lcm(stage.accumulation * processes, getattr(stage, "group_size", 1))
        if (size := unit * max(1, round(stage.batch_size / unit))) != stage.batch_size:
            log.warning(
                "%s.batch_size is %d, not %d, so that %d processes can share it.",
                name,
                size,
                stage.batch_size,
                processes,
            )
            recipe = recipe.model_copy(update={name: stage.model_copy(update={"batch_size": size})})
    return recipe


def _check_splits(recipe: Recipe, splits: Splits, with_policy: bool) -> None:
    needed = {"train": "to train on"} if with_policy or recipe.reinforce or not recipe.data else {}
    if recipe.acot:
        needed[recipe.evaluation.split] = "to evaluate on"
    if with_policy:
        if recipe.alongside:
            needed["validation"] = "to measure each round on"
        for arm in find_arms(recipe.evaluation.arms, recipe.templates):
            if arm.is_tuned:
                needed["validation"] = f"for the {arm.name} arm to choose on"
        needed[recipe.evaluation.split] = "to evaluate on"
        if recipe.alongside and not all(task.is_graded for task in splits.all):
            raise InputError("alongside learns from rollouts that succeed, so it needs tasks with tests or answers.")
    for split, purpose in needed.items():
        if not getattr(splits, split):
            other = " To report on this set, train on another and name this one in evaluation.env." * (split == "train")
            raise InputError(f"The env has no {split} tasks {purpose}. Add some, or loosen its options.{other}")


def _guesses(policy: PolicySettings, tasks: Sequence[Task]) -> bool:
    """Unless a kind is named, a policy guesses wherever it can, if there are right answers to guess at."""
    has_answers = any(task.is_graded or task.reference for task in tasks)
    if policy.is_scorer:
        if policy.model == SCRATCH:
            return False
        if "guesses" not in (source.name for source in policy.scorer.menu):
            raise InputError("A scorer's policy.model only makes guesses. Add `guesses` to its menu, or leave it out.")
    elif policy.kind != "guesser" and (policy.kind or not has_answers):
        return False
    obstacle = None
    if not policy.guesses or not all(task.hole for task in tasks):
        obstacle = "not every task is a hole" if policy.guesses else "policy.guesses is 0"
    elif policy.model != SCRATCH:
        describe_causal_lm(policy.model)
        if not has_full_attention(read_model_files(policy.model)[0]):
            obstacle = f"{policy.model} has layers that can't search for guesses"
            log.warning("%s, so it can only write spans with positions.", obstacle)
    if obstacle and policy.is_scorer:
        raise InputError(f"A scorer's policy.model only makes guesses, but {obstacle}. Leave it out.")
    if obstacle and policy.kind:
        raise InputError(f"policy.kind is guesser, but {obstacle}. Use policy.kind=writer.")
    return not obstacle


def _check_policy(policy: PolicySettings, splits: Splits, codec: Codec, decoding: Decoding) -> None:
    if policy.bar_answer and (other := [task for task in splits.all if task.answer is None]):
        raise InputError(f"policy.bar_answer needs final answers, and task {other[0].task_id} has none. Leave it out.")
    kind = load_kind(policy)
    for source in policy.scorer.menu if policy.is_scorer else ():
        load_source(source)
    if policy.model != SCRATCH:
        _check_prompts(policy.model, kind, [*splits.train, *splits.validation, *splits.test], codec, decoding.length)


def _check_prompts(model: str, kind: PolicyKind, tasks: Sequence[Task], codec: Codec, length: int) -> None:
    tokenizer, context = describe_causal_lm(model)
    for task in tasks:
        with naming(task):
            kind.encode(tokenizer, context, codec.prompt(task), length)


def _check_reinforce(settings: Reinforce, splits: Splits, codec: Codec, decoding: Decoding) -> None:
    find_estimator(settings.estimator)
    if settings.rollout_steps:
        try:
            for length in {canvas_length(codec.prompt(task), decoding.length) for task in splits.train}:
                settings.sampling(decoding).check_steps(length)
        except InputError as error:
            raise InputError(f"reinforce.rollout_steps: {error}") from None
    if settings.anchors == ORACLE and not any(task.reference for task in splits.train):
        raise InputError("reinforce.anchors=oracle pins spans of references, and no task has one. Name a policy.")
    if settings.anchors not in (None, ORACLE):
        card = read_policy_card(folder := find_policy(str(settings.anchors)))
        model = card.base_model if card.lora else str(folder)
        if not card.scorer:
            _check_prompts(model, card.load_kind(), splits.train, codec, decoding.length)


def _check_trackers(names: list[str]) -> None:
    try:
        get_reporting_integration_callbacks(names)
    except ValueError as error:
        raise InputError(f"logging.report_to: {error}") from None
    if missing := set(names) - set(get_available_reporting_integrations()):
        raise InputError(f"logging.report_to names {min(missing)}, which isn't installed. Install it with pip.")
