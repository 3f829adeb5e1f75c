"""One forward pass, and what a batch's positions then propose under the rules for end tokens."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from anchordlm.backbones.backbone import GROWING_HOLE
from anchordlm.core.decoding import Decoding
from anchordlm.denoising.batch import Batch, View
from anchordlm.denoising.noise import uniform
from anchordlm.denoising.orders import Proposals, propose

_LAST_TIME = 0.001  # Dream's time runs from 1 down to this


class Proposing:
    def __init__(
        self,
        batch: Batch,
        decoding: Decoding,
        seeds: Sequence[int],
        unended: Sequence[int],
        first: Sequence[Tensor] | None = None,
    ) -> None:
        """`first` holds each row's states on its canvas as it starts, if that pass is already made."""
        self.batch, self.decoding = batch, decoding
        self.seeds = batch.upload(np.array(seeds, dtype=np.int64))[:, None]
        self.unended = batch.upload(np.array(unended))
        self.first = pad_sequence(list(first), batch_first=True) if first else None

    def ask(
        self,
        view: View,
        asked: Tensor,
        count: int,
        passes: Tensor,
        elapsed: Tensor | None = None,
        may_grow: Tensor | None = None,
    ) -> Proposals:
        """[row, position], for the `count` positions that are `asked` about.

        For each row, `passes` counts those that it has made, and `elapsed` is the share of its time that has gone.
        """
        batch, decoding, end = self.batch, self.decoding, self.batch.backbone.codec.end_id
        rows, positions = asked.nonzero_static(size=count).unbind(1)
        noise = torch.zeros(count, 2, device=batch.device)
        if decoding.is_random:
            draws = 2 * passes[rows] + torch.arange(2, device=batch.device)
            noise = uniform(self.seeds[rows], draws, positions[:, None])
        parts, done = [], 0
        states = batch.states(view, rows, positions) if self.first is None else self.first[rows, positions]
        self.first = None
        holes = batch.holes[rows] | (positions < self.unended[rows])
        if may_grow is not None:
            holes = holes.long().masked_fill(may_grow[rows], GROWING_HOLE)
        for logits in batch.backbone.predictions(states, holes):
            these = slice(done, done := done + len(logits))
            if decoding.suppress_end == "ban" and end is not None:
                logits[:, end] = -torch.inf
            if decoding.eos_penalty and elapsed is not None and end is not None:
                logits[:, end] += decoding.eos_penalty * ((1 - _LAST_TIME) * elapsed[rows[these]] + _LAST_TIME).log()
            parts.append(propose(logits, decoding, positions[these], noise[these]))
        tokens, confidence, priority, log_prob = map(torch.cat, zip(*parts, strict=True))
        if decoding.order in ("anchors", "uncertain_anchors"):
            priority = priority + batch.backbone.anchor_tokens[tokens]
        elif decoding.order == "anchor_weights":
            priority = states[:, -1].float()
        if decoding.suppress_end == "last":
            is_end = batch.is_end(tokens)
            confidence, priority = confidence.masked_fill(is_end, 0), priority.masked_fill(is_end, -1e30)
        return Proposals(
            *(
                values.new_zeros(asked.shape).index_put_((rows, positions), values)
                for values in (tokens, confidence, priority, log_prob)
            )
        )


def choose(proposals: Proposals, masks: Tensor, quota: Tensor, threshold: float | None) -> Tensor:
    """[row, position]: each row's first `quota` masks in order, and any other that is as likely as `threshold`."""
    scores = proposals.priority.masked_fill(~masks, -torch.inf)
    chosen = scores.argsort(dim=1, descending=True, stable=True).argsort(dim=1) < quota
    return masks & (chosen | (proposals.confidence >= threshold) if threshold else chosen)
