"""The scorer: a policy in which a small network chooses from a menu, starting from a fixed rule."""

from base64 import b64decode, b64encode
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path
from time import perf_counter
from typing import Any, Self

import safetensors.torch
import torch
from peft import get_peft_model_state_dict
from torch import Tensor, nn
from transformers import PreTrainedConfig

from anchordlm.backbones.backbone import Backbone
from anchordlm.backbones.codec import Codec
from anchordlm.backbones.settings import SCRATCH
from anchordlm.causal_lm.baseline import Completion
from anchordlm.core.anchor_settings import Template
from anchordlm.core.canvas import Anchor, Prompt
from anchordlm.core.decoding import Decoding
from anchordlm.core.task import Task
from anchordlm.denoising.sampler import sampler_code
from anchordlm.policy.base import (
    PROMPTS_AT_ONCE,
    Context,
    LanguageModelPolicy,
    PromptCheck,
    decoded_once,
    why_no_guesses,
)
from anchordlm.policy.candidates import PromptView, load_source, offered_guesses, source_identity
from anchordlm.policy.card import PolicyCard
from anchordlm.policy.choices import Distribution, Sampler, SamplingPolicy, sample_from
from anchordlm.policy.guesses import Guesses
from anchordlm.policy.kinds import Guesser
from anchordlm.policy.menu import FAULTS, FEATURES, LENGTHS, Menu, build_menu, gather_offers
from anchordlm.policy.proposals import Proposal, Proposer, is_barred
from anchordlm.policy.settings import DEFAULT_GUESSES, PolicySettings, ScorerSettings, SourceSettings
from anchordlm.policy.shared_passes import SharedPasses
from anchordlm.utils.digests import digest, packages_digest
from anchordlm.utils.errors import InputError
from anchordlm.utils.hub import model_digest

WEIGHTS = "scorer.safetensors"
# Each rule picks the choice with the highest weighted sum of these features.
_PLAIN_RULES: dict[str, dict[str, float]] = {
    "above_trend": {"above_trend": 1, "anchored": -1},
    "calibrated": {"empty_confidence": 1, "anchored": -1},  # minus the usual confidence at that length
    "confidence": {"confidence": 1},
    "anchored_confidence": {"confidence": 1, "anchored": 1},
    "source": {"source_log_prob": 1},
    "source_and_backbone": {"source_log_prob": 1, "surprise": -0.5, "has_source_log_prob": 10},
    "source_and_trend": {"source_log_prob": 1, "above_trend": 5},
}
# Each rule also has a form that puts drafts with faults last. The penalties are in standard deviations of its scores.
_PENALTIES = dict.fromkeys(FAULTS, 3.0) | {"syntax_error": 6.0}
RULES = (*_PLAIN_RULES, *(f"{name}_linted" for name in _PLAIN_RULES))
_SHARPNESS = 2.0  # the standard deviation, within a menu, of the logits that a new scorer's rule gives


class Scorer(nn.Module):
    """The scorer's network. A choice's logit is a fixed rule's score, plus a learned term that starts at 0."""

    rules: Tensor  # [rule, feature]
    start: Tensor  # the index of the rule that it starts from
    scales: Tensor  # each input's standard deviation within a menu

    def __init__(self, features: int, inputs: int, hidden: int) -> None:
        super().__init__()
        self.register_buffer("rules", torch.zeros(len(RULES), features))
        self.register_buffer("start", torch.tensor(0))
        self.register_buffer("scales", torch.ones(inputs))
        self.linear = nn.Parameter(torch.zeros(inputs))
        self.hidden = nn.Linear(inputs, hidden) if hidden else None
        self.output = nn.Parameter(torch.zeros(hidden)) if hidden else None

    @classmethod
    def fit(cls, menus: Sequence[Menu], settings: ScorerSettings) -> Self:
        """Return a new scorer whose inputs and rules are scaled to these menus. It sees no reward."""
        features = menus[0].features.shape[1]
        states = menus[0].states.shape[1] if settings.states else 0
        scorer = cls(features, features + states, settings.hidden)
        inputs = torch.cat([scorer._inputs(menu) for menu in menus])
        spread = inputs.square().mean(0).sqrt()
        scorer.scales = spread.where(spread > 1e-6, 1.0)
        scorer.scales[features:] *= states**0.5  # so that the many states weigh together what one feature does
        scorer.rules = _fitted_rules(torch.cat([menu.features for menu in menus]), inputs[:, :features])
        return scorer

    def forward(self, menus: Sequence[Menu]) -> list[Tensor]:
        """Return the logits of each menu's choices."""
        inputs = torch.cat([self._inputs(menu) for menu in menus])
        scaled = inputs / self.scales
        logits = inputs[:, : self.rules.shape[1]] @ self.rules[self.start] + scaled @ self.linear
        if self.hidden is not None and self.output is not None:
            logits = logits + nn.functional.gelu(self.hidden(scaled)) @ self.output
        return list(logits.split([len(menu.choices) for menu in menus]))

    def rule_logits(self, menu: Menu, rule: str | None = None) -> Tensor:
        """Return the logits that a fixed rule gives, by default the rule that the scorer starts from."""
        weights = self.rules[self.start if rule is None else RULES.index(rule)]
        return self._inputs(menu)[:, : len(weights)] @ weights

    @property
    def width(self) -> int:
        """The hidden size of the backbone whose states it reads, or 0 if it reads none."""
        return (len(self.scales) - self.rules.shape[1]) // 2

    def check_width(self, width: int) -> None:
        if self.width not in (0, width):
            raise InputError(
                f"This scorer reads the states of a backbone that is {self.width} wide, and this one is "
                f"{width} wide. To steer other backbones, train it with policy.scorer.states=false."
            )

    def _inputs(self, menu: Menu) -> Tensor:
        """Subtract each feature's mean over the menu, since only the differences between choices matter."""
        self.check_width(menu.states.shape[1] // 2)
        inputs = torch.cat([menu.features, menu.states.float()], 1) if self.width else menu.features
        return (inputs - inputs.mean(0)).to(self.scales.device)

    def save(self, folder: Path) -> None:
        safetensors.torch.save_file(self.state_dict(), folder / WEIGHTS)

    @classmethod
    def load(cls, folder: Path) -> Self:
        weights = safetensors.torch.load_file(folder / WEIGHTS)
        scorer = cls(weights["rules"].shape[1], len(weights["scales"]), len(weights.get("output", ())))
        scorer.load_state_dict(weights)
        return scorer


def _fitted_rules(features: Tensor, centred: Tensor) -> Tensor:
    """Return the rules' weights, [rule, feature]. The arguments are [choice, feature], raw and centred by menu."""

    def vector(weights: Mapping[str, float]) -> Tensor:
        return torch.tensor([weights.get(name, 0.0) for name in FEATURES] + [0.0] * (features.shape[1] - len(FEATURES)))

    def standardised(rules: Tensor) -> Tensor:
        return rules / (centred @ rules.T).square().mean(0).sqrt().clamp(min=1e-3)[:, None]

    rules = torch.stack(list(map(vector, _PLAIN_RULES.values())))
    lengths = slice(len(FEATURES) - LENGTHS, len(FEATURES))
    confidence = features[:, FEATURES.index("empty_confidence")]
    usual = confidence @ features[:, lengths] / features[:, lengths].sum(0)
    rules[RULES.index("calibrated"), lengths] = -usual.nan_to_num(confidence.mean().item())
    return _SHARPNESS * standardised(torch.cat([rules, standardised(rules) - vector(_PENALTIES)]))


class ScorerPolicy(SamplingPolicy):
    """A small network that picks from a menu of candidate anchors. Choose it to train quickly from a reward alone.

    It is the default when there is no `policy.model`. A *source* is a function that offers candidates, and
    `policy.scorer.menu` lists the sources to use. "No anchor" is always on the menu. Every choice is valid, so there is
    no format to learn. The scorer can pin only what a source offers.

    A menu holds at most 256 candidates with anchors. The backbone makes one forward pass for each candidate. The
    network reads the backbone's confidence and hidden states in that pass. At a hole in Python it also reads lint
    findings. A scorer that reads hidden states works only with backbones of the same hidden size.

    For its warm start, it takes the best of 14 fixed rules on 256 training tasks. One such rule is "take the most
    confident choice". GRPO then learns what to add to that rule's scores. TRL's options don't apply.

    Only the source `guesses` uses `policy.model`. That model stays frozen, unless you set `policy.lora` to fine-tune it
    on the references first. The method is our own design.
    """

    network: Scorer  # a new policy has none until its trainer fits one to the training tasks' menus

    def __init__(self, card: PolicyCard, guesser: LanguageModelPolicy | None = None) -> None:
        super().__init__(card)
        self.guesser = guesser
        if guesser:
            self.model, self.tokenizer = guesser.model, guesser.tokenizer

    @classmethod
    def resolve(
        cls, settings: PolicySettings, tasks: Sequence[Task], templates: Mapping[str, Template]
    ) -> PolicySettings:
        if settings.model == SCRATCH:
            return with_templates(settings.model_copy(update={"guesses": DEFAULT_GUESSES}), templates)
        if "guesses" not in (source.name for source in settings.sources):
            raise InputError("A scorer's policy.model only makes guesses. Add `guesses` to its menu, or leave it out.")
        if reason := why_no_guesses(settings.model, tasks):
            raise InputError(f"A scorer's policy.model only makes guesses, but {reason}. Leave it out.")
        return with_templates(settings, templates)

    @classmethod
    def check(cls, settings: PolicySettings, tasks: Sequence[Task], codec: Codec, length: int) -> None:
        for source in settings.sources:
            load_source(source)
        LanguageModelPolicy.check(settings, tasks, codec, length)

    @classmethod
    def check_fit(cls, folder: Path, backbone: PreTrainedConfig) -> None:
        Scorer.load(folder).check_width(backbone.get_text_config().hidden_size)

    @classmethod
    def prompt_checker(cls, folder: Path, card: PolicyCard) -> PromptCheck:
        if card.makes_guesses:
            return LanguageModelPolicy.prompt_checker(folder, card)
        return super().prompt_checker(folder, card)

    @classmethod
    def new(cls, settings: PolicySettings, backbone: Backbone, decoding: Decoding) -> Self:
        if settings.model == SCRATCH:
            return cls(PolicyCard.new(settings, backbone, decoding))
        return cls.around(LanguageModelPolicy.new(settings, backbone, decoding))

    @classmethod
    def around(cls, guesser: LanguageModelPolicy) -> Self:
        """Return a new scorer with this causal LM, which was made from the scorer's own settings."""
        policy = cls(guesser.card, guesser)
        policy.training_tasks = guesser.training_tasks
        return policy

    @classmethod
    def load(cls, folder: Path, card: PolicyCard, device: torch.device, trainable: bool) -> Self:
        network = Scorer.load(folder)
        has_model = card.base_model != SCRATCH
        policy = cls(card, LanguageModelPolicy.load(folder, card, device, trainable) if has_model else None)
        policy.network = network
        return policy

    def write_weights(self, folder: Path) -> None:
        """Write the network. Of the causal LM only an adapter is written, since the rest is loaded by its name."""
        self.network.save(folder)
        if self.card.lora:
            self.model.save_pretrained(folder)
            self.tokenizer.save_pretrained(folder)

    def new_network(self, menus: Sequence[Menu]) -> Scorer:
        """Return an untrained network that is scaled to these menus."""
        return Scorer.fit(menus, self._settings)

    def greedy_proposals(self, context: Context, prompts: Sequence[Prompt | Task]) -> list[Proposal]:
        return [self.choose(menu) for menu in self._build_menus(context, prompts)]

    def proposer(self, context: Context, tasks: Sequence[Task]) -> Proposer:
        return self._chooser(self.cached_menus(context, tasks))

    def rule_proposers(self, context: Context, tasks: Sequence[Task]) -> dict[str, Proposer]:
        menus = self.cached_menus(context, tasks)
        return {rule: self._chooser(menus, rule) for rule in RULES}

    def _chooser(self, menus: Mapping[Task, Menu], rule: str | None = None) -> Proposer:
        return lambda tasks: [self.choose(menus[task], rule) for task in tasks]

    def choose(self, menu: Menu, rule: str | None = None) -> Proposal:
        """Return the network's best choice, or that of a fixed rule."""
        logits = self.network.rule_logits(menu, rule) if rule else self.network([menu])[0]
        return menu.choices[int(logits.argmax())]

    def sampler(self, context: Context, tasks: Sequence[Task]) -> Sampler:
        """Sample from the menus. The KL penalty is towards the fixed rule that the scorer started from."""
        by_task = self.cached_menus(context, tasks)

        def distributions(batch: Sequence[Task]) -> list[Distribution]:
            menus = [by_task[task] for task in batch]
            return [
                Distribution(logits, self.network.rule_logits(menu), menu.choices.__getitem__)
                for menu, logits in zip(menus, self.network(menus), strict=True)
            ]

        return partial(sample_from, distributions)

    def menus(self, backbone: Backbone, prompts: Sequence[Prompt | Task]) -> Iterator[Menu]:
        """Yield each prompt's menu, under the policy's own decoding and limits."""
        return self._build_menus(Context(backbone, self.decoding, self.card.limits), prompts)

    def _build_menus(self, context: Context, prompts: Sequence[Prompt | Task]) -> Iterator[Menu]:
        context = replace(context, decoding=context.decoding.over(self.decoding))
        guesses = self._guesses(context.backbone, prompts, context.decoding.length)
        for first in range(0, len(prompts), PROMPTS_AT_ONCE):
            rows = range(first, min(first + PROMPTS_AT_ONCE, len(prompts)))
            yield from self._menus_together(context, [prompts[row] for row in rows], list(map(guesses.get, rows)))

    @torch.no_grad()
    def _menus_together(
        self, context: Context, prompts: Sequence[Prompt | Task], guesses: Sequence[Guesses | None]
    ) -> list[Menu]:
        """Build some prompts' menus, with their passes in shared batches."""
        backbone, limits, passes = context.backbone, context.limits, SharedPasses(context.backbone, context.cache)
        sources = list(map(load_source, self.card.sources))
        tasks = [given if isinstance(given, Task) else None for given in prompts]
        views = []
        for shown, task, own in zip(backbone.codec.prompts(prompts), tasks, guesses, strict=True):
            constraints, shortlist = task.constraints if task else (), self._shortlist(backbone.codec, own)
            views.append(PromptView(backbone, shown, constraints, context.decoding, limits, own, passes, shortlist))
        offers = {
            view: gather_offers(view, sources, partial(is_barred, task, limits=limits) if task else lambda _: False)
            for view, task in zip(views, tasks, strict=True)
        }
        passes.stats([start for view in views for start in view.starts(list(offers[view].offered_by))])
        return [build_menu(view, offers[view]) for view in views]

    def _shortlist(self, codec: Codec, guesses: Guesses | None) -> list[int]:
        """Return the lengths that are worth a pass: the listed ones and the guesses'. With none, all are."""
        if self._settings.lengths is None:
            return []
        best = guesses.best(offered_guesses(self.card.sources)) if guesses else []
        return [*self._settings.lengths, *(len(codec.encode(text)) for text, _ in best)]

    def _guesses(self, backbone: Backbone, prompts: Sequence[Prompt | Task], length: int) -> dict[int, Guesses]:
        if not (self.guesser and self.card.makes_guesses):
            return {}
        kind = Guesser(self.card.limits, self.card.guesses)
        return kind.search(self.model.eval(), self.tokenizer, backbone, prompts, length, PROMPTS_AT_ONCE)

    def cached_menus(self, context: Context, tasks: Sequence[Task]) -> dict[Task, Menu]:
        """Return each task's menu, and build only those that aren't cached. Every process must call this.

        The backbone is frozen, so scorers that differ only in their networks' weights share their menus.
        """

        def build(chunk: Sequence[Task]) -> list[dict[str, Any]]:
            start = perf_counter()
            menus = list(self._build_menus(context, chunk))
            seconds = (perf_counter() - start) / len(chunk)
            if not self._settings.states:  # they are nearly all of a menu's size
                menus = [replace(menu, states=menu.states[:, :0]) for menu in menus]
            return [_menu_as_record(task, menu, seconds) for task, menu in zip(chunk, menus, strict=True)]

        # Two envs may use the same task id, so a task is keyed by what its menu depends on.
        codec = context.backbone.codec
        keys = {task: digest([codec.prompt(task), task.constraints, task.answer]) for task in dict.fromkeys(tasks)}
        distinct = {key: replace(task, task_id=key) for task, key in keys.items()}
        decoded = context.cached("menus", self._menu_identity, list(distinct.values()), build, _menu_from_record)
        menus = dict(zip(distinct, decoded, strict=True))
        return {task: menus[key] for task, key in keys.items()}

    @property
    def _settings(self) -> ScorerSettings:
        assert self.card.scorer is not None
        return self.card.scorer

    @cached_property
    def _menu_identity(self) -> str:
        """A digest of everything in the policy, and in our code, that its menus depend on."""
        card = self.card
        parts: list[Any] = [menu_code(), self._settings.states, self._settings.lengths]
        parts += map(source_identity, card.sources)
        if self.guesser:
            parts.append((model_digest(card.base_model), card.base_revision, self.model.dtype, card.guesses))
        if card.lora:
            parts.append(safetensors.torch.save(get_peft_model_state_dict(self.model)))
        return digest(parts)


def with_templates(settings: PolicySettings, templates: Mapping[str, Template]) -> PolicySettings:
    """Put a recipe's templates on a new scorer's menu, so that the saved scorer needs no recipe."""
    if not (settings.has_menu and templates) or settings.start:  # a saved scorer keeps its menu
        return settings
    menu = list(settings.sources)
    if "templates" not in (source.name for source in menu):
        menu.append(SourceSettings(name="templates"))
    index = [source.name for source in menu].index("templates")
    menu[index] = SourceSettings(name="templates", options=menu[index].options | {"anchors": [*templates.values()]})
    return settings.model_copy(update={"scorer": settings.scorer.model_copy(update={"menu": menu})})


def menu_code() -> str:
    """Return a digest of all of our code that a menu and its features depend on."""
    layers = ("anchortree", "rewards", "causal_lm", "policy", "rollouts")
    return digest([sampler_code(), packages_digest(*(f"anchordlm.{layer}" for layer in layers))])


def _menu_as_record(task: Task, menu: Menu, seconds: float) -> dict[str, Any]:
    tensors = safetensors.torch.save({"features": menu.features, "states": menu.states})
    return {
        "task_id": task.task_id,
        "flops": menu.choices[0].flops,
        "choices": [asdict(choice) | {"seconds": seconds} for choice in menu.choices],
        "tensors": b64encode(tensors).decode(),
    }


@decoded_once
def _menu_from_record(record: dict[str, Any]) -> Menu:
    choices = []
    for fields in record["choices"]:
        anchors = tuple(Anchor(**anchor) for anchor in fields["anchors"])
        guess = Completion(*fields["guess"]) if fields["guess"] else None
        choices.append(Proposal(**fields | {"anchors": anchors, "guess": guess}))
    return Menu(choices, **safetensors.torch.load(b64decode(record["tensors"])))
