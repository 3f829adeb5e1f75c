"""Scores for the tokens of a rollout, which RL uses in place of the log-probabilities that a DLM can't give.

A score is a weighted sum of a token's log-probabilities on a few masked views of its canvas. An anchor's tokens are
given, like the prompt's: they are never masked, and have no score.
"""

import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from anchordlm.backbones.backbone import logits_at
from anchordlm.backbones.codec import Codec
from anchordlm.core.canvas import Canvas, Rollout
from anchordlm.training.masked_diffusion import collate
from anchordlm.utils.errors import InputError
from anchordlm.utils.plugins import check_name, find

NOISE = (0.2, 0.8)  # DiffuCoder draws the share of masks from this range
_PROMPT_NOISE = 0.15  # d1's
_ESPO_PAIRS = 2


class View(NamedTuple):
    masked: list[int]  # columns of the row
    weight: float


# Given the columns of the prompt, those that the backbone filled, a noise level and a generator, it draws views.
Estimator = Callable[[Sequence[int], Sequence[int], float, random.Random], Sequence[tuple[Sequence[int], float]]]


def coupled(given: Sequence[int], written: Sequence[int], noise: float, rng: random.Random) -> list[View]:
    """DiffuCoder's: the whole answer masked, and two masks that are each other's complement."""
    first = [column for column in written if rng.random() < noise]
    return _with_whole(written, first, sorted(set(written) - set(first)), noise)


def independent(given: Sequence[int], written: Sequence[int], noise: float, rng: random.Random) -> list[View]:
    first = [column for column in written if rng.random() < noise]
    return _with_whole(written, first, [column for column in written if rng.random() >= noise], noise)


def d1(given: Sequence[int], written: Sequence[int], noise: float, rng: random.Random) -> list[View]:
    return [View([*(column for column in given if rng.random() < _PROMPT_NOISE), *written], 1)]


def espo(given: Sequence[int], written: Sequence[int], noise: float, rng: random.Random) -> list[View]:
    """Pairs of complementary masks, of a uniformly drawn size. A rollout's scores add up to an estimate of its ELBO."""
    views = []
    for _ in range(_ESPO_PAIRS):
        order, count = rng.sample(written, len(written)), rng.randint(0, len(written))
        for masked in (order[:count], order[count:]):
            views.append(View(masked, (len(written) + 1) / max(1, len(masked)) / (2 * _ESPO_PAIRS)))
    return views


def _with_whole(written: Sequence[int], first: list[int], second: list[int], noise: float) -> list[View]:
    return [View(list(written), 1 / 2), View(first, 1 / (2 * noise)), View(second, 1 / (2 * (1 - noise)))]


ESTIMATORS: dict[str, Estimator] = {"coupled": coupled, "independent": independent, "d1": d1, "espo": espo}


def find_estimator(name: str) -> Estimator:
    """A user's own is tried once, so that a wrong one shows before any weights load."""
    if check_name(name, ESTIMATORS, "reinforce.estimator") in ESTIMATORS:
        return ESTIMATORS[name]
    estimator = find("estimator", name)
    try:
        count_views(estimator)
    except Exception as error:
        raise InputError(
            f"The estimator {name} must take (given, written, noise, rng), and return a list of (masked columns, "
            f"weight). It raised {error!r}."
        ) from error
    return estimator


def count_views(estimator: Estimator) -> int:
    views = [View(list(masked), float(weight)) for masked, weight in estimator([0, 1], [2, 3], 0.5, random.Random(0))]
    if not views:
        raise ValueError("no view was returned")
    return len(views)


def lay_out(
    estimator: Estimator, rollouts: Sequence[tuple[Canvas, Rollout]], codec: Codec, noise: float, rng: random.Random
) -> dict[str, Tensor]:
    """[rollout, view, column]. Tokens after the first end token are masked like the rest, and only ESPO counts them."""
    rows, count = [], count_views(estimator)
    for canvas, rollout in rollouts:
        clean, start = torch.tensor([*canvas.before, *rollout.token_ids, *canvas.after]), len(canvas.before)
        written = [start + at for at, step in enumerate(rollout.set_at) if step]
        counted = torch.zeros(len(clean))
        counted[written] = 1
        if estimator is not espo:
            counted[start + codec.kept(rollout.token_ids) :] = 0
        given = [*range(start), *range(start + canvas.length, canvas.size)]
        views = estimator(given, written, noise, rng)
        if len(views) != count:
            raise InputError(f"The estimator gave {len(views)} views and also {count}. Give the same number each time.")
        for columns, weight in views:
            masked = torch.zeros(len(clean), dtype=torch.bool)
            masked[list(columns)] = True
            outputs = {"targets": clean, "weights": weight * counted * masked}
            rows.append(
                {"input_ids": clean.masked_fill(masked, codec.mask_id), "attention_mask": torch.ones_like(clean)}
                | {name: each.roll(-1) if codec.shift else each for name, each in outputs.items()}
            )
    return {name: each.unflatten(0, (len(rollouts), -1)) for name, each in collate(rows, codec.pad_id).items()}


def token_scores(model: Any, input_ids: Tensor, attention_mask: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """[rollout, column], from what `lay_out` gives. With two masks it is 1.5 times a log-probability."""
    flat = weights.flatten(0, 1)
    places = flat.nonzero(as_tuple=True)
    logits = logits_at(model, input_ids.flatten(0, 1), attention_mask.flatten(0, 1), places[0], places[1])
    scores = -cross_entropy(logits.float(), targets.flatten(0, 1)[places], reduction="none") * flat[places]
    return torch.zeros_like(flat).index_put(places, scores).view_as(weights).sum(1)


def advantages(rewards: Sequence[float | None], baseline: str) -> list[float]:
    """Of one group. A rollout with no reward gets 0, and is no part of the others' baseline."""
    known = [reward for reward in rewards if reward is not None]
    if len(set(known)) < 2:
        return [0.0] * len(rewards)
    scale = len(known) / (len(known) - 1) if baseline == "leave_one_out" else 1
    return [0.0 if reward is None else scale * (reward - sum(known) / len(known)) for reward in rewards]


def token_losses(
    scores: Tensor, old: Tensor, reference: Tensor, advantage: Tensor, clip: float
) -> tuple[Tensor, Tensor]:
    """GRPO's clipped loss, and its estimate of the KL divergence from the reference."""
    ratio, gap = (scores - old).exp(), reference - scores
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage), gap.exp() - gap - 1


def sequence_losses(
    scores: Tensor, old: Tensor, reference: Tensor, advantage: Tensor, clip: float, lengths: Tensor
) -> tuple[Tensor, Tensor]:
    """ESPO's, [rollout, 1]. The ratio is that of whole rollouts' ELBOs per token, and the divergence is quadratic."""
    now, before, start = (each.sum(1, keepdim=True) for each in (scores, old, reference))
    losses, _ = token_losses(now / lengths, before / lengths, now / lengths, advantage, clip)
    return losses, (now - start).square() / (2 * lengths)
