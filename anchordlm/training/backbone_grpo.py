"""Train a backbone by GRPO on its own rollouts, with DiffuCoder's, d1's or ESPO's estimate of their likelihood.

The old and reference scores share the update's masks. Unlike in DiffuCoder, the reference stays the starting weights.
Rollouts with anchors are our own addition.
"""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import set_seed
from trl.trainer.utils import disable_dropout_in_model

from anchordlm.backbones.backbone import Backbone
from anchordlm.backbones.spec import BackboneSpec
from anchordlm.core.task import Task, with_hole_length
from anchordlm.policy.loading import load_policy
from anchordlm.policy.proposals import Proposal
from anchordlm.rewards.grader import Grade, verdict_rates
from anchordlm.rollouts.engine import RolloutEngine
from anchordlm.rollouts.ranking import count_known, known_mean
from anchordlm.training import estimators
from anchordlm.training.backbone_sft import BackboneTrainer
from anchordlm.training.loop import Examples, StageRun, task_order
from anchordlm.training.settings import ORACLE, Reinforce
from anchordlm.training.starting_model import starting_model
from anchordlm.utils import distributed
from anchordlm.utils.digests import derive_seed

MicroBatch = dict[str, Any]  # what one forward and backward pass takes


def reinforce(
    stage: StageRun[Reinforce],
    tasks: Sequence[Task],
    spec: BackboneSpec,
    make_engine: Callable[[Backbone], RolloutEngine],
    destination: Path,
    card: Mapping[str, Any],
) -> None:
    """Run the stage and save the backbone with `card`. `make_engine` is given the backbone that is being trained."""
    settings = stage.settings
    set_seed(stage.seed)
    model, spec = starting_model(stage.device, settings, spec)
    disable_dropout_in_model(model)  # old and new scores must differ by the update alone
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    engine = make_engine(Backbone(model, spec.codec, spec.decoding, spec.weights))
    for weight in trained:  # a `Backbone` freezes its model
        weight.requires_grad_()
    trainer = _GrpoTrainer(stage, model, spec, RolloutSampler(settings, stage.seed, engine, tasks))
    stage.run(trainer, settings.iterations)
    method = {"objective": f"grpo/{Path(settings.estimator).name}", "labels": "none"}
    trainer.save_backbone(destination, {**card, **method})


class RolloutSampler:
    """Draws rollouts with their advantages. A draw depends only on its number and the weights, so a run resumes."""

    def __init__(self, settings: Reinforce, seed: int, engine: RolloutEngine, tasks: Sequence[Task]) -> None:
        self.settings, self.seed, self.tasks = settings, seed, tasks
        self.estimator = estimators.find_estimator(settings.estimator)
        self.groups = settings.batch_size // settings.group_size
        self.order = task_order(len(tasks), self.groups * settings.steps, seed)
        folder, backbone = settings.anchors, engine.backbone
        self.policy = load_policy(folder, backbone.device, backbone=backbone) if folder and folder != ORACLE else None
        limits = self.policy.card.limits if self.policy else engine.limits
        # The weights change, and the update scores the whole canvas, so there is no cache and no early stop.
        decoding = settings.sampling(engine.decoding)
        self.engine = replace(engine, decoding=decoding, limits=limits, stop_early=False, cache=None)

    def draw(self, number: int) -> tuple[list[list[MicroBatch]], list[Grade], Tensor]:
        """Return this process's micro-batches for each update of a draw, and all processes' grades and advantages."""
        settings, codec, seed = self.settings, self.engine.backbone.codec, derive_seed(self.seed, "rl", number)
        share = settings.batch_size // distributed.size()
        ours = range(share * distributed.rank(), share * (distributed.rank() + 1))
        tasks = [self.tasks[self.order[number * self.groups + row // settings.group_size]] for row in ours]
        seeds = [derive_seed(seed, row) for row in ours]
        batch = distributed.on_each(lambda: self.engine.run(tasks, seeds, partial(self._propose, seed)))
        grades = [grade for part in distributed.gather(batch.grades) for grade in part]
        rewards = [grade.reward for grade in grades]
        advantages = estimators.backbone_advantages(rewards, settings.group_size, settings.baseline)
        prompts = (
            codec.prompt(with_hole_length(task, len(rollout.token_ids)))
            for task, rollout in zip(tasks, batch.rollouts, strict=True)
        )
        canvases = [codec.canvas(prompt, self.engine.decoding.length) for prompt in prompts]
        rows = list(zip(canvases, batch.rollouts, strict=True))
        updates, size = [], share // settings.accumulation
        for iteration in range(settings.iterations):
            noise = random.Random(derive_seed(seed, "noise", iteration)).uniform(*estimators.NOISE)
            rng = random.Random(derive_seed(seed, "masks", iteration, ours.start))
            updates.append(
                [
                    {
                        "views": estimators.lay_out(self.estimator, rows[start : start + size], codec, noise, rng),
                        "advantage": advantages[ours.start + start :][:size, None].float(),
                    }
                    for start in range(0, share, size)
                ]
            )
        return updates, grades, advantages

    def _propose(self, seed: int, tasks: Sequence[Task]) -> list[Proposal]:
        """Propose the same anchors for a whole group, so that its advantages measure the backbone alone."""
        engine = self.engine
        rngs = {task: random.Random(derive_seed(seed, "anchors", task.task_id)) for task in tasks}
        chosen = [task for task in rngs if self.settings.anchors and rngs[task].random() < self.settings.anchored_share]
        if self.policy:
            proposals = engine.policy_proposer(self.policy)(chosen)
        else:
            proposals = [
                engine.checked_proposal(task, engine.spans(task, task.reference, rngs[task])) for task in chosen
            ]
        by_task = dict(zip(chosen, proposals, strict=True))
        return [by_task.get(task, Proposal("")) for task in tasks]


class _GrpoTrainer(BackboneTrainer):
    def __init__(self, stage: StageRun[Reinforce], model: Any, spec: BackboneSpec, sampler: RolloutSampler) -> None:
        # The data set only counts the steps. Rollouts take the place of its examples.
        super().__init__(stage, model, spec, train_dataset=Examples(lambda index: {"index": index}, stage.settings))
        self.sampler, self.settings = sampler, stage.settings
        self.trained = [weight for weight in model.parameters() if weight.requires_grad]
        # The KL term's reference is a copy of only the trained weights, taken before any checkpoint is read.
        self.reference = [weight.detach().clone() for weight in self.trained] if self.settings.beta else []
        self.updates: list[list[MicroBatch]] = []

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        super().get_batch_samples(epoch_iterator, num_batches, device)
        number, iteration = divmod(self.state.global_step, self.settings.iterations)
        if not iteration:
            with self.accelerator.autocast():
                self._draw(number)
        return self.updates[iteration], None

    @torch.no_grad()
    def _draw(self, number: int) -> None:
        model = self.sampler.engine.backbone.model.eval()
        self.sampler.engine = self.sampler.engine.during(self.state)
        self.updates, grades, advantages = self.sampler.draw(number)
        parts = [part for update in self.updates for part in update]

        def score(part: MicroBatch) -> Tensor:
            return estimators.token_scores(model, **{key: each.to(model.device) for key, each in part["views"].items()})

        tokens = sum(distributed.gather(sum(part["views"]["weights"].any(1).sum().item() for part in self.updates[0])))
        for index, part in enumerate(parts):
            part["tokens"] = max(1, tokens) / self.settings.accumulation / distributed.size()
            if index >= self.settings.accumulation:  # in the first update the scores are their own old ones
                part["old"] = score(part)
        if self.reference:
            self._swap_with_reference()
            try:
                for part in parts:
                    part["reference"] = score(part)
            finally:
                self._swap_with_reference()
        rewards = [grade.reward for grade in grades]
        is_flat = ~advantages.view(-1, self.settings.group_size).any(1)
        self.note(
            reward=known_mean(rewards),
            **verdict_rates(grades),
            unscored=1 - count_known(rewards) / len(grades),
            frac_reward_zero_std=is_flat.double().mean(),
        )

    def _swap_with_reference(self) -> None:
        torch.clear_autocast_cache()
        for weight, other in zip(self.trained, self.reference, strict=True):
            weight.data, other.data = other.data, weight.data

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Return the mean loss over the whole batch's tokens, or for a sequence-level estimator over its rollouts."""
        scores, counted = estimators.token_scores(model, **inputs["views"]), inputs["views"]["weights"].any(1)
        old, reference = (inputs.get(name, scores.detach()) for name in ("old", "reference"))
        terms = scores, old, reference, inputs["advantage"], self.settings.clip
        if self.sampler.estimator.is_sequence_level:
            lengths, count = counted.sum(1, keepdim=True).clamp(min=1), len(scores)
            losses = estimators.sequence_losses(*terms, lengths)
            change = (scores - old).sum(1, keepdim=True) / lengths
        else:
            by_token, divergences = estimators.token_losses(*terms)
            losses = by_token[counted], divergences[counted]
            change, count = scores - old, inputs["tokens"]
        loss, divergence = (term.sum() / count for term in losses)
        self.note(kl=divergence, clipped=((change.exp() - 1).abs() > self.settings.clip).sum() / count)
        return loss + self.settings.beta * divergence
