"""The cells of a comparison, worked out before any weights load.

A cell's file is named by a digest of all that its rollouts depend on. So a changed recipe finds every cell that still
holds, and can't be given one that doesn't.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from anchordlm.backbones.description import Description, describe
from anchordlm.backbones.loading import check_options
from anchordlm.causal_lm.local import CausalCodec
from anchordlm.core.decoding import Decoding
from anchordlm.core.fingerprint import fingerprint
from anchordlm.core.limits import AnchorLimits
from anchordlm.core.task import Splits, Task
from anchordlm.envs.loading import load_env
from anchordlm.evaluation.arms import obstacle, sample
from anchordlm.policy.policy import PolicyCard, read_policy_card
from anchordlm.recipes.comparison import POLICY_ARMS, Comparison, Entry, Env, PolicyEntry
from anchordlm.rewards.grader import Grader
from anchordlm.utils import digests, distributed
from anchordlm.utils.devices import pick_device, pick_dtype
from anchordlm.utils.errors import InputError
from anchordlm.utils.hub import model_digest, reading
from anchordlm.utils.logging import log
from anchordlm.utils.validation import validate
from anchordlm.workflows.preflight import check_tasks, naming

_SAMPLING = {"length", "temperature", "top_p"}  # all that a baseline reads of the decoding
_DRAWN = ("oracle", "shuffled", "random_position", "fixed")  # arms that depend on the seed even where denoising doesn't
_LOOKED_AT = 50
_SPLIT_FINER = 3  # another tokenizer may make this many times the tokens of a policy's span


@dataclass(frozen=True, eq=False)
class EnvSpec:
    title: str
    splits: Splits
    tasks: Sequence[Task]
    digest: str  # of the whole held-out split, so that more of its tasks can be added
    choosing_digest: str  # of the tasks that `fixed` chooses with
    is_whole: bool


@dataclass(frozen=True, eq=False)
class PolicySpec:
    """A trained policy."""

    title: str
    folder: Path
    card: PolicyCard
    digest: str


@dataclass(frozen=True)
class Cell:
    """A row of the table. It has a file for each seed that makes a difference."""

    env: EnvSpec
    sweep: dict[str, Any]
    decoding: Decoding
    arm: str
    policy: PolicySpec | None

    @property
    def setting(self) -> str:
        return ", ".join(f"{key}={'null' if value is None else value}" for key, value in self.sweep.items())


@dataclass
class ModelSpec:
    """A backbone or a baseline, with its cells, and why any others can't be run."""

    entry: Entry
    identity: Any = None
    template: str = ""
    longest: int = 0  # prompt and response, in a baseline's tokens
    cells: list[Cell] = field(default_factory=list)
    errors: list[Exception] = field(default_factory=list)


class Plan:
    def __init__(self, recipe: Comparison, grader: Grader) -> None:
        self.recipe, self.device = recipe, pick_device(recipe.device)
        self.rewards = [
            (reward.name, reward.weight, ":" in named.name and digests.of_code(reward.function))
            for named, reward in zip(recipe.rewards, grader.rewards, strict=True)
        ]
        self.policies = list(map(_policy_spec, recipe.policies))
        self.envs = list(map(self._env_spec, recipe.all_envs))
        self.arms = {env: list(self._arms(env)) for env in self.envs}
        self.models = list(map(self._model_spec, recipe.backbones))
        titles = [env.title for env in self.envs]
        if unused := {env for entry in recipe.backbones for each in entry.published for env in each.scores} - {*titles}:
            log.warning(
                "There are published scores for %s, but the envs are %s.", ", ".join(sorted(unused)), ", ".join(titles)
            )

    def file(self, spec: ModelSpec, cell: Cell, seed: int) -> str:
        arm, held, is_diffusion = cell.arm, self.recipe.evaluation, spec.entry.engine == "diffusion"
        writes_alone = arm == "policy_alone" or not is_diffusion
        is_random = bool(cell.decoding.temperature) if writes_alone else cell.decoding.is_random or arm in _DRAWN
        parts = [
            pick_dtype(self.device, spec.entry.dtype) if arm == "policy_alone" else spec.identity,
            (cell.env.digest, held.split, self.rewards),
            sorted(
                cell.decoding.model_dump(include=_SAMPLING if writes_alone else None, exclude_defaults=True).items()
            ),
            seed if is_random else None,
            cell.policy.digest if cell.policy and (arm in POLICY_ARMS or arm == "fixed") else None,
            self.limits(spec, cell).model_dump(exclude_defaults=True)
            if arm not in ("none", "none_full", "policy_alone")
            else None,
            held.tasks if arm in ("shuffled", "none_matched") else None,  # these two look at all the tasks at once
            (held.fixed_candidates, held.fixed_tasks, cell.env.choosing_digest) if arm == "fixed" else None,
        ]
        return f"{arm}-{digests.digest(parts)}.jsonl"

    def limits(self, spec: ModelSpec, cell: Cell) -> AnchorLimits:
        """A policy's limit is in its own backbone's tokens. The oracle has the recipe's, or the first policy's."""
        if cell.policy is None:
            stated = "anchors" in self.recipe.model_fields_set or not self.policies
            return self.recipe.anchors if stated else self.policies[0].card.limits
        limits, is_own = cell.policy.card.limits, spec.entry.model == cell.policy.card.backbone
        return (
            limits
            if is_own or cell.arm == "fixed"
            else limits.model_copy(update={"max_tokens": _SPLIT_FINER * limits.max_tokens})
        )

    def _env_spec(self, env: Env) -> EnvSpec:
        try:
            splits = load_env(**env.model_dump(exclude={"label", "sweeps"}))
        except InputError as error:
            raise InputError(f"The env {env.title}: {error}".replace("env.data", "envs.N.data")) from None
        held = self.recipe.evaluation
        if not (tasks := sample(getattr(splits, held.split), held.tasks)):
            raise InputError(f"The env {env.title} has no {held.split} tasks. Add some, or change evaluation.split.")
        if untested := [task for task in tasks if not task.is_graded]:
            raise InputError(f"Task {untested[0].task_id} has no tests and no answer, so anything would pass.")
        choosing = fingerprint([*splits.train, *splits.validation]) if "fixed" in self.recipe.all_arms else ""
        whole = getattr(splits, held.split)
        return EnvSpec(env.title, splits, tasks, fingerprint(whole), choosing, len(tasks) == len(whole))

    def _arms(self, env: EnvSpec) -> Iterator[tuple[str, PolicySpec | None]]:
        for arm in self.recipe.all_arms:
            for policy in self.policies if self.policies and (arm in POLICY_ARMS or arm == "fixed") else [None]:
                base, guesses = (policy.card.base_model, policy.card.guesses) if policy else (None, 0)
                if arm == "guess_alone" and not guesses and self.recipe.arms is None:
                    continue
                reason = obstacle(arm, env.splits, env.tasks, base, guesses)
                if policy and arm == "warm_start" and not policy.folder.with_name(arm).is_dir():
                    reason = f"{policy.folder} has no warm_start beside it"
                if reason:
                    log.warning("On %s the %s arm is left out, because %s.", env.title, arm, reason)
                else:
                    yield arm, policy

    def _model_spec(self, entry: Entry) -> ModelSpec:
        spec = ModelSpec(entry)
        try:
            with reading(f"the config and tokenizer of '{entry.model}'"):
                reader = self._read(spec)
            base = entry.decoding.over(
                self.recipe.decoding.over(reader.decoding if isinstance(reader, Description) else Decoding())
            )
        except InputError as error:
            spec.errors.append(error)
            return spec
        known = Decoding.model_fields if entry.engine == "diffusion" else _SAMPLING
        sweeps = [
            {key: value for key, value in change.items() if key in known and value != getattr(base, key)}
            for change in self.recipe.changes()
        ]
        if isinstance(reader, Description):
            self._caution(entry.title, reader, base)
        for env in self.envs:
            for sweep in {str(each): each for each in sweeps}.values():
                try:
                    decoding = validate(Decoding, base.model_dump() | sweep)
                    self._check(spec, reader, env, decoding)
                except InputError as error:
                    spec.errors.append(InputError(f"On {env.title}{f' with {sweep}' * bool(sweep)}: {error}"))
                    if not sweep:  # the others would have nothing to be tested against
                        break
                    continue
                wanted = ["none", *(self.recipe.sweep_arms if sweep else self.recipe.all_arms)]
                arms = self.arms[env] if entry.engine == "diffusion" else [("none", None)]
                spec.cells += [Cell(env, sweep, decoding, arm, policy) for arm, policy in arms if arm in wanted]
        return spec

    def _caution(self, title: str, found: Description, decoding: Decoding) -> None:
        """Of what would make a row measure something else than it seems to."""
        for env in self.envs:
            code = [task.reference for task in env.tasks[:_LOOKED_AT] if task.reference and task.is_code]
            if (lost := sum(found.codec.decode(found.codec.encode(text)) != text for text in code)) > len(code) / 2:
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

    def _read(self, spec: ModelSpec) -> Description | CausalCodec | None:
        entry = spec.entry
        if entry.endpoint:
            spec.identity = (entry.model, entry.endpoint.url, entry.endpoint.body, entry.chat)
            spec.template = "<prompt>" if entry.chat is False else "the server's own"
            return None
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
        else:
            reader = CausalCodec(entry.model, entry.chat)
            tokenizer, weights, traits = reader.tokenizer, [entry.model], {}
        spec.template = "<prompt>"
        if tokenizer.chat_template:
            turn = [{"role": "user", "content": spec.template}]
            spec.template = tokenizer.apply_chat_template(
                turn, add_generation_prompt=True, enable_thinking=False, tokenize=False
            )
        models = [model_digest(name) for name in weights if name]
        spec.identity = (
            entry.engine,
            models,
            traits,
            tokenizer.chat_template,
            entry.quantize,
            pick_dtype(self.device, entry.dtype),
        )
        return reader

    def _check(
        self, spec: ModelSpec, reader: Description | CausalCodec | None, env: EnvSpec, decoding: Decoding
    ) -> None:
        if isinstance(reader, Description):
            check_tasks(env.tasks, reader, decoding)
        for task in env.tasks if isinstance(reader, CausalCodec) else ():
            assert isinstance(reader, CausalCodec)
            with naming(task):
                size = len(reader.encode(task.hole or task.statement, decoding.length)) + decoding.length
            spec.longest = max(spec.longest, size)


def _policy_spec(entry: PolicyEntry) -> PolicySpec:
    """A run's folder stands for its policy."""
    folder = Path(entry.folder)
    folder = folder / "policy" if (folder / "policy").is_dir() else folder
    card, start = read_policy_card(folder), folder.with_name("warm_start")
    digest = model_digest(folder) + (model_digest(start) if start.is_dir() else "")
    return PolicySpec(entry.title, folder, card, digest)
