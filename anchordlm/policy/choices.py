"""Policies that write no text. GRPO trains them from the log-probabilities of the proposals that they sample."""

import random
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, Self

import torch
from safetensors.torch import load_model, save_model
from torch import Tensor, nn

from anchordlm.backbones.backbone import Backbone
from anchordlm.core.anchor_settings import Template
from anchordlm.core.canvas import Hole, Prompt, canvas_lengths
from anchordlm.core.decoding import Decoding
from anchordlm.core.task import Task
from anchordlm.policy.base import Context, Policy
from anchordlm.policy.card import PolicyCard
from anchordlm.policy.proposals import Candidate, Proposal, read_candidate, write_anchors
from anchordlm.policy.settings import PolicySettings
from anchordlm.utils.errors import InputError

_WEIGHTS = "network.safetensors"


class Samples(NamedTuple):
    """The proposals that a policy has sampled for a batch of tasks, with what GRPO's loss needs."""

    proposals: list[Proposal]  # the first task's group, then the second's, and so on
    log_probs: Tensor  # [task, sample], with gradients; a proposal that took several choices has their sum
    kl: Tensor  # the mean KL divergence from the policy's start, with gradients
    entropy: float


Sampler = Callable[[Sequence[Task], int, float, random.Random], Samples]  # (tasks, group size, temperature, rng)


class SamplingPolicy(Policy):
    """A policy that samples its own proposals in GRPO, and gives their log-probabilities.

    Subclass it if a proposal takes several choices, and define `sampler`, `greedy_proposals`, `new`, `load` and
    `write_weights`. For a single choice, `ChoicePolicy` is simpler.

    Attributes:
        network: The module that holds every weight that GRPO trains.
    """

    network: nn.Module

    @abstractmethod
    def sampler(self, context: Context, tasks: Sequence[Task]) -> Sampler:
        """Return `sample(batch, group_size, temperature, rng)`, which GRPO calls at each step with some of these tasks.

        That function returns `anchordlm.policy.choices.Samples`. It must draw only from `rng`, so that all processes
        agree and a run resumes exactly. Each process calls `sampler` once, before the weights change.
        """

    @classmethod
    def resolve(
        cls, settings: PolicySettings, tasks: Sequence[Task], templates: Mapping[str, Template]
    ) -> PolicySettings:
        if unused := settings.model_dump(include={"model", "lora", "size", "guesses"}, exclude_defaults=True):
            raise InputError(f"The policy {settings.kind} has no causal LM, so leave policy.{min(unused)} out.")
        return settings


class Distribution(NamedTuple):
    """A policy's distribution over one task's choices."""

    logits: Tensor
    start_logits: Tensor  # those that the KL penalty pulls towards
    proposal: Callable[[int], Proposal]  # returns the proposal of the choice with that index


def sample_from(
    distributions_of: Callable[[Sequence[Task]], list[Distribution]],
    tasks: Sequence[Task],
    group_size: int,
    temperature: float,
    rng: random.Random,
) -> Samples:
    """Sample a group of choices for each task. The KL divergence and the entropy are exact."""
    distributions = distributions_of(tasks)
    log_probs = [(each.logits / temperature).log_softmax(0) for each in distributions]
    picks = [rng.choices(range(len(row)), row.exp().tolist(), k=group_size) for row in log_probs]
    picked = torch.stack([row[indices] for row, indices in zip(log_probs, picks, strict=True)])
    proposals = [each.proposal(index) for each, indices in zip(distributions, picks, strict=True) for index in indices]
    starts = [(each.start_logits / temperature).log_softmax(0) for each in distributions]
    kl = torch.stack([row.exp() @ (row - start) for row, start in zip(log_probs, starts, strict=True)])
    return Samples(proposals, picked, kl.mean(), fmean(-(row.exp() @ row).item() for row in log_probs))


class ChoicePolicy(SamplingPolicy):
    """A policy that picks one of several candidates for each prompt, by the logits of your own network.

    Subclass it, define `new_network` and `choices`, and name the class in `policy.kind` as `file.py:Class`. GRPO,
    saving and loading are done for you. Set `grpo.learning_rate`, whose default suits a language model. It has no warm
    start, and takes no `policy.model` and none of TRL's options.

    Examples:
        >>> class Opening(ChoicePolicy):
        ...     def new_network(self):
        ...         return torch.nn.Embedding(1, 2)
        ...
        ...     def choices(self, backbone, prompt):
        ...         return [Candidate(), Candidate([Anchor("def", 0)])], self.network.weight[0]
    """

    @abstractmethod
    def new_network(self) -> nn.Module:
        """Return the untrained `network`. It is also called before saved weights are loaded into it."""

    @abstractmethod
    def choices(self, backbone: Backbone, prompt: Prompt) -> tuple[Sequence[Candidate], Tensor]:
        """Return a prompt's candidates, and a 1-D tensor from `self.network` with a finite logit for each."""

    def flops(self, backbone: Backbone, prompt: Prompt) -> int:
        """Return the cost of one call of `choices`, for the results. By default it is two FLOPs for each weight."""
        return 2 * sum(weight.numel() for weight in self.network.parameters())

    @classmethod
    def new(cls, settings: PolicySettings, backbone: Backbone, decoding: Decoding) -> Self:
        policy = cls(PolicyCard.new(settings, backbone, decoding))
        policy.network = policy.new_network().to(backbone.device)
        return policy

    @classmethod
    def load(cls, folder: Path, card: PolicyCard, device: torch.device, trainable: bool) -> Self:
        policy = cls(card)
        policy.network = policy.new_network().to(device)
        load_model(policy.network, folder / _WEIGHTS)
        return policy

    def write_weights(self, folder: Path) -> None:
        save_model(self.network, str(folder / _WEIGHTS))

    def greedy_proposals(self, context: Context, prompts: Sequence[Prompt | Task]) -> list[Proposal]:
        self.network.eval()
        proposals = []
        for prompt in context.backbone.codec.prompts(prompts):
            candidates, logits = self._checked_choices(context.backbone, prompt)
            proposals.append(self._proposal(context, prompt, candidates, int(logits.argmax())))
        return proposals

    def sampler(self, context: Context, tasks: Sequence[Task]) -> Sampler:
        start = copy(self)
        start.network = deepcopy(self.network).eval().requires_grad_(False)

        def distribution(prompt: Prompt) -> Distribution:
            candidates, logits = self._checked_choices(context.backbone, prompt)
            _, start_logits = start.choices(context.backbone, prompt)
            return Distribution(logits, start_logits, partial(self._proposal, context, prompt, candidates))

        return partial(sample_from, lambda batch: list(map(distribution, context.backbone.codec.prompts(batch))))

    def _checked_choices(self, backbone: Backbone, prompt: Prompt) -> tuple[Sequence[Candidate], Tensor]:
        candidates, logits = self.choices(backbone, prompt)
        if not candidates or logits.shape != (len(candidates),):
            raise InputError(
                f"{type(self).__name__}.choices must give some candidates and one logit for each, but it gave "
                f"{len(candidates)} candidates and logits of shape {tuple(logits.shape)}."
            )
        return candidates, logits

    def _proposal(self, context: Context, prompt: Prompt, candidates: Sequence[Candidate], index: int) -> Proposal:
        candidate, lengths = candidates[index], canvas_lengths(prompt, context.decoding.length)
        length = candidate.length or lengths[-1]
        if length in lengths:
            proposal = read_candidate(candidate, context.backbone.codec, length, context.limits)
        else:
            proposal = Proposal(write_anchors(candidate.anchors), invalid="wrong_length")
        if isinstance(prompt, Hole) and prompt.is_open and not proposal.invalid:
            proposal = replace(proposal, length=candidate.length)
        return replace(proposal, flops=self.flops(context.backbone, prompt))
