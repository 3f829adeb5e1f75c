"""The reviser: a policy in which a small network chooses which spans of a draft to unpin."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from math import log1p
from pathlib import Path
from statistics import fmean
from time import perf_counter
from typing import Any, Self

import torch
from safetensors.torch import load_model, save_model
from torch import Tensor

from anchordlm.backbones.backbone import Backbone
from anchordlm.backbones.codec import Codec
from anchordlm.backbones.settings import SCRATCH
from anchordlm.causal_lm.local import causal_lm_dtype, describe_causal_lm, has_full_attention, load_causal_lm
from anchordlm.core.anchor_settings import Template
from anchordlm.core.canvas import Prompt, ProposedAnchors
from anchordlm.core.decoding import Decoding
from anchordlm.core.task import TEXT, Task, as_tasks
from anchordlm.denoising import diffusion_of
from anchordlm.policy.base import Context
from anchordlm.policy.card import PolicyCard
from anchordlm.policy.choices import Sampler, Samples, SamplingPolicy
from anchordlm.policy.proposals import Proposal, Proposer
from anchordlm.policy.reviser.attempts import Attempt, Choice, Share, Version, first_versions, here, run_attempts
from anchordlm.policy.reviser.menu import EditMenu, build_edit_menu, outcome
from anchordlm.policy.reviser.network import EditRanker, rule_weights, rules_for
from anchordlm.policy.scorer import menu_code
from anchordlm.policy.settings import PolicySettings, ReviserSettings
from anchordlm.rewards.execution import require_sandbox
from anchordlm.utils import distributed
from anchordlm.utils.digests import digest
from anchordlm.utils.errors import InputError
from anchordlm.utils.hub import model_digest, read_model_files

_WEIGHTS = "reviser.safetensors"
Score = Callable[[Tensor], Tensor]  # [edit, input] -> each edit's logit


@dataclass(frozen=True)
class Drafts:
    """The first draft of each of some tasks, and the menus of those that may need an edit."""

    versions: Mapping[Task, Version]
    menus: Mapping[Version, EditMenu]


class ReviserPolicy(SamplingPolicy):
    """A policy that builds a menu of edits for each draft, and lets an `EditRanker` choose among them.

    It may also have a frozen causal LM, whose opinion of each edit is among the network's inputs.
    """

    network: EditRanker

    def __init__(self, card: PolicyCard, device: torch.device) -> None:
        super().__init__(card)
        if card.base_model != SCRATCH:
            name, revision = card.base_model, card.base_revision
            dtype = causal_lm_dtype(name, device, revision=revision)
            self.model = load_causal_lm(name, device, dtype, revision).eval()
            self.tokenizer = describe_causal_lm(name, revision=revision)[0]
        self.network = EditRanker(self.settings.hidden, self.rules[0])

    @property
    def settings(self) -> ReviserSettings:
        assert self.card.reviser is not None
        return self.card.reviser

    @property
    def sources(self) -> Sequence[str]:
        return self.settings.menu or ()

    @property
    def rules(self) -> list[str]:
        return rules_for(self.sources, self.model is not None)

    @classmethod
    def resolve(
        cls, settings: PolicySettings, tasks: Sequence[Task], templates: Mapping[str, Template]
    ) -> PolicySettings:
        """Unless a menu is named, offer small edits of the tasks' drafts, or large ones of the backbone's own."""
        if unused := settings.model_dump(include={"lora", "size", "guesses", "bar_answer"}, exclude_defaults=True):
            raise InputError(f"A reviser has no policy.{min(unused)}. Leave it out.")
        is_given = all(task.draft is not None for task in tasks)
        menu = settings.reviser.menu or (["deletions", "words", "lengths"] if is_given else ["lines", "tails"])
        if settings.model != SCRATCH and set(menu) <= {"lines", "tails"}:
            raise InputError("A reviser's policy.model reads only written edits, and this menu has none. Leave it out.")
        language = settings.reviser.language or (tasks[0].language if tasks and tasks[0].is_code else TEXT)
        reviser = settings.reviser.model_copy(update={"menu": menu, "language": language})
        return settings.model_copy(update={"reviser": reviser})

    @classmethod
    def check(cls, settings: PolicySettings, tasks: Sequence[Task], codec: Codec, length: int) -> None:
        check_can_revise(codec)
        require_sandbox([replace(task, tests=task.examples, cases=None) for task in tasks if task.examples][:1])
        if settings.model == SCRATCH:
            return
        tokenizer, _ = describe_causal_lm(settings.model)
        if not (tokenizer.is_fast and has_full_attention(read_model_files(settings.model)[0])):
            raise InputError(
                f"A reviser's policy.model needs full attention and a tokenizer.json, which {settings.model} lacks. "
                "Use one such as HuggingFaceTB/SmolLM2-135M-Instruct, or leave it out."
            )

    @classmethod
    def new(cls, settings: PolicySettings, backbone: Backbone, decoding: Decoding) -> Self:
        return cls(PolicyCard.new(settings, backbone, decoding), backbone.device)

    @classmethod
    def load(cls, folder: Path, card: PolicyCard, device: torch.device, trainable: bool) -> Self:
        policy = cls(card, device)
        load_model(policy.network, folder / _WEIGHTS)
        return policy

    def write_weights(self, folder: Path) -> None:
        save_model(self.network, str(folder / _WEIGHTS))

    def propose(
        self, backbone: Backbone, prompts: Sequence[Prompt | Task], decoding: Decoding | None = None
    ) -> list[ProposedAnchors]:
        raise InputError("A reviser denoises as it chooses, so it has no anchors to give. Use anchordlm.revise.")

    def greedy_proposals(self, context: Context, prompts: Sequence[Prompt | Task]) -> list[Proposal]:
        check_can_revise(context.backbone.codec)
        tasks = [
            task if task is given else replace(task, language=self.settings.language or TEXT)
            for given, task in zip(prompts, as_tasks(prompts), strict=True)
        ]
        drafts = Drafts(dict(zip(tasks, first_versions(context, tasks), strict=True)), {})
        return self._greedily(context, drafts, None, tasks)

    def proposer(self, context: Context, tasks: Sequence[Task]) -> Proposer:
        return partial(self._greedily, context, self.drafts(context, tasks), None)

    def rule_proposers(self, context: Context, tasks: Sequence[Task]) -> dict[str, Proposer]:
        drafts = self.drafts(context, tasks)
        return {rule: partial(self._greedily, context, drafts, rule) for rule in self.rules}

    @torch.no_grad()
    def _greedily(self, context: Context, drafts: Drafts, rule: str | None, tasks: Sequence[Task]) -> list[Proposal]:
        score: Score = partial(torch.mv, vec=rule_weights(rule)) if rule else self.network
        attempts = [Attempt.start(drafts.versions[task]) for task in tasks]
        menus = _Menus(partial(self._menu_records, context), here, dict(drafts.menus))

        def choose(live: Sequence[Attempt]) -> list[Choice]:
            return [options.choice(int(options.log_probs(score).argmax())) for options in menus.options(live)]

        run_attempts(context, attempts, choose)
        return [attempt.proposal for attempt in attempts]

    def sampler(self, context: Context, tasks: Sequence[Task]) -> Sampler:
        """Sample whole attempts. The KL penalty is towards the fixed rule that the network started from."""
        drafts, start = self.drafts(context, tasks), partial(torch.mv, vec=self.network.rule)

        def sample(batch: Sequence[Task], group_size: int, temperature: float, rng: random.Random) -> Samples:
            attempts = [Attempt.start(drafts.versions[task]) for task in batch for _ in range(group_size)]
            menus = _Menus(partial(self._menu_records, context), distributed.share_out, dict(drafts.menus))
            nothing = 0 * self.network.linear.sum()  # so that a batch of right drafts has a gradient too
            totals, divergences, entropies = dict.fromkeys(attempts, nothing), [], []

            def choose(live: Sequence[Attempt]) -> list[Choice]:
                each_options, rows = menus.options(live), {}
                for options in dict.fromkeys(each_options):
                    row = rows[options] = options.log_probs(self.network, temperature)
                    divergences.append(row.exp() @ (row - options.log_probs(start, temperature)))
                    entropies.append(-(row.exp() @ row).item())
                choices = []
                for attempt, options in zip(live, each_options, strict=True):
                    (index,) = rng.choices(range(len(rows[options])), rows[options].exp().tolist())
                    totals[attempt] = totals[attempt] + rows[options][index]
                    choices.append(options.choice(index))
                return choices

            run_attempts(context, attempts, choose, distributed.share_out)
            log_probs = torch.stack(list(totals.values())).view(len(batch), group_size)
            kl = torch.stack(divergences or [nothing]).mean()
            return Samples([attempt.proposal for attempt in attempts], log_probs, kl, fmean(entropies or [0]))

        return sample

    def drafts(self, context: Context, tasks: Sequence[Task]) -> Drafts:
        """Make the tasks' first drafts, and those of their menus that aren't cached. Every process must call it."""

        def write(share: Sequence[Task]) -> list[Any]:
            began, versions = perf_counter(), first_versions(context, share)
            return [(each.rollout, each.tried, (perf_counter() - began) / len(share)) for each in versions]

        def build(chunk: Sequence[Task]) -> list[dict[str, Any]]:
            return [{"task_id": task.task_id} | self._build(context, by_key[task.task_id]) for task in chunk]

        check_can_revise(context.backbone.codec)
        tasks = list(dict.fromkeys(tasks))
        versions = {
            task: Version(task, *parts) for task, parts in zip(tasks, distributed.share_out(write, tasks), strict=True)
        }
        keys = {version: self._key(context, version) for version in versions.values() if not version.is_accepted}
        by_key = {key: version for version, key in keys.items()}
        named = [replace(version.task, task_id=key) for key, version in by_key.items()]
        records = {each["task_id"]: each for each in context.cached("edits", self._identity, named, build)}
        menus = {version: EditMenu.from_record(version.text, records[key]) for version, key in keys.items()}
        return Drafts(versions, menus)

    def _build(self, context: Context, version: Version) -> dict[str, Any]:
        causal_lm = (self.model, self.tokenizer) if self.model else None
        return build_edit_menu(context.backbone, causal_lm, context.decoding, self.sources, version).as_record()

    def _menu_records(self, context: Context, versions: Sequence[Version]) -> list[dict[str, Any]]:
        """Build the menus of later drafts. One that took passes is kept among the cached rollouts."""
        records = []
        for version in versions:
            key = self._key(context, version)
            if not (record := context.cache and context.cache.get(key)):
                record = self._build(context, version)
                if context.cache and record["passes"]:
                    context.cache.add({key: record})
            records.append(record)
        return records

    def _key(self, context: Context, version: Version) -> str:
        """Digest all that a menu depends on. Two envs may use the same task id, so that isn't enough."""
        task, rollout = version.task, version.rollout
        shown = context.backbone.codec.prompt(task), task.constraints, task.starter, task.language, task.project
        tried = (task.examples, task.setup, task.harness) if version.tried.results else None
        return digest([self._identity, context.decoding.length, *shown, tried, rollout.text, rollout.set_at])

    @cached_property
    def _identity(self) -> str:
        """A digest of everything in the policy, and in our code, that its menus depend on."""
        card = self.card
        causal_lm = (model_digest(card.base_model), card.base_revision, self.model.dtype) if self.model else None
        return digest([menu_code(), sorted(self.sources), causal_lm])


def check_can_revise(codec: Codec) -> None:
    if not diffusion_of(codec).has_masks:
        raise InputError("Revising masks a draft's gaps, and this backbone's noise has no masks. Use a masked one.")
    codec.encode_with_offsets("")


@dataclass(frozen=True, eq=False)
class _Options:
    """What an attempt may do next: the edits of some menus, but for those that it has already made."""

    menus: Sequence[tuple[Version, EditMenu]]
    inputs: list[Tensor]  # for each menu, [edit, input]
    open: Tensor  # the indices of the edits that may be chosen, among those of all the menus

    def log_probs(self, score: Score, temperature: float = 1.0) -> Tensor:
        """Return the log-probability of each open edit. Every menu has the same weight before any is closed."""
        by_menu = [(score(inputs) / temperature).log_softmax(0) for inputs in self.inputs]
        return torch.cat(by_menu)[self.open].log_softmax(0)

    def choice(self, index: int) -> Choice:
        return [(version, edit) for version, menu in self.menus for edit in menu.edits][self.open[index]]


@dataclass
class _Menus:
    """The menus of one batch of attempts. An attempt pays for a menu when it first sees it."""

    build: Callable[[Sequence[Version]], list[dict[str, Any]]]
    share: Share
    known: dict[Version, EditMenu]
    paid: set[tuple[Attempt, Version]] = field(default_factory=set)

    def options(self, attempts: Sequence[Attempt]) -> list[_Options]:
        missing = list(dict.fromkeys(attempt.best for attempt in attempts if attempt.best not in self.known))
        for version, record in zip(missing, self.share(self.build, missing), strict=True):
            self.known[version] = EditMenu.from_record(version.text, record)
        by_history: dict[object, _Options] = {}  # the attempts of a group share their options until they part ways
        for attempt in attempts:
            if (attempt, attempt.best) not in self.paid:
                self.paid.add((attempt, attempt.best))
                menu = self.known[attempt.best]
                attempt.pay(menu.passes, menu.flops, menu.seconds)
            if (history := (attempt.best, *attempt.choices)) not in by_history:
                by_history[history] = self._options(attempt)
        return [by_history[attempt.best, *attempt.choices] for attempt in attempts]

    def _options(self, attempt: Attempt) -> _Options:
        """Passing one more example may be luck, so the edits of earlier drafts stay open beside the best one's."""
        versions = attempt.versions if attempt.best.tried.results else [attempt.best]
        menus = [(version, self.known[version]) for version in versions]
        made = {outcome(version.text, edit) for version, edit in attempt.choices} | {each.text for each in versions}
        is_open = [
            version is attempt.best if result is None else result not in made
            for version, menu in menus
            for result in menu.outcomes
        ]
        inputs = [torch.cat([menu.features, _history(attempt, version, menu)], 1) for version, menu in menus]
        return _Options(menus, inputs, torch.tensor(is_open).nonzero()[:, 0])


def _history(attempt: Attempt, version: Version, menu: EditMenu) -> Tensor:
    """Return the inputs of `HISTORY` for each edit of a menu."""
    starts, ends = menu.spans.T
    tried = [(edit.gaps[0].start, edit.gaps[-1].end) for of, edit in attempt.choices if of is version]
    overlaps = sum(((starts <= end) & (ends >= start) for start, end in tried), torch.zeros(len(starts)))
    last = attempt.choices[-1][1].gaps[0].start if attempt.choices else -1
    count = torch.full_like(overlaps, log1p(len(attempt.choices)))
    return torch.stack([count, overlaps.log1p(), (starts >= 0) & (starts < last)], 1)
