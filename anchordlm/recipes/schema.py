"""The keys of a recipe. Their docstrings, here and in each section's class, are the reference's text."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import Field, model_validator

from anchordlm.anchortree import AnchorTree
from anchordlm.backbones.settings import SCRATCH, BackboneSettings
from anchordlm.core.anchor_settings import Template
from anchordlm.core.decoding import Decoding
from anchordlm.envs.loading import EnvSettings
from anchordlm.evaluation.settings import Evaluation, Measures, without_templates
from anchordlm.policy.settings import PolicySettings, grpo_defaults
from anchordlm.rewards.reward import RewardSettings
from anchordlm.training.settings import (
    Acot,
    Data,
    Finetune,
    Grpo,
    Logging,
    Reinforce,
    Tuning,
    WarmStart,
)
from anchordlm.utils.validation import Settings

Section = TypeVar("Section", bound=Settings)


def with_changes(settings: Section, changes: Mapping[str, Any]) -> Section:
    """Return a copy of the settings with new values for these dotted keys. The values aren't validated."""
    for key, value in changes.items():
        name, _, inner = key.partition(".")
        new = with_changes(getattr(settings, name), {inner: value}) if inner else value
        settings = settings.model_copy(update={name: new})
    return settings


class Alongside(Settings):
    """Train the policy and the backbone in turns. This scheme is our own design.

    `train` runs `finetune`, which may have 0 steps, then the warm start, and then the rounds. In each round, GRPO
    trains the policy for `grpo.steps` over the frozen backbone. Then the backbone is fine-tuned on a mix of the
    references and that round's successful rollouts. Each turn starts a new optimizer, and is kept in `DIR/rounds/N`.
    """

    rounds: int = Field(default=3, gt=0)
    """The number of rounds."""
    steps: int = Field(default=100, ge=0)
    """The steps of each backbone update, which takes its other settings from `finetune`. With 0, only the policy
    trains.
    """
    learning_rate: float | None = Field(default=None, gt=0)
    """The learning rate of those updates, by default `finetune`'s. Lower it if the policy's success
    falls after them.
    """
    rollout_share: float = Field(default=0.5, ge=0, le=1)
    """The share of an update's examples that come from rollouts."""
    tasks: int = Field(default=200, gt=0)
    """The number of validation tasks on which each turn is measured."""


class Recipe(Settings):
    """The settings of a training run. In Python, make one with `load_recipe` and give it to `train`.

    A recipe is a YAML file. `backbone.model` is required, and so is `env.name` unless the backbone trains on
    `finetune.data`. `train` also needs a `policy` section. The stages run in this order: `finetune`, `reinforce`,
    `warm_start`, `grpo`, and then the evaluation.

    **Overrides.** On the command line, `KEY=VALUE` changes one key. The key is dotted and the value is YAML, as in
    `grpo.steps=100`, `rewards.1.weight=0` or `'evaluation.arms=[policy, fixed]'`. `off` and `none` also mean `null`.

    **Extending.** `extends: NAME` starts from a shipped recipe or another file. Sections are merged key by key. Lists,
    templates and `null` replace the inherited value whole. So does an `env` with a different `name`. Setting `seed`
    drops any inherited `seeds`.

    **Paths.** A relative path is looked for beside the file that holds it, and then in the current folder. A path in an
    override starts at the current folder.

    **Errors.** Unknown keys, repeated keys, wrong types and YAML aliases are refused, and so is a file over 100 kB or
    nested more than 20 deep. So is a key with no effect, such as `decoding.remask_rate` without `remask`. But you can
    turn a feature off with an override or `extends`, and leave its other keys in place.
    """

    seed: int = Field(default=0, ge=0, lt=2**32)
    """Seeds the weights, the examples, sampling and denoising. It doesn't change the tasks or their splits."""
    seeds: list[Annotated[int, Field(ge=0, lt=2**32)]] | None = Field(default=None, min_length=1)
    """Train once with each seed, in `DIR/seed-N`, and pool the results in `DIR`. You can add more seeds later.

    The pooled confidence interval describes the mean score of these particular policies. The standard deviation over
    seeds shows how much another training run may differ.
    """
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where the models run. `auto` takes the first visible GPU, or the CPU if there is none."""
    cache: str | None = None
    """A folder that caches the frozen backbone's rollouts, menus and forward passes. Later runs, such as other seeds,
    reuse them. Only one run can use it at a time, and it is safe to delete. Entries from another version of the code
    are ignored.
    """
    env: EnvSettings | None = None
    backbone: BackboneSettings
    finetune: Finetune | None = None
    reinforce: Reinforce | None = None
    acot: Acot | None = None
    anchortree: AnchorTree = AnchorTree()
    alongside: Alongside | None = None
    measures: Measures | None = None
    decoding: Decoding = Decoding()
    templates: dict[str, Template] = Field(default_factory=dict)
    """Anchors that you write yourself, by name, as in `{tagged: {0: "<answer>", -1: "</answer>"}}`.

    A template gives text by its position in tokens. A negative position counts from the end of the canvas. Each
    template is evaluated as its own arm, which ignores `decoding.snap`. A template is also a choice on a scorer's menu.
    The policy's limits don't apply to it. A hole that is too short for a template gets no anchor.
    """
    policy: PolicySettings | None = None
    warm_start: WarmStart = WarmStart()
    grpo: Grpo = Grpo()
    rewards: list[RewardSettings] = Field(default=[RewardSettings(name="success")], min_length=1)
    evaluation: Evaluation = Evaluation()
    logging: Logging = Logging()

    @property
    def data(self) -> Data | None:
        return self.finetune.data if self.finetune else None

    @property
    def tunings(self) -> dict[str, Tuning]:
        """The stages that train the backbone, in their order."""
        return {name: stage for name in ("finetune", "reinforce") if (stage := getattr(self, name))}

    @model_validator(mode="before")
    @classmethod
    def _policy_has_its_own_grpo_defaults(cls, data: object) -> object:
        if isinstance(data, dict) and isinstance(grpo := data.get("grpo", {}), dict):
            defaults = grpo_defaults(data.get("policy"))
            return data | {"grpo": defaults | grpo} if defaults else data
        return data

    @model_validator(mode="before")
    @classmethod
    def _seed_may_be_a_list(cls, data: Any) -> object:
        is_list = isinstance(data, dict) and isinstance(data.get("seed"), list)
        return data | {"seed": 0, "seeds": data["seed"]} if is_list else data

    @model_validator(mode="before")
    @classmethod
    def _templates_may_be_listed(cls, data: Any) -> object:
        if isinstance(data, dict) and isinstance(section := data.get("evaluation"), dict) and "arms" in section:
            return data | {"evaluation": section | {"arms": without_templates(section["arms"], data.get("templates"))}}
        return data

    @model_validator(mode="after")
    def _has_what_it_needs(self) -> Self:
        if self.seeds and len(set(self.seeds)) < len(self.seeds):
            raise ValueError("seeds holds a number twice, which would count the same run twice.")
        if self.env is None and (self.policy or self.reinforce or not self.data):
            raise ValueError("Missing key 'env'. Only a backbone that trains on finetune.data can do without tasks.")
        if self.backbone.model == SCRATCH and not (self.acot or (self.finetune and self.finetune.steps)):
            raise ValueError("backbone.model is scratch, so the recipe needs a finetune section to train it.")
        if self.backbone.model == SCRATCH and self.finetune and self.finetune.lora:
            raise ValueError("LoRA adapts a pretrained model. Name one in backbone.model, or set finetune.lora=null.")
        return self

    @model_validator(mode="after")
    def _acot_stands_alone(self) -> Self:
        if self.acot and (self.tunings or self.policy or self.measures or self.backbone.options):
            raise ValueError(
                "acot trains a left-to-right model alone. Drop finetune, reinforce, policy, measures and the "
                "backbone's options."
            )
        return self

    @model_validator(mode="after")
    def _grpo_fits_the_policy(self) -> Self:
        if self.policy:
            self.policy.check_trl_keys(self.grpo.trl_only_keys)
        return self

    @model_validator(mode="after")
    def _alongside_fits(self) -> Self:
        if not self.alongside:
            return self
        if self.cache:
            raise ValueError("A cache is for a backbone that stays frozen, and alongside trains it. Set cache=null.")
        if self.reinforce:
            raise ValueError("alongside and reinforce both go on training the backbone. Set one of them to null.")
        if not (self.finetune and self.policy):
            raise ValueError("alongside needs a policy section and a finetune section, which may have steps: 0.")
        return self
