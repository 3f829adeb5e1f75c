"""Every key of a recipe. docs/recipes.md explains them."""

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
    """Rounds of GRPO and backbone updates. An update takes its other settings from `finetune`."""

    rounds: int = Field(default=3, gt=0)
    steps: int = Field(default=100, ge=0)
    learning_rate: float | None = Field(default=None, gt=0)
    rollout_share: float = Field(default=0.5, ge=0, le=1)
    tasks: int = Field(default=200, gt=0)


class Recipe(Settings):
    """The checked settings of a run, section by section. Make one with `load_recipe`, and give it to `train`."""

    seed: int = Field(default=0, ge=0, lt=2**32)
    seeds: list[Annotated[int, Field(ge=0, lt=2**32)]] | None = Field(default=None, min_length=1)
    device: Literal["auto", "cpu", "cuda"] = "auto"
    cache: str | None = None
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
