"""Train a policy: make its start, and improve that by GRPO. `policy_trainer` picks the trainer for its kind.

trl_grpo.py is imported where it is used, since TRL is slow to import and `check` needs none of it.
"""

import random
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from transformers import PreTrainedConfig, set_seed

from anchordlm.backbones import scratch
from anchordlm.backbones.codec import Codec
from anchordlm.backbones.cost import TRAINED_BYTES, causal_lm_weights, training_bytes_per_token
from anchordlm.backbones.settings import SCRATCH
from anchordlm.core.decoding import Decoding
from anchordlm.core.task import Splits, Task
from anchordlm.policy.base import LanguageModelPolicy, Policy, text_format_of
from anchordlm.policy.loading import find_policy, load_policy, policy_class
from anchordlm.policy.proposals import Proposal
from anchordlm.policy.reviser.policy import ReviserPolicy
from anchordlm.policy.scorer import RULES, ScorerPolicy
from anchordlm.policy.settings import PolicySettings
from anchordlm.rewards.grader import known_answer
from anchordlm.rollouts.engine import RolloutEngine
from anchordlm.rollouts.ranking import ranking, scored
from anchordlm.training.grpo import GrpoRun
from anchordlm.training.loop import StageRun
from anchordlm.training.on_policy_grpo import OnPolicyGrpo, roll_out_proposals
from anchordlm.training.settings import Grpo, WarmStart
from anchordlm.training.validation import Validation
from anchordlm.training.warm_start import warm_start
from anchordlm.utils import distributed
from anchordlm.utils.errors import InputError
from anchordlm.utils.hub import read_model_files
from anchordlm.utils.logging import log

_FITTED_TASKS = 256  # a new network is scaled to this many training tasks, and picks its starting rule on them
EARLY_SAMPLES = 32  # `pilot` times this many of a reviser's samples for one task, and then as many again


class Workload(NamedTuple):
    """The settings and the numbers of tasks that decide how long a policy's training takes."""

    warm_start: WarmStart
    grpo: Grpo
    decoding: Decoding
    train_tasks: int
    validation_tasks: int  # in each validation
    validations: int


class PolicyTimes(NamedTuple):
    """What `pilot` measured by running a trainer's `timed_stages`. Times are in seconds."""

    setup: float = 0.0
    warm_start_step: float = 0.0
    grpo_step: float = 0.0
    proposal: float = 0.0
    proposal_flops: float = 0.0
    invalid_share: float = 0.0  # of the proposals in the timed steps; a group's invalid ones share one rollout


class Trials(Protocol):
    """What `pilot` measured by trying validation tasks with no trained policy."""

    # For one `menu`, and for one rollout: `rollout`, `cached`, `none` or `more_steps`. A reviser's and a composer's
    # trials have only `seconds` and `menu_flops`. They time a task's first `rule`, all its `rules`, and one
    # `early_sample` or `late_sample`, in place of `cached`.
    seconds: dict[str, float]
    solved_share: float  # of the tasks, those where the backbone wrote an answer to take spans from
    menu_flops: float
    choices_of_rules: float  # the mean number of different choices that the fixed rules make on one menu

    def distinct_choices(self, grpo: Grpo, draws: float) -> float:
        """Return the expected number of different choices among this many of GRPO's draws from one menu."""


class Forecast(NamedTuple):
    """The seconds that a trainer expects its stages to take, and what its policy will cost in an evaluation."""

    warm_start: float
    grpo: float  # for one round
    proposal_flops: float
    preparation: float = 0.0  # seconds for each held-out task, of work that all arms share
    menu_choices: float | None = None  # if it picks from a menu, the distinct picks of all arms for one task
    proposal: float = 0.0  # seconds for each of an arm's proposals, if `pilot` didn't time the trainer


@dataclass
class PolicyTrainer(ABC):
    """Checks, starts and trains one class of policy. It is no transformers `Trainer`, but makes one for each stage.

    Each method that makes a policy saves it in a folder.
    """

    settings: PolicySettings

    def check(self, tasks: Sequence[Task], codec: Codec, length: int, backbone: PreTrainedConfig) -> None:
        """Refuse a policy that can't work on these tasks and this backbone. No weights are loaded."""
        settings = self.settings
        if settings.bar_answer and (unanswered := [task for task in tasks if known_answer(task) is None]):
            raise InputError(
                f"policy.bar_answer needs final answers, and task {unanswered[0].task_id} has none. Leave it out."
            )
        policy = policy_class(settings.kind)
        policy.check(settings, tasks, codec, length)
        if settings.start:
            policy.check_fit(find_policy(settings.start), backbone)

    @abstractmethod
    def check_grpo(self, stage: StageRun[Grpo], ignore_devices: bool = False) -> None:
        """Refuse settings of GRPO that this trainer can't follow."""

    def memory(self, codec: Codec, prompt_tokens: int, warm: WarmStart, grpo: Grpo) -> int:
        """Estimate the bytes of GPU memory for the policy and its updates. A small network counts as 0."""
        return 0

    @abstractmethod
    def new_policy(
        self, stage: StageRun[WarmStart], engine: RolloutEngine, tasks: Sequence[Task], decay: float
    ) -> Policy:
        """Make a policy, and run any supervised training. `decay` is AnchorTree's, for `spans: anchortree`."""

    def calibrate(self, policy: Any, engine: RolloutEngine, tasks: Sequence[Task], seed: int) -> None:  # noqa: B027
        """Do anything else that a new policy needs before GRPO."""

    @abstractmethod
    def run_grpo(self, run: GrpoRun) -> None:
        """Train a loaded policy by GRPO."""

    @property
    def timed_stages(self) -> Sequence[str]:
        """The stages that `pilot` times by running their first steps. `forecast` works out the rest."""
        return "warm_start", "grpo"

    def forecast(self, work: Workload, times: PolicyTimes, trials: Trials) -> Forecast:
        """Estimate a run in which every sample is a new proposal, and so needs a new rollout."""
        rollout = trials.seconds["rollout"]
        step = times.grpo_step + times.invalid_share * work.grpo.batch_size * rollout
        validation = work.validation_tasks * work.validations * (times.proposal + rollout)
        return Forecast(times.setup, work.grpo.steps * step + validation, times.proposal_flops)

    def make_start(
        self, stage: StageRun[WarmStart], engine: RolloutEngine, tasks: Sequence[Task], decay: float, destination: Path
    ) -> None:
        """Save the policy that GRPO starts from: a new one, or else `policy.start` set up for this backbone."""
        if self.settings.start:
            policy = _load_for(engine, self.settings.start, trainable=False)
            policy.card = policy.card.model_copy(update={"decoding": engine.decoding, "limits": self.settings.limits})
        else:
            policy = self.new_policy(stage, engine, tasks, decay)
            policy.training_tasks.add(tasks)
            self.calibrate(policy, engine, tasks, stage.seed)
        distributed.on_main(partial(policy.save, destination))

    def train(
        self,
        stage: StageRun[Grpo],
        engine: RolloutEngine,
        splits: Splits,
        validation_tasks: Sequence[Task],
        start: Path,
        destination: Path,
        successes: Path | None = None,
    ) -> None:
        """Run GRPO from the policy in `start`, and save the policy that does best on `validation_tasks`.

        With `successes`, the rollouts that succeed are saved in that folder.
        """
        policy = _load_for_run(engine, splits, start)
        engine = replace(engine, limits=policy.card.limits)
        validation = Validation(stage, engine, policy, validation_tasks)
        self.run_grpo(GrpoRun(stage, engine, policy, splits.train, validation, successes))
        validation.save_best(destination)

    def copy(self, engine: RolloutEngine, splits: Splits, start: Path, destination: Path) -> None:
        """Save the policy in `start` with no further training, as a policy for the engine's backbone."""
        distributed.on_main(partial(_load_for_run(engine, splits, start).save, destination))


def _load_for(engine: RolloutEngine, name: str | Path, trainable: bool) -> Policy:
    policy = load_policy(name, engine.backbone.device, backbone=engine.backbone, trainable=trainable)
    policy.card = policy.card.for_backbone(engine.backbone)
    return policy


def _load_for_run(engine: RolloutEngine, splits: Splits, start: Path) -> Policy:
    policy = _load_for(engine, start, trainable=True)
    policy.training_tasks.add(splits.train)
    policy.training_tasks.add(splits.validation, "validation")
    return policy


def causal_lm_config(settings: PolicySettings, codec: Codec) -> PreTrainedConfig:
    """Return the shape of a policy's causal LM. One from scratch has no tokenizer yet, so the backbone's stands in."""
    if settings.model == SCRATCH:
        return scratch.decoder_config("llama", settings.size, codec.tokenizer)
    return read_model_files(settings.model)[0]


class LanguageModelTrainer(PolicyTrainer):
    """Trains a causal LM: a supervised warm start, and then TRL's GRPO."""

    def run_grpo(self, run: GrpoRun) -> None:
        from anchordlm.training.trl_grpo import run_trl_grpo

        run_trl_grpo(run)

    def check_grpo(self, stage: StageRun[Grpo], ignore_devices: bool = False) -> None:
        grpo = stage.settings
        if grpo.vllm and not find_spec("vllm"):
            raise InputError("grpo.vllm needs vLLM. Install anchordlm's extra `vllm`, or set grpo.vllm=null.")
        if ignore_devices or not grpo.steps:
            return
        from anchordlm.training.trl_grpo import check_triton, grpo_config

        check_triton(stage.device)
        if grpo.trl:
            grpo_config(stage, 1, 1)

    def memory(self, codec: Codec, prompt_tokens: int, warm: WarmStart, grpo: Grpo) -> int:
        settings = self.settings
        config = causal_lm_config(settings, codec)
        tokens = prompt_tokens + text_format_of(settings).token_budget("", 0)
        activations = config.num_hidden_layers * training_bytes_per_token(config)
        rollouts, examples = (stage.batch_size // stage.accumulation for stage in (grpo, warm))
        update = tokens * max(rollouts * activations, examples * (activations + 12 * config.vocab_size))
        return causal_lm_weights(config) * (2 if settings.lora else TRAINED_BYTES) + update

    def new_policy(
        self, stage: StageRun[WarmStart], engine: RolloutEngine, tasks: Sequence[Task], decay: float
    ) -> Policy:
        return warm_start(stage, self.settings, engine, tasks, decay)

    def forecast(self, work: Workload, times: PolicyTimes, trials: Trials) -> Forecast:
        """Add the warm start: its steps, and the rollouts that find the answers and the spans for it to teach."""
        forecast = super().forecast(work, times, trials)
        if self.settings.start:
            return forecast
        warm, unit, tasks = work.warm_start, trials.seconds, work.train_tasks
        seconds = times.setup + warm.steps * times.warm_start_step
        if warm.source == "rollouts":
            tasks = min(tasks, warm.draft_tasks)
            passes = (warm.draft_steps or 0) / (work.decoding.steps or work.decoding.length)
            draft = min(max(1, passes) * unit["none"], max(unit["none"], unit["more_steps"]))
            seconds += tasks * draft * (1 + (warm.draft_samples - 1) * (1 - trials.solved_share))
            tasks = round(tasks * trials.solved_share)
        if warm.steps and not text_format_of(self.settings).learns_answers:
            seconds += min(tasks, warm.search_tasks) * (unit["none"] + warm.search_spans * unit["rollout"])
        return forecast._replace(warm_start=seconds)


class SamplingTrainer(PolicyTrainer):
    """Trains any policy that gives the log-probabilities of its own samples. It has no warm start."""

    def check_grpo(self, stage: StageRun[Grpo], ignore_devices: bool = False) -> None:
        if keys := stage.settings.trl_only_keys:
            raise InputError(f"GRPO for the policy {self.settings.kind} has no grpo.{keys[0]}. Leave it out.")

    def new_policy(
        self, stage: StageRun[WarmStart], engine: RolloutEngine, tasks: Sequence[Task], decay: float
    ) -> Policy:
        set_seed(stage.seed)
        return policy_class(self.settings.kind).new(self.settings, engine.backbone, engine.decoding)

    def run_grpo(self, run: GrpoRun) -> None:
        run.validation.train_with(OnPolicyGrpo(run))

    def best_rule(
        self, engine: RolloutEngine, tasks: Sequence[Task], proposals: Mapping[str, Sequence[Proposal]], seed: int
    ) -> str:
        """Return the fixed rule whose proposals for these training tasks earn the highest reward."""
        rules = {}
        for rule, own in proposals.items():
            _, _, grades = roll_out_proposals(engine, tasks, own, (seed, "rules"))
            rules[rule] = scored(reward=[grade.reward for grade in grades])
        best, kind = max(rules, key=lambda rule: ranking("reward")(rules[rule])), self.settings.kind
        reward = "unknown" if rules[best]["reward"] is None else f"{rules[best]['reward']:.3f}"
        log.info("The %s starts from the rule %s, whose reward on training tasks is %s.", kind, best, reward)
        return best


class ReviserTrainer(SamplingTrainer):
    """Trains a reviser, which starts from the best fixed rule."""

    def memory(self, codec: Codec, prompt_tokens: int, warm: WarmStart, grpo: Grpo) -> int:
        return _frozen_model_bytes(self.settings)

    def calibrate(self, policy: ReviserPolicy, engine: RolloutEngine, tasks: Sequence[Task], seed: int) -> None:
        tasks = random.Random(seed).sample(tasks, min(len(tasks), _FITTED_TASKS))
        menus = policy.drafts(engine.context, tasks).menus.values()
        if all(len(menu.edits) == 1 for menu in menus):
            raise InputError(
                f"None of the drafts of {len(tasks)} training tasks has an edit to choose, so a reviser has nothing "
                "to learn. A draft that passes its examples is kept. Give it drafts that fail them."
            )
        if all(menu.is_of_sound_draft for menu in menus):
            log.warning("No training draft fails an example or lint, so GRPO will seldom edit one. Add examples.")
        policy.network.scale_to([menu.features for menu in menus])
        rules = policy.rule_proposers(engine.context, tasks)
        proposals = {rule: distributed.share_out(proposer, tasks) for rule, proposer in rules.items()}
        policy.follow(self.best_rule(engine, tasks, proposals, seed))

    @property
    def timed_stages(self) -> Sequence[str]:
        """None. Its trainer builds the menus of all training tasks before the first step."""
        return ()

    def forecast(self, work: Workload, times: PolicyTimes, trials: Trials) -> Forecast:
        """Estimate a run whose first menus are built once. A task's later samples repeat more of its earlier ones."""
        grpo, unit, train = work.grpo, trials.seconds, work.train_tasks
        fitted = 0 if self.settings.start else min(train, _FITTED_TASKS)
        drawn, samples = min(train, grpo.steps * grpo.batch_size // grpo.group_size), grpo.steps * grpo.batch_size
        early = min(samples, drawn * EARLY_SAMPLES)
        sampling = early * unit["early_sample"] + (samples - early) * unit["late_sample"]
        validation = work.validation_tasks * (unit["menu"] + min(work.validations * unit["rule"], unit["rules"]))
        return Forecast(
            warm_start=fitted * (unit["menu"] + unit["rules"]),
            grpo=drawn * (1 - fitted / train) * unit["menu"] + sampling + validation,
            proposal_flops=trials.menu_flops,
            preparation=unit["menu"],
            proposal=unit["rule"] - unit["rollout"],  # an arm adds a rollout, and these proposals bring their own
        )


def _frozen_model_bytes(settings: PolicySettings) -> int:
    return 0 if settings.model == SCRATCH else 2 * causal_lm_weights(read_model_files(settings.model)[0])


class ScorerTrainer(SamplingTrainer):
    """Trains a scorer. It starts from the best fixed rule, and its causal LM is trained only if that has an adapter."""

    def memory(self, codec: Codec, prompt_tokens: int, warm: WarmStart, grpo: Grpo) -> int:
        return _frozen_model_bytes(self.settings)

    def new_policy(
        self, stage: StageRun[WarmStart], engine: RolloutEngine, tasks: Sequence[Task], decay: float
    ) -> Policy:
        if self.settings.lora:
            return ScorerPolicy.around(warm_start(stage, self.settings, engine, tasks, decay))
        return ScorerPolicy.new(self.settings, engine.backbone, engine.decoding)

    def calibrate(self, policy: ScorerPolicy, engine: RolloutEngine, tasks: Sequence[Task], seed: int) -> None:
        """Give the policy a network that follows the fixed rule with the highest reward on training tasks."""
        tasks = random.Random(seed).sample(tasks, min(len(tasks), _FITTED_TASKS))
        menus = list(policy.cached_menus(engine.context, tasks).values())
        if all(len(menu.choices) == 1 for menu in menus):
            raise InputError(
                f"The menus of {len(menus)} training tasks hold only one choice each, so a scorer has nothing to "
                "learn. Add a source to policy.scorer.menu, such as `tokens`, or name a policy.model for `guesses`."
            )
        set_seed(seed)
        policy.network = policy.new_network(menus)
        proposals = {rule: [policy.choose(menu, rule) for menu in menus] for rule in RULES}
        policy.network.start.fill_(RULES.index(self.best_rule(engine, tasks, proposals, seed)))

    @property
    def timed_stages(self) -> Sequence[str]:
        """Only an adapter's warm start. GRPO's first steps would mislead, since later ones find rollouts cached."""
        return ("warm_start",) if self.settings.lora else ()

    def forecast(self, work: Workload, times: PolicyTimes, trials: Trials) -> Forecast:
        """Estimate a run whose menus are built once. Unless decoding is random, so is each choice's rollout."""
        grpo, unit, rules, train = work.grpo, trials.seconds, trials.choices_of_rules, work.train_tasks
        groups, fitted = grpo.steps * grpo.batch_size // grpo.group_size, min(train, _FITTED_TASKS)
        drawn = min(train, groups)
        if work.decoding.is_random:
            rollouts = groups * trials.distinct_choices(grpo, grpo.group_size)
            rollouts += work.validation_tasks * work.validations
        else:
            rollouts = drawn * trials.distinct_choices(grpo, grpo.group_size * groups / max(1, drawn))
            rollouts -= drawn * fitted / train * min(rules, rollouts / max(1, drawn))  # the fixed rules made these
            rollouts += work.validation_tasks * min(work.validations, rules)
        menus, samples = drawn * (1 - fitted / train) + work.validation_tasks, grpo.steps * grpo.batch_size
        guesser = times.setup + work.warm_start.steps * times.warm_start_step
        return Forecast(
            warm_start=guesser + fitted * (unit["menu"] + rules * unit["rollout"]),
            grpo=menus * unit["menu"] + rollouts * unit["rollout"] + samples * unit["cached"],
            proposal_flops=trials.menu_flops,
            preparation=unit["menu"],
            menu_choices=rules,
        )


def policy_trainer(settings: PolicySettings) -> PolicyTrainer:
    """Return the trainer for a policy's resolved settings."""
    policy = policy_class(settings.kind)
    if policy is LanguageModelPolicy:
        return LanguageModelTrainer(settings)
    if policy is ReviserPolicy:
        return ReviserTrainer(settings)
    return ScorerTrainer(settings) if issubclass(policy, ScorerPolicy) else SamplingTrainer(settings)
