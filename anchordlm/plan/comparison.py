"""Work out a comparison's cells from its recipe, before any weights load.

A cell's file is named by a digest of all that its rollouts depend on. So a changed recipe finds every cell that is
still valid, and can't be given one that isn't. If one process can't read a model, all of them skip it.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from anchordlm import migrations
from anchordlm.backbones.loading import check_options
from anchordlm.backbones.spec import BackboneSpec, describe
from anchordlm.causal_lm.local import CausalCodec, causal_lm_dtype
from anchordlm.causal_lm.rewriting import FAILURE_BYTES, request
from anchordlm.core.anchor_settings import AnchorLimits
from anchordlm.core.decoding import Decoding
from anchordlm.core.fingerprint import fingerprint, rollout_fingerprint
from anchordlm.core.task import Splits, name_task_in_errors
from anchordlm.denoising import diffusion_of
from anchordlm.denoising.sampler import check_decoding
from anchordlm.envs.decontamination import load_splits
from anchordlm.envs.loading import EnvSettings, load_env
from anchordlm.evaluation.arm import Arm, runnable_arms
from anchordlm.evaluation.arms import find_arms
from anchordlm.evaluation.evaluator import Cell, ModelSpec, prompt_template
from anchordlm.evaluation.records import PolicySpec
from anchordlm.evaluation.settings import ModelConfig
from anchordlm.evaluation.tasks import EnvSpec, check_task, check_templates
from anchordlm.plan.checks import check_same_tasks
from anchordlm.plan.held_out import left_out_for
from anchordlm.plan.identity import cache_name, family_code
from anchordlm.policy.card import TrainingTasks, portable, read_policy_card
from anchordlm.policy.loading import find_policy, policy_plugins
from anchordlm.recipes.comparison import Comparison, EnvConfig, PolicyConfig
from anchordlm.rewards.grader import Grader
from anchordlm.utils import digests, distributed
from anchordlm.utils.devices import dtype_name, pick_device, pick_dtype
from anchordlm.utils.errors import ContextError, InputError, UnreachableError
from anchordlm.utils.hub import explain_load_errors, model_digest, model_digests
from anchordlm.utils.logging import log
from anchordlm.utils.problems import Problems
from anchordlm.utils.validation import validate

_REFERENCES_CHECKED = 50  # for whether a tokenizer can spell them
_MOST_TOO_LONG = 0.1  # the share of an env's tasks that may exceed a model's context
_FINER_TOKENIZER = 3  # another backbone may split a policy's span into this many times as many tokens


@dataclass(frozen=True)
class ComparisonPlan:
    """All that a comparison will run. Make one with `plan_comparison`."""

    recipe: Comparison
    envs: tuple[EnvSpec, ...]
    policies: tuple[PolicySpec, ...]
    models: tuple[ModelSpec, ...]
    oracle_limits: AnchorLimits  # on the anchors of arms that have no policy, and of the probes


def plan_comparison(
    recipe: Comparison,
    grader: Grader,
    folder: Path = Path(),
    arms_left_out: Collection[str] = (),
    first_rewards: Mapping[str, Any] | None = None,
    problems: Problems | None = None,
) -> ComparisonPlan:
    """Check a recipe against its tasks, policies and models, and list the cells. A model's faults go in its `errors`.

    A stored comparison gives `arms_left_out`, which run only if the recipe names them, and `first_rewards`, which are
    part of its cells' names. Other faults are raised together, with any `problems` found before.
    """
    problems = problems or Problems()
    names = [arm for arm in recipe.all_arms if recipe.arms or arm not in arms_left_out]
    arms = problems.attempt(partial(find_arms, names, recipe.templates)) or []
    read = (partial(distributed.on_each, partial(_read_policy, recipe, config)) for config in recipe.policies)
    policies = dict(filter(None, map(problems.attempt, read)))
    distributed.check_same(list(policies.values()), "policies")
    loads = (partial(_load_env, recipe, *point, policies, grader) for env in recipe.envs for point in env.points())
    envs = [env for env in map(problems.attempt, loads) if env is not None]
    if problems.errors:
        _note_faults_of_models(recipe, problems)
        raise problems.error
    planner = _CellPlanner(recipe, arms, envs, policies, folder / "cells", first_rewards or migrations.first_rewards())
    models, titles = planner.plan_models(), [env.title for env in envs]
    published = {env for model in recipe.backbones for paper in model.published for env in paper.scores}
    if unused := sorted(published - set(titles)):
        log.warning("There are published scores for %s, but the envs are %s.", ", ".join(unused), ", ".join(titles))
    if recipe.probes and (any(env.has_drafts for env in envs) or any(policy.card.revises for policy in policies)):
        log.info("The probes leave out revisers and tasks with drafts, because they ask about single anchors.")
    return ComparisonPlan(recipe, tuple(envs), tuple(policies), models, planner.oracle_limits)


def _note_faults_of_models(recipe: Comparison, problems: Problems) -> None:
    """Add the models' own faults to those that stop a comparison. A model that the hub can't supply has none."""
    for config in recipe.backbones:
        try:
            _read_model(config, pick_device("cpu"))
        except UnreachableError:
            continue
        except InputError as error:
            problems.add(InputError(f"{config.title}: {error}"))


def _read_policy(recipe: Comparison, config: PolicyConfig) -> tuple[PolicySpec, str]:
    """Return a checked policy, and a digest of its weights and of any code of the user's that it runs."""
    folder = find_policy(config.folder)
    card = read_policy_card(folder)
    card.check_base_model()
    if config.backbone:
        card = card.model_copy(update={"backbone": portable(config.backbone)})
    elif any(card.is_for(backbone.model) for backbone in recipe.backbones):
        card.check_backbone(f"policies.{recipe.policies.index(config)}.backbone (the equal of --backbone)")
    policy = PolicySpec(config.title, folder, card)
    weights = [model_digest(path) for path in (folder, policy.warm_start) if path.is_dir()]
    return policy, "".join(weights + [plugin.digest for plugin in policy_plugins(card)])


def _load_env(
    recipe: Comparison,
    config: EnvConfig,
    sweep: dict[str, Any] | None,
    policies: Collection[PolicySpec],
    grader: Grader,
) -> EnvSpec:
    """Load an env. `evaluation.overlap` says what becomes of held-out tasks that a model has been trained on."""
    title, settings = config.title, recipe.evaluation
    try:
        splits = distributed.on_each(partial(_load_splits, config, settings.overlap))
        check_same_tasks(splits.all)
    except InputError as error:
        raise InputError(f"The env {title}: {error}".replace("env.data", "envs.N.data")) from None
    left_out: set[str] = set()
    for policy in policies:
        trained_on = TrainingTasks.load(policy.folder)
        left_out |= trained_on.left_out(splits, settings.split, settings.overlap, policy.title, title)
    for model in recipe.backbones:
        if not model.endpoint:
            left_out |= distributed.on_each(partial(left_out_for, model, splits, settings, title))
    env = EnvSpec(title, splits, settings, sweep, frozenset(left_out))
    if not env.tasks:
        raise InputError(f"The env {title} has no {settings.split} tasks. Add some, or change evaluation.split.")
    grader.check_tasks(env.tasks)
    return env


def _load_splits(config: EnvConfig, overlap: str) -> Splits:
    """Load an env's tasks. Those of `tune_on` never repeat a held-out one, even where `overlap` is keep."""
    own = config.model_dump(exclude={"label", "sweeps", "tune_on"})
    if not config.tune_on:
        return load_env(**own)
    try:
        splits = load_splits(config.tune_on, EnvSettings(**own), "refuse" if overlap == "refuse" else "drop")
    except InputError as error:  # `load_splits` names the two envs as a training recipe does
        cause, is_own = str(error).removeprefix("evaluation.env: "), str(error).startswith("evaluation.env: ")
        raise InputError(cause if is_own else f"tune_on: {cause.replace('env.data', 'tune_on.data')}") from None
    if not splits.validation:
        raise InputError("tune_on has no validation tasks of its own. Name an env that has some.")
    return splits


def _task_digests(env: EnvSpec, is_tuned: bool, rewards_are_ours: bool) -> tuple[str, str]:
    """Digest the whole held-out split, so that more of its tasks can be added later, and the tasks of tuned arms."""
    tuning = [*env.splits.train, *env.splits.validation] if is_tuned else []
    if rewards_are_ours and all(digests.is_ours(task.verifier) for task in tuning if task.verifier):
        return rollout_fingerprint(env.whole_split), rollout_fingerprint(tuning)
    return rollout_fingerprint(env.whole_split), fingerprint(tuning, with_imports=False)


class _Model(NamedTuple):
    """What is known of a model without its weights."""

    config: ModelConfig
    identity: tuple[Any, ...]  # all that decides its outputs; a local model's ends with its dtype
    template: str
    backbone: BackboneSpec | None = None  # of a diffusion model
    causal_codec: CausalCodec | None = None  # of a local baseline


def _read_model(config: ModelConfig, device: Any) -> _Model:
    if config.endpoint:
        template = "<prompt>" if config.chat is False else "the server's own"
        return _Model(config, (config.model, config.endpoint.url, config.endpoint.body, config.chat), template)
    if config.engine == "vllm" and not find_spec("vllm"):
        raise InputError("The engine vllm needs vLLM. Install anchordlm's extra `vllm`, or use transformers.")
    if config.engine == "vllm" and distributed.size() > 1:
        raise InputError("The engine vllm runs in one process. Run its cells without torchrun, into the same folder.")
    backbone = causal_codec = None
    if config.is_diffusion:
        backbone = describe(config.model, config.family, config.adapter, config.chat)
        check_options(backbone, config.quantize, config.compile, config.cuda_graphs)
        tokenizer, weights, traits = backbone.codec.tokenizer, [backbone.weights, backbone.adapter], backbone.traits
        dtype = pick_dtype(device, config.dtype, backbone.config)
    else:
        causal_codec = CausalCodec(config.model, config.chat)
        tokenizer, weights, traits = causal_codec.tokenizer, [config.model], {}
        dtype = causal_lm_dtype(config.model, device, config.dtype)
    files = model_digests(*weights) + family_code(config.family)
    precision = digests.Verbatim(f"torch.{dtype_name(dtype)}")
    identity = config.engine, files, traits, tokenizer.chat_template, config.quantize, precision
    return _Model(config, identity, prompt_template(tokenizer), backbone, causal_codec)


class _CellPlanner:
    """Lists each model's cells, and names their files. `policies` holds the digest of each."""

    def __init__(
        self,
        recipe: Comparison,
        arms: Sequence[type[Arm]],
        envs: Sequence[EnvSpec],
        policies: Mapping[PolicySpec, str],
        folder: Path,
        first_rewards: Mapping[str, Any],
    ) -> None:
        self.recipe, self.policies, self.folder = recipe, policies, folder
        self.device, self.sweep_arms = pick_device(recipe.device), find_arms(recipe.sweep_arms)
        self.arms = {env: list(runnable_arms(arms, env, list(policies), recipe.arms is not None)) for env in envs}
        has_own_limits = "anchors" in recipe.model_fields_set or not policies
        self.oracle_limits = recipe.anchors if has_own_limits else next(iter(policies)).card.limits
        is_tuned = any(arm.is_tuned for arm in arms)
        self.task_digests = {env: _task_digests(env, is_tuned, first_rewards["are_ours"]) for env in envs}
        self.first_rewards = list(map(tuple, first_rewards["parts"]))

    def plan_models(self) -> tuple[ModelSpec, ...]:
        """Backbones are planned first, because a baseline may by default write as much as any of them."""
        specs = {}
        lengths: list[int] = []
        for config in sorted(self.recipe.backbones, key=lambda config: not config.is_diffusion):
            try:
                with explain_load_errors(f"the config and tokenizer of '{config.model}'"):
                    model = distributed.on_each(partial(_read_model, config, self.device))
                distributed.check_same(digests.digest([model.identity]), f"versions or dtypes of '{config.model}'")
                default = Decoding(length=max(lengths)) if lengths else Decoding()
                shared = self.recipe.decoding.over(model.backbone.decoding if model.backbone else default)
                decoding = config.decoding.over(shared)
            except InputError as error:
                specs[config.title] = ModelSpec(config, errors=(error,))
                continue
            if model.backbone:
                lengths.append(decoding.length)
                self._warn_of_mismatches(config.title, model.backbone, decoding)
            elif "length" not in config.decoding.model_fields_set | self.recipe.decoding.model_fields_set:
                message = "%s may write %d tokens. Set decoding.length for another limit."
                log.warning(message, config.title, decoding.length)
            specs[config.title] = self._plan_model(model, decoding)
        return tuple(specs[config.title] for config in self.recipe.backbones)

    def _plan_model(self, model: _Model, base: Decoding) -> ModelSpec:
        keys = set(Decoding.model_fields)
        if model.backbone and "tries" not in diffusion_of(model.backbone.codec).decoding_keys:
            keys, base = keys - {"tries"}, base.model_copy(update={"tries": Decoding().tries})
        cells, errors, longest = [], [], 0
        for env, arms in self.arms.items():
            for sweep in self._sweeps(base, keys if model.backbone else env.left_to_right_keys):
                try:
                    decoding = validate(Decoding, base.model_dump() | sweep)
                    too_long, tokens = self._check_fit(model, env, decoding)
                except InputError as error:
                    place = f"{env.title} with {sweep}" if sweep else env.title
                    errors.append(InputError(f"On {place}: {error}"))
                    if not sweep:  # the swept cells would have nothing to be tested against
                        break
                    continue
                longest = max(longest, tokens)
                for arm, policy in arms:
                    if (model.backbone or arm.is_baseline) and (not sweep or arm in self.sweep_arms):
                        limits, path = self._limits(model.config, arm, policy), partial(self._file, model)
                        cells.append(Cell(env, arm, policy, decoding, limits, path, sweep, too_long))
        cache, shared = self.folder / f"memo-{digests.digest([model.identity])}", self.recipe.cache
        if shared and model.backbone:
            cache = Path(shared).expanduser() / cache_name(model.config, model.backbone)
        return ModelSpec(model.config, model.template, tuple(cells), tuple(errors), longest, cache, bool(shared))

    def _sweeps(self, base: Decoding, keys: Collection[str]) -> list[dict[str, Any]]:
        """List the distinct changes that the sweeps make to these keys of a decoding."""
        sweeps = (
            {key: value for key, value in change.items() if key in keys and value != getattr(base, key)}
            for change in self.recipe.changes()
        )
        return list({str(sweep): sweep for sweep in sweeps}.values())

    def _file(self, model: _Model, cell: Cell, seed: int) -> Path:
        """Name a cell's file. Stored comparisons find their rollouts by these names, so no part may change."""
        arm, env, settings = cell.arm, cell.env, cell.env.settings
        if arm.uses_backbone and model.backbone:
            decoding_keys, is_random = (
                None,
                arm.is_random or diffusion_of(model.backbone.codec).is_random(cell.decoding),
            )
        else:
            decoding_keys = env.left_to_right_keys
            is_random = bool(cell.decoding.temperature) or (env.has_drafts and cell.decoding.tries > 1)
        held_out, tuning = self.task_digests[env]
        parts = [
            model.identity if arm.uses_backbone else model.identity[-1],
            (held_out, settings.split, self.first_rewards),
            sorted(cell.decoding.model_dump(include=decoding_keys, exclude_defaults=True).items()),
            seed if is_random else None,
            self.policies[cell.policy] if cell.policy and arm.depends_on_policy else None,
            cell.limits.model_dump(exclude_defaults=True) if arm.depends_on_limits else None,
            settings.tasks if arm.sees_all_tasks else None,
            (settings.fixed_candidates, settings.fixed_tasks, tuning) if arm.is_tuned else None,
            *arm.identity(env),
        ]
        if arm.sees_all_tasks and env.left_out:
            parts.append(sorted(env.left_out))
        if model.backbone and model.backbone.codec.adds_space and env.tasks[0].hole:
            parts.append("spaced")  # cells without this part were decoded without a hole's first space
        return self.folder / f"{arm.name}-{digests.digest(parts)}.jsonl"

    def _limits(self, config: ModelConfig, arm: type[Arm], policy: PolicySpec | None) -> AnchorLimits:
        """A policy's limit counts its own backbone's tokens. On another it is widened, for arms that use its spans."""
        if policy is None:
            return self.oracle_limits
        limits = policy.card.limits
        if config.model == policy.card.backbone or (arm.is_tuned and not arm.is_tuned_to_policy):
            return limits
        return limits.model_copy(update={"max_tokens": _FINER_TOKENIZER * limits.max_tokens})

    def _check_fit(self, model: _Model, env: EnvSpec, decoding: Decoding) -> tuple[frozenset[str], int]:
        """Return the ids of the tasks that exceed the context, and the most tokens that a baseline's other tasks take.

        If many tasks exceed it, a score would mislead, so this raises.
        """
        too_long, longest, backbone = [], 0, model.backbone
        if backbone:
            check_decoding(decoding, backbone.codec, backbone.is_decoder)
        for task in env.tasks:
            with name_task_in_errors(task):
                try:
                    if backbone:
                        check_task(task, backbone.codec, decoding)
                    elif model.causal_codec:
                        shown, room = (task.shown, 0) if task.draft is None else (request(task), FAILURE_BYTES)
                        room += decoding.length
                        longest = max(longest, len(model.causal_codec.encode(shown, room)) + room)
                except ContextError:
                    too_long.append(task.task_id)
                    if len(too_long) > _MOST_TOO_LONG * len(env.tasks):
                        raise
        if backbone:
            fitting = [task for task in env.tasks if task.task_id not in too_long]
            check_templates(self.recipe.templates, fitting, backbone.codec, decoding)
        if too_long:
            names, title = ", ".join(too_long), model.config.title
            log.warning("These tasks of %s don't fit the context of %s, and fail: %s.", env.title, title, names)
        return frozenset(too_long), longest

    def _warn_of_mismatches(self, title: str, backbone: BackboneSpec, decoding: Decoding) -> None:
        """Warn if a tokenizer can't spell the references, or a policy was trained with another decoding."""
        codec = backbone.codec
        for env in self.arms:
            code = [task.reference for task in env.tasks[:_REFERENCES_CHECKED] if task.reference and task.is_code]
            changed = sum(codec.decode(codec.encode(text)) != text for text in code)
            if changed > len(code) / 2:
                message = "The tokenizer of %s changes %d of %d references of %s, so it can hardly pass."
                log.warning(message, title, changed, len(code), env.title)
        for policy in self.policies:
            theirs = policy.card.decoding
            if keys := [key for key in ("length", "steps", "snap") if getattr(theirs, key) != getattr(decoding, key)]:
                wanted = " ".join(f"decoding.{key}={getattr(theirs, key)}" for key in keys)
                message = "The policy %s was trained with %s, which %s doesn't run with."
                log.warning(message, policy.title, wanted, title)
