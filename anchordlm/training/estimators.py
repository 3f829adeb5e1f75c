"""The maths of GRPO: advantages, losses, and the scores that stand in for a diffusion model's log-probabilities.

A score is a weighted sum of a token's log-probabilities on a few masked views of its canvas. An anchor's tokens are
given, like the prompt's: they are never masked, and have no score.

`coupled` follows DiffuCoder (Gong et al., arXiv 2506.20639), and `independent` is its ablation. `d1` follows Zhao et
al. (arXiv 2504.12216). `espo` follows the code of ESPO (Ou et al., arXiv 2512.03759), except that each rollout draws
the size of its masks by itself. ESPO spreads the sizes evenly over the batch.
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
from anchordlm.denoising.diffusion import pad_examples
from anchordlm.utils.errors import InputError
from anchordlm.utils.plugins import check_name, find_function

NOISE = (0.2, 0.8)  # DiffuCoder draws the share of masks from this range
_PROMPT_NOISE = 0.15  # d1's
_ESPO_PAIRS = 2


class View(NamedTuple):
    masked: list[int]  # columns of the row
    weight: float


class Estimator(NamedTuple):
    # Given the prompt's columns, those that the backbone filled, a noise level and a generator, this draws views.
    draw_views: Callable[[Sequence[int], Sequence[int], float, random.Random], Sequence[tuple[Sequence[int], float]]]
    # Whether the loss is on a whole rollout's sum of scores, which then counts the filler after its end token too.
    is_sequence_level: bool = False

    def count_views(self) -> int:
        drawn = self.draw_views([0, 1], [2, 3], 0.5, random.Random(0))
        if not (views := [View(list(masked), float(weight)) for masked, weight in drawn]):
            raise ValueError("no view was returned")
        return len(views)


def coupled(given: Sequence[int], written: Sequence[int], noise: float, rng: random.Random) -> list[View]:
    """Draw DiffuCoder's views: the whole answer masked, and two masks that are each other's complement."""
    first = [column for column in written if rng.random() < noise]
    return _with_whole(written, first, sorted(set(written) - set(first)), noise)


def independent(given: Sequence[int], written: Sequence[int], noise: float, rng: random.Random) -> list[View]:
    """Draw views as `coupled` does, but with the two masks drawn apart."""
    first = [column for column in written if rng.random() < noise]
    return _with_whole(written, first, [column for column in written if rng.random() >= noise], noise)


def d1(given: Sequence[int], written: Sequence[int], noise: float, rng: random.Random) -> list[View]:
    """Draw d1's one view: the whole answer masked, and some of the prompt."""
    return [View([*(column for column in given if rng.random() < _PROMPT_NOISE), *written], 1)]


def espo(given: Sequence[int], written: Sequence[int], noise: float, rng: random.Random) -> list[View]:
    """Draw ESPO's pairs of complementary masks. A rollout's scores then add up to an estimate of its ELBO."""
    views = []
    for _ in range(_ESPO_PAIRS):
        order, count = rng.sample(written, len(written)), rng.randint(0, len(written))
        for masked in (order[:count], order[count:]):
            views.append(View(masked, (len(written) + 1) / max(1, len(masked)) / (2 * _ESPO_PAIRS)))
    return views


def _with_whole(written: Sequence[int], first: list[int], second: list[int], noise: float) -> list[View]:
    return [View(list(written), 1 / 2), View(first, 1 / (2 * noise)), View(second, 1 / (2 * (1 - noise)))]


ESTIMATORS = {
    "coupled": Estimator(coupled),
    "independent": Estimator(independent),
    "d1": Estimator(d1),
    "espo": Estimator(espo, is_sequence_level=True),
}


def find_estimator(name: str) -> Estimator:
    """Return the estimator of this name. A user's own is tried once, so a wrong one fails before any weights load."""
    if check_name(name, ESTIMATORS, "reinforce.estimator") in ESTIMATORS:
        return ESTIMATORS[name]
    estimator = Estimator(find_function("estimator", name))
    try:
        estimator.count_views()
    except Exception as error:
        raise InputError(
            f"The estimator {name} must take (given, written, noise, rng), and return a list of (masked columns, "
            f"weight). It raised {error!r}."
        ) from error
    return estimator


def lay_out(
    estimator: Estimator, rollouts: Sequence[tuple[Canvas, Rollout]], codec: Codec, noise: float, rng: random.Random
) -> dict[str, Tensor]:
    """Draw each rollout's views, and return the arguments of `token_scores`, each as [rollout, view, column]."""
    rows, count = [], estimator.count_views()
    for canvas, rollout in rollouts:
        clean, start = torch.tensor([*canvas.before, *rollout.token_ids, *canvas.after]), len(canvas.before)
        written = [start + at for at, step in enumerate(rollout.set_at) if step]
        counted = torch.zeros(len(clean))
        counted[written] = 1
        if not estimator.is_sequence_level:  # the filler is masked like the rest, but has no score
            counted[start + codec.kept(rollout.token_ids) :] = 0
        given = [*range(start), *range(start + canvas.length, canvas.size)]
        views = estimator.draw_views(given, written, noise, rng)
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
    return {name: each.unflatten(0, (len(rollouts), -1)) for name, each in pad_examples(rows, codec.pad_id).items()}


def token_scores(model: Any, input_ids: Tensor, attention_mask: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """Return the scores as [rollout, column]. With `coupled` or `independent` each is 1.5 times a log-probability."""
    flat = weights.flatten(0, 1)
    places = flat.nonzero(as_tuple=True)
    logits = logits_at(model, input_ids.flatten(0, 1), attention_mask.flatten(0, 1), places[0], places[1])
    scores = -cross_entropy(logits.float(), targets.flatten(0, 1)[places], reduction="none") * flat[places]
    return torch.zeros_like(flat).index_put(places, scores).view_as(weights).sum(1)


def advantages(rewards: Tensor, scale: str) -> Tensor:
    """Return each reward less its group's mean, as TRL does. Both are [group, sample], and a NaN reward gets 0.

    `scale` says whose standard deviation divides them: the "group"'s, the "batch"'s, or "none".
    """
    centred = rewards - rewards.nanmean(1, keepdim=True)
    if scale != "none":
        rows = rewards if scale == "group" else rewards.reshape(1, -1)
        squares = (rows - rows.nanmean(1, keepdim=True)).square().nansum(1, keepdim=True)
        centred = centred / ((squares / ((~rows.isnan()).sum(1, keepdim=True) - 1)).sqrt() + 1e-4)
    return centred.nan_to_num(0.0)


def backbone_advantages(rewards: Sequence[float | None], group_size: int, baseline: str) -> Tensor:
    """Return the unscaled advantages of consecutive groups. They are exactly 0 in a group whose rewards are equal."""
    groups = torch.tensor([torch.nan if each is None else each for each in rewards], dtype=torch.float64)
    groups = groups.view(-1, group_size)
    centred = advantages(groups, "none")
    if baseline == "leave_one_out":
        known = (~groups.isnan()).sum(1, keepdim=True).double()
        centred = centred * (known / (known - 1))
    varies = groups.nan_to_num(-torch.inf).amax(1) > groups.nan_to_num(torch.inf).amin(1)
    return centred.where(varies[:, None], 0).flatten()


def token_losses(
    scores: Tensor, old: Tensor, reference: Tensor, advantage: Tensor, clip: float
) -> tuple[Tensor, Tensor]:
    """Return GRPO's clipped loss, and its estimate of the KL divergence from the reference."""
    ratio, gap = (scores - old).exp(), reference - scores
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage), gap.exp() - gap - 1


def sequence_losses(
    scores: Tensor, old: Tensor, reference: Tensor, advantage: Tensor, clip: float, lengths: Tensor
) -> tuple[Tensor, Tensor]:
    """Return ESPO's loss and quadratic divergence, as [rollout, 1]. The ratio is that of the ELBOs per token."""
    now, before, start = (each.sum(1, keepdim=True) for each in (scores, old, reference))
    losses, _ = token_losses(now / lengths, before / lengths, now / lengths, advantage, clip)
    return losses, (now - start).square() / (2 * lengths)
