"""The keys of a recipe for `compare`."""

from collections.abc import Iterator
from itertools import product
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from anchordlm.core.anchor_settings import AnchorLimits, Template
from anchordlm.core.decoding import Decoding
from anchordlm.envs.loading import EnvSettings
from anchordlm.evaluation.arm import BASELINE, POLICY
from anchordlm.evaluation.arms import ARMS, arm_named
from anchordlm.evaluation.settings import ArmName, ModelConfig, Probes, short_name, without_templates
from anchordlm.evaluation.tasks import EvalSplit
from anchordlm.rewards.reward import RewardSettings
from anchordlm.utils.validation import Settings, validate

_MOST_SETTINGS = 1000


class EnvConfig(EnvSettings):
    """The environments to evaluate on. One with no options can be given by its name alone."""

    label: str | None = None
    """Its name in the tables."""
    sweeps: dict[str, list[Any]] = Field(default_factory=dict)
    """Values for one of the environment's options, as in `{context: [1024, 4096]}`. Each value becomes an environment
    of its own, and is tested against the first.
    """
    tune_on: EnvSettings | None = None
    """Another environment, on whose training and validation tasks the tuned arms make their choices. Use it for a
    benchmark that has only test tasks.
    """

    @property
    def title(self) -> str:
        source = (self.model_extra or {}).get("source")
        return self.label or "_".join(str(name).rpartition(":")[2] for name in (source, self.name) if name)

    def points(self) -> Iterator[tuple[Self, dict[str, Any] | None]]:
        """Yield the env at each swept value, with its place in the sweep. With no sweep, yield it as it is."""
        if not self.sweeps:
            yield self, None
        for option, values in self.sweeps.items():
            for value in values:
                changes = {option: value, "label": f"{self.title} {option}={value}", "sweeps": {}}
                yield self.model_copy(update=changes), {"env": self.title, "option": option, "value": value}

    @model_validator(mode="after")
    def _sweeps_one_option(self) -> Self:
        if len(self.sweeps) > 1:
            raise ValueError("sweeps takes one of the env's options. For another, list the env again with a label.")
        for option, values in self.sweeps.items():
            if option in (*type(self).model_fields, *(self.model_extra or ())):
                raise ValueError(f"{option} is both set and swept. Keep one of the two.")
            if not values or len(set(map(str, values))) < len(values):
                raise ValueError(f"sweeps.{option} needs one or more values, each of them once.")
        return self


class PolicyConfig(Settings):
    """Trained policies, which each run on every backbone. One with no options can be given by its folder alone.

    A writer can steer a backbone that has another tokenizer. Positions then count that backbone's tokens, so set
    `decoding.snap`. A scorer fits only backbones as wide as its own, unless it was trained with
    `policy.scorer.states=false`.
    """

    folder: str
    """The policy's folder, its run's folder or a hub id."""
    label: str | None = None
    """Its name in the tables, by default the run's name."""
    backbone: str | None = None
    """Stands in for the policy's own backbone, if that has moved or been retrained."""

    @property
    def title(self) -> str:
        return self.label or short_name(self.folder)


class Comparison(Settings):
    """The settings of `compare`. In Python, make them with `load_comparison`.

    A comparison runs each combination of backbone, environment, decoding setting, arm and seed on the same tasks.
    Overrides, `extends` and paths work as in a training recipe.
    """

    seeds: list[int] = Field(default=[0], min_length=1)
    """Each task is sampled once with each seed. A deterministic rollout is run only once."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where the models run. `auto` takes the first visible GPU, or the CPU if there is none."""
    cache: str | None = None
    """A folder that keeps rollouts and menus. A training run's cache is reused if the backbone and the
    decoding match.
    """
    envs: list[EnvConfig] = Field(min_length=1)
    backbones: list[ModelConfig] = Field(min_length=1)
    policies: list[PolicyConfig] = Field(default_factory=list)
    arms: list[ArmName] | None = None
    """The arms to run, by default all that can. Give your own as `file.py:Class`. The arm `none` always runs."""
    templates: dict[str, Template] = Field(default_factory=dict)
    """Anchors that you write yourself, as in a training recipe. Each template is an arm."""
    anchors: AnchorLimits = AnchorLimits()
    """Limits on the anchors of the arm `oracle` and of the probes. By default they are the first policy's."""
    decoding: Decoding = Decoding()
    """Decoding settings for all backbones, which override each one's recommended settings. A policy's own decoding is
    not applied, and a warning says where it differs.
    """
    sweeps: dict[str, list[Any]] = Field(default_factory=dict)
    """Values for any decoding keys, as in `{steps: [2, 8], order: [random]}`. One key is varied at a time."""
    grid: bool = False
    """Run every combination of the swept values instead, up to 1,000."""
    sweep_arms: list[ArmName] = Field(default=[BASELINE, POLICY])
    """Which of the `arms` also run at the swept settings."""
    rewards: list[RewardSettings] = Field(default=[RewardSettings(name="success")], min_length=1)
    evaluation: EvalSplit = EvalSplit()
    probes: Probes | None = Probes()

    @property
    def all_envs(self) -> list[EnvConfig]:
        return [point for env in self.envs for point, _ in env.points()]

    @property
    def all_arms(self) -> list[str]:
        """The baseline, and the arms that the recipe names or else all that its policies allow."""
        possible = [name for name, arm in ARMS.items() if self.policies or not arm.needs_policy]
        return list(dict.fromkeys([BASELINE, *(possible if self.arms is None else self.arms)]))

    def changes(self) -> Iterator[dict[str, Any]]:
        """Yield what each setting of the sweeps changes in the decoding. The first changes nothing."""
        yield {}
        if self.grid:
            yield from (dict(zip(self.sweeps, values, strict=True)) for values in product(*self.sweeps.values()))
        else:
            yield from ({key: value} for key, values in self.sweeps.items() for value in values)

    @model_validator(mode="before")
    @classmethod
    def _templates_may_be_listed(cls, data: Any) -> object:
        if isinstance(data, dict) and "arms" in data:
            return data | {"arms": without_templates(data["arms"], data.get("templates"))}
        return data

    @model_validator(mode="after")
    def _names_and_seeds_are_distinct(self) -> Self:
        swept = [point for env in self.envs for point, place in env.points() if place]
        named: dict[str, list[Any]] = {
            "envs": self.envs + swept,
            "backbones": self.backbones,
            "policies": self.policies,
        }
        for key, configs in named.items():
            titles = [config.title for config in configs]
            if twice := [title for title in titles if titles.count(title) > 1]:
                raise ValueError(f"Two {key} are called '{twice[0]}'. Give one of them a label.")
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError("seeds holds a number twice, which would count the same rollouts twice.")
        return self

    @model_validator(mode="after")
    def _arms_and_sweeps_can_run(self) -> Self:
        needy = [name for name in self.arms or () if arm_named(name).needs_policy]
        if needy and not self.policies:
            raise ValueError(f"The arm {needy[0]} needs a policy. Add one, as in policies=[{{folder: runs/x/policy}}].")
        if self.evaluation.split != "test" and any(env.tune_on for env in self.envs):
            raise ValueError("tune_on takes the place of an env's validation tasks. Set evaluation.split=test.")
        for count, change in enumerate(self.changes()):
            if count > _MOST_SETTINGS:
                raise ValueError(f"sweeps makes over {_MOST_SETTINGS} settings. Use fewer values, or grid: false.")
            if "context" in change:
                raise ValueError(
                    "context is an env's option. Sweep it there: {name: repoqa, sweeps: {context: [...]}}."
                )
            validate(Decoding, change, "sweeps.")
        return self
