"""The cells of a comparison, worked out before any weights load.

A cell's file is named by a digest of all that its rollouts depend on. So a changed recipe finds every cell that still
holds, and can't be given one that doesn't. What one process can't read, all go without.
"""

from collections.abc import Collection
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from anchordlm.backbones.description import Description, describe
from anchordlm.backbones.loading import check_options
from anchordlm.causal_lm.loading import causal_lm_dtype
from anchordlm.causal_lm.local import CausalCodec
from anchordlm.core.decoding import LEFT_TO_RIGHT_KEYS, Decoding
from anchordlm.core.fingerprint import fingerprint, rollout_fingerprint
from anchordlm.core.limits import AnchorLimits
from anchordlm.core.task import Splits, naming
from anchordlm.denoising.sampler import check_decoding
from anchordlm.envs.loading import load_env
from anchordlm.evaluation.arm import Arm
from anchordlm.evaluation.arms import ARMS, Templated, find_arms
from anchordlm.evaluation.settings import Entry
from anchordlm.evaluation.specs import Cell, EnvSpec, ModelSpec, PolicySpec, prompt_template, runnable_arms
from anchordlm.evaluation.tuned_arms import MatchedCompute, Untrained
from anchordlm.policy.card import portable, read_policy_card
from anchordlm.policy.locating import find_policy
from anchordlm.policy.sources import source_identity
from anchordlm.policy.training_tasks import TrainingTasks
from anchordlm.recipes.comparison import Comparison, Env, PolicyEntry
from anchordlm.rewards.grader import Grader
from anchordlm.utils import digests, distributed
from anchordlm.utils.devices import pick_device, pick_dtype
from anchordlm.utils.errors import ContextError, InputError
from anchordlm.utils.hub import model_digest, model_digests, reading
from anchordlm.utils.logging import log
from anchordlm.utils.plugins import code_of
from anchordlm.utils.validation import validate
from anchordlm.workflows.held_out import left_out_for
from anchordlm.workflows.preflight import check_same_tasks, check_task, check_templates
from anchordlm.workflows.reward_names import RewardNames
from anchordlm.workflows.run_identity import family_code

_LOOKED_AT = 50
_MOST_TOO_LONG = 0.1  # of an env's tasks
_SPLIT_FINER = 3  # another tokenizer may make this many times the tokens of a policy's span


class Plan:
    def __init__(
        self,
        recipe: Comparison,
        grader: Grader,
        folder: Path = Path(),
        left_out: Collection[str] = (),
        first_rewards: RewardNames | None = None,
    ) -> None:
        """The arms in `left_out` run only if the recipe names them."""
        self.recipe, self.grader, self.device, self.folder = recipe, grader, pick_device(recipe.device), folder
        self.arms = find_arms([arm for arm in recipe.all_arms if recipe.arms or arm not in left_out], recipe.templates)
        self.sweep_arms = find_arms(recipe.sweep_arms)
        self.first_rewards = first_rewards or RewardNames.of(grader)
        # Of each env: its whole held-out split, so that more of its tasks can be added, and what arms are tuned on.
        self.env_digests: dict[EnvSpec, tuple[str, str]] = {}
        self.policy_digests: dict[PolicySpec, str] = {}
        self.policies = distributed.on_each(lambda: list(map(self._policy_spec, recipe.policies)))
        distributed.check_same(list(self.policy_digests.values()), "policies")
        # The oracle has the recipe's limits, or the first policy's.
        is_stated = "anchors" in recipe.model_fields_set or not self.policies
        self.oracle_limits = recipe.anchors if is_stated else self.policies[0].card.limits
        self.envs = [self._env_spec(*point) for env in recipe.envs for point in env.points()]
        self.runnable = {
            env: list(runnable_arms(self.arms, env, self.policies, recipe.arms is not None)) for env in self.envs
        }
        self.lengths: list[int] = []  # of the diffusion backbones' responses
        diffusion_first = sorted(recipe.backbones, key=lambda entry: entry.engine != "diffusion")
        self.models = sorted(
            map(self._model_spec, diffusion_first), key=lambda spec: recipe.backbones.index(spec.entry)
        )
        titles = [env.title for env in self.envs]
        if unused := {env for entry in recipe.backbones for paper in entry.published for env in paper.scores} - {
            *titles
        }:
            log.warning(
                "There are published scores for %s, but the envs are %s.", ", ".join(sorted(unused)), ", ".join(titles)
            )

    def _path(self, entry: Entry, identity: Any, adds_space: bool, cell: Cell, seed: int) -> Path:
        arm, held_out = cell.arm, self.recipe.evaluation
        writes_alone = not arm.uses_backbone or entry.engine != "diffusion"
        is_random = bool(cell.decoding.temperature) if writes_alone else cell.decoding.is_random or arm.is_random
        decoding = cell.decoding.model_dump(include=LEFT_TO_RIGHT_KEYS if writes_alone else None, exclude_defaults=True)
        policy = cell.policy if arm.needs_policy or arm.is_tuned else None
        tasks, tuning_tasks = self.env_digests[cell.env]
        parts = [
            identity if arm.uses_backbone else identity[-1],  # the dtype
            (tasks, held_out.split, list(map(tuple, self.first_rewards.parts))),
            sorted(decoding.items()),
            seed if is_random else None,
            self.policy_digests[policy] if policy else None,
            cell.limits.model_dump(exclude_defaults=True) if arm.pins_anchors else None,
            held_out.tasks if arm.sees_all_tasks else None,
            (held_out.fixed_candidates, held_out.fixed_tasks, tuning_tasks) if arm.is_tuned else None,
            *_code_of(arm, cell.env),
            *([sorted(cell.env.left_out)] if arm.sees_all_tasks and cell.env.left_out else []),
            # An earlier release decoded such a tokenizer's holes without their first space.
            *(["spaced"] if adds_space and cell.env.tasks[0].hole else []),
        ]
        return self.folder / "cells" / f"{arm.name}-{digests.digest(parts)}.jsonl"

    def _limits(self, entry: Entry, arm: type[Arm], policy: PolicySpec | None) -> AnchorLimits:
        """A policy's limit is in its own backbone's tokens. An arm with its compute or its menu has the same."""
        if policy is None:
            return self.oracle_limits
        limits = policy.card.limits
        if entry.model == policy.card.backbone or (arm.is_tuned and not issubclass(arm, MatchedCompute | Untrained)):
            return limits
        return limits.model_copy(update={"max_tokens": _SPLIT_FINER * limits.max_tokens})

    def _policy_spec(self, entry: PolicyEntry) -> PolicySpec:
        folder = find_policy(entry.folder)
        card = read_policy_card(folder)
        card.check_base_model()
        if entry.backbone:
            card = card.model_copy(update={"backbone": portable(entry.backbone)})
        elif any(card.is_for(backbone.model) for backbone in self.recipe.backbones):
            card.check_backbone(f"policies.{self.recipe.policies.index(entry)}.backbone (the equal of --backbone)")
        policy = PolicySpec(entry.title, folder, card)
        self.policy_digests[policy] = "".join(
            model_digest(path) for path in (folder, policy.warm_start) if path.is_dir()
        )
        if ":" in (policy.card.policy_kind or ""):
            self.policy_digests[policy] += code_of(policy.card.kind)
        for source in policy.card.scorer.menu if policy.card.scorer else ():
            if ":" in source.name:
                self.policy_digests[policy] += source_identity(source)
        return policy

    def _env_spec(self, settings: Env, sweep: dict[str, Any] | None) -> EnvSpec:
        try:
            splits = distributed.on_each(lambda: load_env(**settings.model_dump(exclude={"label", "sweeps"})))
            check_same_tasks(splits.all)
        except InputError as error:
            raise InputError(f"The env {settings.title}: {error}".replace("env.data", "envs.N.data")) from None
        env = EnvSpec(settings.title, splits, self.recipe.evaluation, sweep, self._learned(settings.title, splits))
        if not env.tasks:
            raise InputError(
                f"The env {env.title} has no {env.settings.split} tasks. Add some, or change evaluation.split."
            )
        self.grader.check_tasks(env.tasks)
        tuning = [*splits.train, *splits.validation] if any(arm.is_tuned for arm in self.arms) else []
        is_ours = self.first_rewards.are_ours and all(
            digests.is_ours(task.verifier) for task in tuning if task.verifier
        )
        of_tuning = rollout_fingerprint if is_ours else partial(fingerprint, with_imports=False)
        self.env_digests[env] = rollout_fingerprint(env.whole_split), of_tuning(tuning)
        return env

    def _learned(self, title: str, splits: Splits) -> frozenset[str]:
        """The held-out tasks that are left out, because a policy or a backbone has learned from them."""
        split, overlap = self.recipe.evaluation.split, self.recipe.evaluation.overlap
        left_out: set[str] = set()
        for policy in self.policies:
            left_out |= TrainingTasks.load(policy.folder).left_out(splits, split, overlap, policy.title, title)
        for entry in self.recipe.backbones:
            if not entry.endpoint:
                left_out |= distributed.on_each(partial(left_out_for, entry, splits, self.recipe.evaluation, title))
        return frozenset(left_out)

    def _model_spec(self, entry: Entry) -> ModelSpec:
        spec = ModelSpec(entry)
        try:
            with reading(f"the config and tokenizer of '{entry.model}'"):
                reader, identity = distributed.on_each(partial(self._read, spec))
            distributed.check_same(digests.digest([identity]), f"versions or dtypes of '{entry.model}'")
            # A baseline may write as much as any backbone does.
            its_own = Decoding(length=max(self.lengths)) if self.lengths else Decoding()
            its_own = reader.decoding if isinstance(reader, Description) else its_own
            base = entry.decoding.over(self.recipe.decoding.over(its_own))
        except InputError as error:
            spec.errors.append(error)
            return spec
        spec.journal = self.folder / "cells" / f"memo-{digests.digest([identity])}"
        path = partial(self._path, entry, identity, isinstance(reader, Description) and reader.codec.adds_space)
        known = Decoding.model_fields if entry.engine == "diffusion" else LEFT_TO_RIGHT_KEYS
        sweeps = [
            {key: value for key, value in change.items() if key in known and value != getattr(base, key)}
            for change in self.recipe.changes()
        ]
        if isinstance(reader, Description):
            self.lengths.append(base.length)
            self._caution(entry.title, reader, base)
        elif "length" not in entry.decoding.model_fields_set | self.recipe.decoding.model_fields_set:
            log.warning("%s may write %d tokens. Set decoding.length for another limit.", entry.title, base.length)
        for env in self.envs:
            for sweep in {str(changes): changes for changes in sweeps}.values():
                try:
                    decoding = validate(Decoding, base.model_dump() | sweep)
                    too_long = self._check(spec, reader, env, decoding)
                except InputError as error:
                    spec.errors.append(InputError(f"On {env.title}{f' with {sweep}' * bool(sweep)}: {error}"))
                    if not sweep:  # the others would have nothing to be tested against
                        break
                    continue
                spec.cells += [
                    Cell(env, arm, policy, decoding, self._limits(entry, arm, policy), path, sweep, too_long)
                    for arm, policy in self.runnable[env]
                    if (entry.engine == "diffusion" or arm.name == "none") and (not sweep or arm in self.sweep_arms)
                ]
        return spec

    def _caution(self, title: str, checkpoint: Description, decoding: Decoding) -> None:
        """Of what would make a row measure something else than it seems to."""
        for env in self.envs:
            code = [task.reference for task in env.tasks[:_LOOKED_AT] if task.reference and task.is_code]
            if (lost := sum(checkpoint.codec.decode(checkpoint.codec.encode(text)) != text for text in code)) > len(
                code
            ) / 2:
                log.warning(
                    "The tokenizer of %s changes %d of %d references of %s, so it can hardly pass.",
                    title,
                    lost,
                    len(code),
                    env.title,
                )
        for policy in self.policies:
            theirs = policy.card.decoding
            if keys := [key for key in ("length", "steps", "snap") if getattr(theirs, key) != getattr(decoding, key)]:
                wanted = " ".join(f"decoding.{key}={getattr(theirs, key)}" for key in keys)
                log.warning(
                    "The policy %s was trained with %s, which %s doesn't run with.", policy.title, wanted, title
                )

    def _read(self, spec: ModelSpec) -> tuple[Description | CausalCodec | None, Any]:
        """What lays out the model's prompts, and what identifies its outputs."""
        entry = spec.entry
        if entry.endpoint:
            spec.template = "<prompt>" if entry.chat is False else "the server's own"
            return None, (entry.model, entry.endpoint.url, entry.endpoint.body, entry.chat)
        if entry.engine == "vllm" and not find_spec("vllm"):
            raise InputError("The engine vllm needs vLLM. Install anchordlm's extra `vllm`, or use transformers.")
        if entry.engine == "vllm" and distributed.size() > 1:
            raise InputError(
                "The engine vllm runs in one process. Run its cells without torchrun, into the same folder."
            )
        reader: Description | CausalCodec
        if entry.engine == "diffusion":
            reader = describe(entry.model, entry.family, entry.adapter, entry.chat)
            check_options(reader, entry.quantize, entry.compile, entry.cuda_graphs)
            tokenizer, weights, traits = reader.codec.tokenizer, [reader.weights, reader.adapter], reader.traits
            dtype = pick_dtype(self.device, entry.dtype, reader.config)
        else:
            reader = CausalCodec(entry.model, entry.chat)
            tokenizer, weights, traits = reader.tokenizer, [entry.model], {}
            dtype = causal_lm_dtype(entry.model, self.device, entry.dtype)
        spec.template, models = prompt_template(tokenizer), model_digests(*weights)
        models += family_code(entry.family)
        return reader, (entry.engine, models, traits, tokenizer.chat_template, entry.quantize, dtype)

    def _check(
        self, spec: ModelSpec, reader: Description | CausalCodec | None, env: EnvSpec, decoding: Decoding
    ) -> frozenset[str]:
        """Returns the tasks that the context can't hold. If they are many, a score would mislead, so it raises."""
        too_long: list[str] = []
        if isinstance(reader, Description):
            check_decoding(decoding, reader.codec, reader.family is not None)
        for task in env.tasks:
            with naming(task):
                try:
                    if isinstance(reader, CausalCodec):
                        size = len(reader.encode(task.shown, decoding.length)) + decoding.length
                        spec.longest = max(spec.longest, size)
                    elif reader:
                        check_task(task, reader.codec, decoding)
                except ContextError:
                    too_long.append(task.task_id)
                    if len(too_long) > _MOST_TOO_LONG * len(env.tasks):
                        raise
        if isinstance(reader, Description):
            held = [task for task in env.tasks if task.task_id not in too_long]
            check_templates(self.recipe.templates, held, reader.codec, decoding)
        if too_long:
            names = ", ".join(too_long)
            log.warning(
                "These tasks of %s don't fit the context of %s, and fail: %s.", env.title, spec.entry.title, names
            )
        return frozenset(too_long)


def _code_of(arm: type[Arm], env: EnvSpec) -> list[Any]:
    """What an arm is, unless its name says so. A user's own may read anything of a task."""
    if issubclass(arm, Templated):
        return [arm.template]
    return [] if arm.name in ARMS else [digests.of_code(arm), env.fingerprint]
