"""The stages of a run, and their order. A stage is plain data here, and `workflows.runner` carries it out.

Every path is relative to the run folder. A stage is finished once its output exists, which is how a run resumes.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from anchordlm.recipes.schema import Alongside, Recipe
from anchordlm.training.settings import Finetune, Grpo, Reinforce, StageSettings, WarmStart
from anchordlm.utils.digests import derive_seed
from anchordlm.utils.storage import BEFORE_RL, MEASURES

BACKBONE, WARM_START, POLICY, ROUNDS = map(Path, ("backbone", "warm_start", "policy", "rounds"))


@dataclass(frozen=True, kw_only=True)
class Stage:
    output: Path | None = None  # a stage with no file of its own always runs
    skip_if_exists: Path | None = None  # a later stage's output, which makes this stage needless
    backbone: Path | None = None  # the trained backbone that it works with, or None for the recipe's own


@dataclass(frozen=True, kw_only=True)
class TrainingStage(Stage):
    name: ClassVar[str]  # of its section in the recipe, its checkpoints and its lines in metrics.jsonl
    learns_from_rewards: ClassVar[bool] = False

    output: Path
    settings: StageSettings
    seed: int
    round: int = 0  # of `alongside`, counted from 1

    @property
    def folder(self) -> Path:
        """The folder that holds its checkpoints and metrics."""
        return ROUNDS / str(self.round) if self.round else Path()


@dataclass(frozen=True, kw_only=True)
class FinetuneStage(TrainingStage):
    name = "finetune"

    settings: Finetune
    rollout_share: float = 0.0  # of its examples that are successful rollouts of this round's GRPO
    rows_seen: int = 0  # in earlier rounds; a streamed corpus goes on after them


@dataclass(frozen=True, kw_only=True)
class ReinforceStage(TrainingStage):
    name, learns_from_rewards = "reinforce", True

    settings: Reinforce


@dataclass(frozen=True, kw_only=True)
class WarmStartStage(TrainingStage):
    name = "warm_start"

    settings: WarmStart


@dataclass(frozen=True, kw_only=True)
class GrpoStage(TrainingStage):
    name, learns_from_rewards = "grpo", True

    settings: Grpo
    policy: Path  # that it starts from


@dataclass(frozen=True, kw_only=True)
class CopyPolicy(Stage):
    """Save a policy, with no more training, as the run's final one, for the run's final backbone."""

    output: Path
    policy: Path


@dataclass(frozen=True, kw_only=True)
class MeasureBackbone(Stage):
    output: Path


@dataclass(frozen=True, kw_only=True)
class MeasureRound(Stage):
    """Add a point to the progress of `alongside`, measured on validation tasks."""

    round: int
    after: str  # start, policy or backbone
    policy: Path
    tasks: int

    @property
    def has_new_backbone(self) -> bool:
        return self.after != "policy"


def backbone_stages(recipe: Recipe) -> list[Stage]:
    """Return the stages that train the backbone. Where RL follows finetuning, the backbone between them is kept."""
    finetune, reinforce, seed = recipe.finetune, recipe.reinforce, recipe.seed
    if not reinforce:
        return [FinetuneStage(settings=finetune, seed=seed, output=BACKBONE)] if finetune else []
    stages: list[Stage] = []
    start = None
    if finetune and (finetune.steps or finetune.denoiser_layers):
        start = BEFORE_RL / BACKBONE
        stages.append(FinetuneStage(settings=finetune, seed=seed, output=start, skip_if_exists=BACKBONE))
    if recipe.measures:
        stages.append(MeasureBackbone(backbone=start, output=Path(BEFORE_RL, MEASURES), skip_if_exists=BACKBONE))
    return [*stages, ReinforceStage(settings=reinforce, seed=seed, backbone=start, output=BACKBONE)]


def training_stages(recipe: Recipe) -> list[Stage]:
    """Return every stage up to the finished policy. A backbone that gets no steps is used as it is."""
    if recipe.alongside and recipe.finetune:
        return _alternating_stages(recipe, recipe.alongside, recipe.finetune)
    stages = backbone_stages(recipe) if any(tuning.steps for tuning in recipe.tunings.values()) else []
    backbone, seed = BACKBONE if stages else None, recipe.seed
    stages.append(WarmStartStage(settings=recipe.warm_start, seed=seed, backbone=backbone, output=WARM_START))
    if recipe.grpo.steps:
        stages.append(GrpoStage(settings=recipe.grpo, seed=seed, backbone=backbone, policy=WARM_START, output=POLICY))
    else:
        stages.append(CopyPolicy(backbone=backbone, policy=WARM_START, output=POLICY))
    return stages


def _alternating_stages(recipe: Recipe, alongside: Alongside, finetune: Finetune) -> list[Stage]:
    """Return the stages of `alongside`, where each round trains the policy and then the backbone."""
    last_update = alongside.rounds if alongside.steps else 0
    learning_rate = alongside.learning_rate or finetune.learning_rate
    update = finetune.model_copy(update={"steps": alongside.steps, "learning_rate": learning_rate, "ramp_share": 0})
    stages: list[Stage] = []
    backbone, policy = None, WARM_START

    def backbone_of(number: int) -> Path:
        return BACKBONE if number == last_update else ROUNDS / str(number) / BACKBONE

    def measure(number: int, after: str) -> MeasureRound:
        return MeasureRound(round=number, after=after, backbone=backbone, policy=policy, tasks=alongside.tasks)

    if finetune.steps:
        backbone = backbone_of(0)
        stages.append(FinetuneStage(settings=finetune, seed=recipe.seed, output=backbone))
    stages.append(WarmStartStage(settings=recipe.warm_start, seed=recipe.seed, backbone=backbone, output=policy))
    stages.append(measure(0, "start"))
    for number in range(1, alongside.rounds + 1):
        seed = derive_seed(recipe.seed, "round", number) % 2**32
        if recipe.grpo.steps:
            start, policy = policy, ROUNDS / str(number) / POLICY
            stages.append(
                GrpoStage(settings=recipe.grpo, seed=seed, round=number, backbone=backbone, policy=start, output=policy)
            )
            stages.append(measure(number, "policy"))
        if update.steps:
            stages.append(
                FinetuneStage(
                    settings=update,
                    seed=seed,
                    round=number,
                    backbone=backbone,
                    output=backbone_of(number),
                    rollout_share=alongside.rollout_share,
                    rows_seen=(finetune.steps + (number - 1) * update.steps) * finetune.batch_size,
                )
            )
            backbone = backbone_of(number)
            stages.append(measure(number, "backbone"))
    return [*stages, CopyPolicy(backbone=backbone, policy=policy, output=POLICY)]
