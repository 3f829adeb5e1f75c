"""The reviser: a policy in which a small network chooses which spans of a draft to unpin."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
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
from anchordlm.core.task import TEXT, Task, as_tasks, name_task_in_errors
from anchordlm.denoising import diffusion_of
from anchordlm.denoising.drafts import Draft
from anchordlm.policy.base import Context
from anchordlm.policy.card import PolicyCard
from anchordlm.policy.choices import Sampler, Samples, SamplingPolicy
from anchordlm.policy.proposals import Proposal, Proposer
from anchordlm.policy.reviser.attempts import Attempt, Choice, Version, first_versions, here, run_attempts, visible
from anchordlm.policy.reviser.menu import EditMenu, build_edit_menus, menu_from_record, reading_size
from anchordlm.policy.reviser.network import EditRanker, rule_weights, rules_for
from anchordlm.policy.reviser.options import Menus, Score
from anchordlm.policy.reviser.sources import UNWRITTEN
from anchordlm.policy.reviser.view import cut_into_sections
from anchordlm.policy.scorer import menu_code
from anchordlm.policy.settings import PolicySettings, ReviserSettings
from anchordlm.rewards.execution import require_sandbox
from anchordlm.utils import distributed
from anchordlm.utils.digests import digest
from anchordlm.utils.errors import ContextError, InputError
from anchordlm.utils.hub import model_digest, read_model_files

_WEIGHTS = "reviser.safetensors"


@dataclass(frozen=True)
class Drafts:
    """The first draft of each of some tasks, and the menus of those that may need an edit."""

    versions: Mapping[Task, Version]
    menus: Mapping[Version, EditMenu]

    def menus_of(self, tasks: Sequence[Task]) -> dict[Version, EditMenu]:
        versions = (self.versions[task] for task in tasks)
        return {version: self.menus[version] for version in versions if version in self.menus}


class ReviserPolicy(SamplingPolicy):
    """A small network that chooses which spans of a draft the backbone writes again. Choose it to repair small faults.

    The draft is the task's `draft`, or else the backbone's own first answer. The sources in `policy.reviser.menu` offer
    edits, and "keep the draft" is always a choice. Text outside an edit stays exactly as it is.

    A *try* is one run of the task's `examples`, and `decoding.tries` is the budget. The first try tests the draft. Each
    later try tests an edit. An edit that passes all the examples is the answer. An edit that passes more examples than
    the draft does becomes the new draft. When the tries run out, one more edit is returned untested, if it compiles.
    The reviser never sees the task's `tests` or reference.

    The network reads the backbone's probabilities, lint findings, and what failed on which lines. If you set
    `policy.model`, it also reads that frozen model's probabilities, which help to judge deletions. It reads no hidden
    states, so it can run on any backbone with masks. It starts from the best fixed rule on 256 training tasks. GRPO
    rewards the final text.

    Without examples, it notices only lint errors and unmet constraints. It never edits inside comments or docstrings.
    Once an example has failed, the reviser also leaves alone all signatures, and any line of a function that the
    examples never reached. A long draft is cut into sections of 3,000 characters, and at most three are edited. The
    method is our own design.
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

    def follow(self, rule: str) -> None:
        """Make this fixed rule the one that the network starts from."""
        self.network.rule = rule_weights(rule)

    @classmethod
    def resolve(
        cls, settings: PolicySettings, tasks: Sequence[Task], templates: Mapping[str, Template]
    ) -> PolicySettings:
        """Unless a menu is named, offer small edits of the tasks' drafts, or large ones of the backbone's own."""
        if unused := settings.model_dump(include={"lora", "size", "guesses", "bar_answer"}, exclude_defaults=True):
            raise InputError(f"A reviser has no policy.{min(unused)}. Leave it out.")
        is_given = all(task.draft is not None for task in tasks)
        menu = settings.reviser.menu or (["deletions", "words", "lengths"] if is_given else ["lines", "tails"])
        if settings.model != SCRATCH and UNWRITTEN.issuperset(menu):
            raise InputError("A reviser's policy.model reads only written edits, and this menu has none. Leave it out.")
        language = settings.reviser.language or (tasks[0].language if tasks and tasks[0].is_code else TEXT)
        reviser = settings.reviser.model_copy(update={"menu": menu, "language": language})
        return settings.model_copy(update={"reviser": reviser})

    @classmethod
    def check(cls, settings: PolicySettings, tasks: Sequence[Task], codec: Codec, length: int) -> None:
        check_can_revise(codec, tasks, settings.reviser.menu or ())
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
        tasks = [
            task if task is given else replace(task, language=self.settings.language or TEXT)
            for given, task in zip(prompts, as_tasks(prompts), strict=True)
        ]
        check_can_revise(context.backbone.codec, tasks, self.sources)
        drafts = Drafts(dict(zip(tasks, first_versions(context, tasks), strict=True)), {})
        return self._greedily(context, drafts, None, tasks)

    def proposer(self, context: Context, tasks: Sequence[Task]) -> Proposer:
        return partial(self._greedily, context, self.drafts(context, tasks), None)

    def rule_proposers(self, context: Context, tasks: Sequence[Task]) -> dict[str, Proposer]:
        drafts = self.drafts(context, tasks)
        return {rule: partial(self._greedily, context, drafts, rule) for rule in self.rules}

    def _logits(self, inputs: Tensor) -> Tensor:
        """Menus and choices stay on the CPU, while `Trainer` moves the network to any GPU."""
        logits: Tensor = self.network(inputs.to(self.network.rule.device))
        return logits.cpu()

    @torch.no_grad()
    def _greedily(self, context: Context, drafts: Drafts, rule: str | None, tasks: Sequence[Task]) -> list[Proposal]:
        score: Score = partial(torch.mv, vec=rule_weights(rule)) if rule else self._logits
        attempts = [Attempt.start(drafts.versions[task]) for task in tasks]
        menus = Menus(partial(self._menu_records, context), here, drafts.menus_of(tasks))

        def choose(live: Sequence[Attempt]) -> list[Choice]:
            return [options.choice(int(options.log_probs(score).argmax())) for options in menus.options(live)]

        run_attempts(context, attempts, choose)
        return [attempt.proposal for attempt in attempts]

    def sampler(self, context: Context, tasks: Sequence[Task]) -> Sampler:
        """Sample whole attempts. The KL penalty is towards the fixed rule that the network started from."""
        drafts, start = self.drafts(context, tasks), partial(torch.mv, vec=self.network.rule.cpu())

        def sample(batch: Sequence[Task], group_size: int, temperature: float, rng: random.Random) -> Samples:
            attempts = [Attempt.start(drafts.versions[task]) for task in batch for _ in range(group_size)]
            menus = Menus(partial(self._menu_records, context), distributed.share_out, drafts.menus_of(batch))
            nothing = 0 * self.network.linear.sum().cpu()  # so that a batch of right drafts has a gradient too
            totals, divergences, entropies = dict.fromkeys(attempts, nothing), [], []

            def choose(live: Sequence[Attempt]) -> list[Choice]:
                each_options, rows = menus.options(live), {}
                for options in dict.fromkeys(each_options):
                    row = rows[options] = options.log_probs(self._logits, temperature)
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
            records = self._build(context, [by_key[task.task_id] for task in chunk])
            return [{"task_id": task.task_id} | record for task, record in zip(chunk, records, strict=True)]

        def decode(record: dict[str, Any]) -> EditMenu:
            return menu_from_record(by_key[record["task_id"]].text, record)

        tasks = list(dict.fromkeys(tasks))
        check_can_revise(context.backbone.codec, tasks, self.sources)
        written = zip(tasks, distributed.share_out(write, tasks), strict=True)
        versions = {task: Version(visible(task), *parts) for task, parts in written}
        keys = {version: self._key(context, version) for version in versions.values() if not version.is_accepted}
        by_key = {keys[version]: version for version in sorted(keys, key=reading_size)}
        named = [replace(version.task, task_id=key) for key, version in by_key.items()]
        menus = dict(zip(by_key, context.cached("edits", self._identity, named, build, decode), strict=True))
        return Drafts(versions, {version: menus[key] for version, key in keys.items()})

    def _build(self, context: Context, versions: Sequence[Version]) -> list[dict[str, Any]]:
        causal_lm = (self.model, self.tokenizer) if self.model else None
        menus = build_edit_menus(context.backbone, causal_lm, context.decoding, self.sources, versions)
        records = {version: menu.as_record() for version, menu in menus}
        return [records[version] for version in versions]

    def _menu_records(self, context: Context, versions: Sequence[Version]) -> list[dict[str, Any]]:
        """Build the menus of later drafts. One that took passes is kept among the cached rollouts."""
        keys, cache = [self._key(context, version) for version in versions], context.cache
        known = {key: record for key in keys if cache and (record := cache.get(key))}
        missing = {key: version for key, version in zip(keys, versions, strict=True) if key not in known}
        made = dict(zip(missing, self._build(context, list(missing.values())), strict=True))
        if cache:
            cache.add({key: record for key, record in made.items() if record["passes"]})
        return [known.get(key) or made[key] for key in keys]

    def _key(self, context: Context, version: Version) -> str:
        """Digest all that a menu depends on. Two envs may use the same task id, so that isn't enough."""
        task, rollout = version.task, version.rollout
        shown = context.backbone.codec.prompt(task), task.statement, task.constraints, task.starter, task.project
        judged = task.language, task.is_code, task.stop, task.examples, task.setup, task.harness
        draft = rollout.text, rollout.set_at, bool(version.tried.results)
        return digest([self._identity, context.decoding.length, *shown, *judged, *draft])

    @cached_property
    def _identity(self) -> str:
        """A digest of everything in the policy, and in our code, that its menus depend on."""
        card = self.card
        causal_lm = (model_digest(card.base_model), card.base_revision, self.model.dtype) if self.model else None
        return digest([menu_code(), sorted(self.sources), causal_lm])


def check_can_revise(codec: Codec, tasks: Sequence[Task] = (), sources: Sequence[str] = ()) -> None:
    """Refuse a backbone that can't revise, and a draft that doesn't fit its context with this menu."""
    if not diffusion_of(codec).has_masks:
        raise InputError("Revising masks a draft's gaps, and this backbone's noise has no masks. Use a masked one.")
    if not codec.tokenizer.is_fast:
        raise InputError("Revising needs each token's place in the draft. Use a backbone that has a tokenizer.json.")
    whole = sorted(UNWRITTEN.intersection(sources))  # the sampler writes these with all the draft in view
    for task in tasks:
        if task.draft:
            with name_task_in_errors(task):
                _check_fits(codec, codec.prompt(task), task.draft, whole)


def _check_fits(codec: Codec, prompt: Prompt, text: str, whole: Sequence[str]) -> None:
    sections = cut_into_sections(text)
    size = max(Draft(codec, prompt, text, span).size for span in ([(0, len(text))] if whole else sections))
    if size <= codec.context:
        return
    fix = "Shorten them, or use a backbone with a longer context."
    if whole and len(sections) > 1:
        fix = f"Leave {' and '.join(whole)} out of policy.reviser.menu, so that the draft is read in sections."
    part = "the draft" if whole or len(sections) == 1 else "a section of the draft"
    raise ContextError(
        f"The prompt and {part} take {size} tokens, and the backbone's context is {codec.context}. {fix}"
    )
