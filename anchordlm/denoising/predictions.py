"""Turn logits into the token that each position would take, and into the order in which positions are set."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from anchordlm.backbones.backbone import States
from anchordlm.core.decoding import Decoding, Order
from anchordlm.denoising.batch import Batch, View
from anchordlm.denoising.diffusion import PinnedCanvas, TopTokens

# SplitMix64's constants (Steele, Lea and Flood, 2014), as signed 64-bit integers.
_GAMMA, _FIRST, _SECOND = (value - 2**64 for value in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
_LAST_TIME = 0.001  # Dream's time runs from 1 down to this
_NEARER_SIDE, _FARTHER_SIDE, _FADING, _LEFTWARD = 0.25, 0.5, 0.7, 0.01  # the weights of the order `context`


class TokenPredictions(NamedTuple):
    """The token that each position would take, and how sure the model is of it."""

    tokens: Tensor
    confidence: Tensor  # the token's probability
    priority: Tensor  # the highest are set first
    log_prob: Tensor  # the token's, under the model's own distribution

    def choose(self, masks: Tensor, quota: Tensor, threshold: float | None) -> Tensor:
        """Return where to set tokens: each row's first `quota` masks by priority, and any as likely as `threshold`."""
        scores = self.priority.masked_fill(~masks, -torch.inf)
        chosen = scores.argsort(dim=1, descending=True, stable=True).argsort(dim=1) < quota
        if threshold:
            chosen |= self.confidence >= threshold
        return masks & chosen


class TokenPredictor:
    """Runs the backbone on a batch, and predicts tokens under the decoding's rules for end tokens."""

    def __init__(self, batch: Batch, decoding: Decoding, rows: Sequence[PinnedCanvas]) -> None:
        self.batch, self.decoding = batch, decoding
        self.seeds = batch.upload(np.array([row.seed for row in rows], dtype=np.int64))[:, None]
        self.min_lengths = batch.upload(np.array([row.min_length for row in rows]))

    def predict(
        self,
        view: View,
        asked: Tensor,
        count: int,
        passes: Tensor,
        elapsed: Tensor | None = None,
        may_expand: Tensor | None = None,
        first_pass: Sequence[States] = (),
    ) -> TokenPredictions:
        """Predict at the `count` positions where `asked` is true. That and the results are [row, position].

        For each row, `passes` counts its passes so far, `elapsed` is the share of its time that has gone, and
        `may_expand` says whether it may write DreamOn's expand token. `first_pass` holds the states of the view's rows,
        if the pass is made already.
        """
        batch, backbone, decoding = self.batch, self.batch.backbone, self.decoding
        rows, positions = asked.nonzero_static(size=count).unbind(1)
        noise = torch.zeros(count, 2, device=batch.device)
        if decoding.is_random:
            draws = 2 * passes[rows] + torch.arange(2, device=batch.device)
            noise = uniform(self.seeds[rows], draws, positions[:, None])
        if first_pass:
            states = _stacked(first_pass).at(view.places_of(rows), positions)
        else:
            states = batch.states(view, rows, positions)
        text_only = batch.is_hole[rows] | (positions < self.min_lengths[rows])
        parts = []
        for chunk in backbone.chunks(count):
            expands = None if may_expand is None else may_expand[rows[chunk]]
            logits = backbone.writable(backbone.head(states.hidden[chunk]), text_only[chunk], expands)
            self._discourage_end(logits, elapsed, rows[chunk])
            parts.append(predict_tokens(logits, decoding, positions[chunk], noise[chunk]))
        flat = TokenPredictions(*map(torch.cat, zip(*parts, strict=True)))
        return self._ranked(flat, states.anchor_weights, view, rows, positions)

    def from_top_tokens(self, view: View, asked: Tensor, count: int, tops: Sequence[TopTokens]) -> TokenPredictions:
        """Return what `predict` would for the first step of the view's rows, where `needs_only_top_tokens` holds."""
        rows, positions = asked.nonzero_static(size=count).unbind(1)
        tables = (pad_sequence(list(map(torch.tensor, column)), batch_first=True) for column in zip(*tops, strict=True))
        tokens, confidence = (self.batch.upload(table.numpy())[view.places_of(rows), positions] for table in tables)
        priority = _priority(self.decoding.order, confidence[:, None], confidence, positions, confidence)
        return self._ranked(
            TokenPredictions(tokens, confidence, priority, confidence.log()), None, view, rows, positions
        )

    def _discourage_end(self, logits: Tensor, elapsed: Tensor | None, rows: Tensor) -> None:
        decoding, end = self.decoding, self.batch.backbone.codec.end_id
        if end is None:
            return
        if decoding.suppress_end == "ban":
            logits[:, end] = -torch.inf
        if decoding.eos_penalty and elapsed is not None:
            logits[:, end] += decoding.eos_penalty * ((1 - _LAST_TIME) * elapsed[rows] + _LAST_TIME).log()

    def _ranked(
        self, predictions: TokenPredictions, weights: Tensor | None, view: View, rows: Tensor, positions: Tensor
    ) -> TokenPredictions:
        """Apply the orders that need more than the logits, and lay the predictions out as [row, position]."""
        tokens, confidence, priority, log_prob = predictions
        if self.decoding.order in ("anchors", "uncertain_anchors"):
            priority = priority + self.batch.backbone.anchor_tokens[tokens]
        elif self.decoding.order == "anchor_weights":
            assert weights is not None
            priority = weights.float()
        elif self.decoding.order == "context":
            priority = priority + context_bonus(self.batch.free, self._visible(view))[rows, positions]
        if self.decoding.suppress_end == "last":
            is_end = self.batch.is_end(tokens)
            confidence, priority = confidence.masked_fill(is_end, 0), priority.masked_fill(is_end, -1e30)
        flat, shape = (tokens, confidence, priority, log_prob), self.batch.free.shape
        return TokenPredictions(*(each.new_zeros(shape).index_put_((rows, positions), each) for each in flat))

    def _visible(self, view: View) -> Tensor:
        """Return how far each row's pass sees, counted from the start of its response. A suffix lies past the end."""
        batch = self.batch
        seen, starts = batch.upload(view.seen), batch.columns[:, 0]
        return (seen if view.rows is None else starts.index_put((view.rows,), seen)) - starts


def needs_only_top_tokens(decoding: Decoding) -> bool:
    """Return whether a step reads nothing of a position but its likeliest token and that token's probability."""
    changes_logits = decoding.tempered or decoding.suppress_end or decoding.eos_penalty
    return not (decoding.is_random or changes_logits or decoding.order in ("margin", "entropy", "anchor_weights"))


def context_bonus(free: Tensor, visible: Tensor) -> Tensor:
    """Return, as [row, position], what the order `context` adds to a token's probability.

    It favours the left, nearness to a set token, and set tokens on both sides. CORD's best fixed rule is reported to
    favour such things. The formula is our own design, with weights chosen on the generated env's validation tasks.

    The prompt stands just before position 0, and any suffix just after a row's last position. Only tokens in a row's
    first `visible` positions count.
    """
    positions = torch.arange(free.shape[1] + 1.0, device=free.device)
    is_set = ~pad(free, (0, 1)) & (positions < visible[:, None])
    left = positions - positions.where(is_set, -1).cummax(1).values
    right = positions.where(is_set, torch.inf).flip(1).cummin(1).values.flip(1) - positions
    nearer, farther = _FADING ** (left.minimum(right) - 1), _FADING ** (left.maximum(right) - 1)
    return (_NEARER_SIDE * nearer + _FARTHER_SIDE * farther - _LEFTWARD * positions)[:, :-1]


def _stacked(rows: Sequence[States]) -> States:
    weights = [row.anchor_weights for row in rows if row.anchor_weights is not None]
    hidden = pad_sequence([row.hidden for row in rows], batch_first=True)
    return States(hidden, pad_sequence(weights, batch_first=True) if weights else None)


def predict_tokens(logits: Tensor, decoding: Decoding, positions: Tensor, noise: Tensor) -> TokenPredictions:
    """Choose each position's token. `noise` is [position, 2]: uniform numbers for the token and the random order."""
    temperature, drawn = decoding.temperature, None
    if temperature > 0 or decoding.tempered:
        drawn = distribution(logits, temperature or 1.0, decoding.top_p)
    tokens = draw(drawn, noise[:, 0]) if drawn is not None and temperature else logits.argmax(-1)
    unchanged = temperature == 1 and decoding.top_p == 1
    ranked = drawn if drawn is not None and (decoding.tempered or unchanged) else logits.softmax(-1)
    confidence = ranked.gather(-1, tokens[:, None]).squeeze(-1)
    scores = _priority(decoding.order, ranked, confidence, positions, noise[:, 1])
    own = confidence
    if ranked is drawn and not unchanged:
        own = logits.softmax(-1).gather(-1, tokens[:, None]).squeeze(-1)
    # A low temperature makes every token look certain, so a threshold goes by the model's own probability.
    has_threshold = decoding.sure_from or decoding.edits
    return TokenPredictions(tokens, own if has_threshold else confidence, scores, own.clamp(min=1e-37).log())


def distribution(logits: Tensor, temperature: float, top_p: float) -> Tensor:
    """Return softmax(logits / temperature), cut to the likeliest tokens that hold `top_p` of it. Ties all stay."""
    if temperature != 1:
        logits = (logits - logits.amax(-1, keepdim=True)).div_(max(temperature, torch.finfo(logits.dtype).tiny))
    probabilities = logits.softmax(-1)
    if top_p == 1:
        return probabilities
    ordered = probabilities.sort(-1, descending=True).values
    last = (ordered.cumsum(-1) < top_p).sum(-1, keepdim=True).clamp_(max=ordered.shape[-1] - 1)
    probabilities.masked_fill_(probabilities < ordered.gather(-1, last), 0)
    return probabilities.div_(probabilities.sum(-1, keepdim=True))


def draw(probabilities: Tensor, noise: Tensor) -> Tensor:
    """Draw a token for each row, by inverting the CDF at one uniform number."""
    cdf = probabilities.cumsum(-1)
    tokens = torch.searchsorted(cdf, noise[:, None] * cdf[:, -1:], right=True).clamp_(max=cdf.shape[-1] - 1)
    if probabilities.is_cuda:  # it sums in parallel, and rounding can give a banned token a sliver of the CDF
        tokens = tokens.where(probabilities.gather(-1, tokens) > 0, probabilities.argmax(-1, keepdim=True))
    return tokens.squeeze(-1)


def _priority(order: Order, probabilities: Tensor, confidence: Tensor, positions: Tensor, noise: Tensor) -> Tensor:
    if order in ("confidence", "anchors", "anchor_weights", "context"):  # `TokenPredictor` adds the rest
        return confidence
    if order == "uncertain_anchors":
        return -confidence
    if order == "random":
        return noise
    if order == "left_to_right":
        return -positions.float()
    if order == "margin":
        best, second = probabilities.topk(2).values.unbind(-1)
        return best - second
    return probabilities.clamp(min=1e-30).log_().mul_(probabilities).sum(-1)


def uniform(seeds: Tensor, draw: Tensor | int, positions: Tensor) -> Tensor:
    """Return a float32 in [0, 1) for each seed and position. Each value of `draw` gives fresh numbers.

    They are hashes, with no generator's state, so a row's numbers don't depend on its neighbours.
    """
    bits = _mix(_mix(_mix(seeds) + draw) + positions)
    return _shift(bits, 40).to(torch.float32) / 2**24


def _mix(state: Tensor) -> Tensor:
    state = state + _GAMMA
    state = (state ^ _shift(state, 30)) * _FIRST
    state = (state ^ _shift(state, 27)) * _SECOND
    return state ^ _shift(state, 31)


def _shift(state: Tensor, bits: int) -> Tensor:
    """Shift right and fill with zeros. torch's own shift copies the sign."""
    return (state >> bits) & ((1 << (64 - bits)) - 1)
