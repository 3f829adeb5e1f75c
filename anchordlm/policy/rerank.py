"""From a policy's guesses at a hole to anchors, by one pass of the backbone over the empty hole.

That pass ranks the guesses, together with the policy's own scores. Of the best, only what the backbone would not have
written is pinned. So the policy never counts the backbone's tokens, and a guess that tells it nothing is no anchor.
"""

from collections.abc import Mapping, Sequence

from torch import Tensor

from anchordlm.backbones.backbone import Backbone
from anchordlm.backbones.codec import Codec
from anchordlm.core.canvas import Anchor, Hole
from anchordlm.core.limits import AnchorLimits
from anchordlm.core.task import with_length
from anchordlm.denoising.placement import first_look
from anchordlm.policy.format import Proposal

_BACKBONE_WEIGHT = 0.5  # its log-probabilities are each token's alone, so they overstate its doubt about a whole guess


def choose(
    backbone: Backbone, holes: Sequence[Hole], guesses: Sequence[Mapping[str, float]], limits: AnchorLimits
) -> list[Proposal]:
    """`guesses` holds, for each hole, texts with their log-probabilities. Holes must state their lengths.

    An open hole takes the length of its likeliest guess.
    """
    codec = backbone.codec
    lengths = [_guessed_length(hole, scores, codec) for hole, scores in zip(holes, guesses, strict=True)]
    canvases = [codec.canvas(with_length(hole, length), 0) for hole, length in zip(holes, lengths, strict=True)]
    fitting = [
        {text: ids for text in hole_guesses if len(ids := codec.encode(text)) == canvas.length}
        for canvas, hole_guesses in zip(canvases, guesses, strict=True)
    ]
    spans = [list(hole_guesses.values()) for hole_guesses in fitting]
    looks = first_look(backbone, canvases, spans, None, backbone.first_passes)
    proposals = []
    for canvas, length, scores, hole_guesses in zip(canvases, lengths, guesses, fitting, strict=True):
        if not hole_guesses:
            proposals.append(Proposal(next(iter(scores), ""), invalid="wrong_length"))
            continue
        look = looks[canvas]
        chances = {text: look.of(ids).diagonal() for text, ids in hole_guesses.items()}
        _, best = max((scores[text] + _BACKBONE_WEIGHT * each.sum().item(), text) for text, each in chances.items())
        anchors = surprising_spans(hole_guesses[best], look.best - chances[best], codec, limits)
        flops = backbone.cost.forward(canvas.size, canvas.size, canvas.length)
        proposals.append(Proposal(best, anchors, flops=flops, passes=1, length=length))
    return proposals


def _guessed_length(hole: Hole, scores: Mapping[str, float], codec: Codec) -> int | None:
    sizes = (len(codec.encode(text)) for text in sorted(scores, key=lambda text: -scores[text]))
    return next((size for size in sizes if size in hole.lengths(0)), None) if hole.is_open else None


def surprising_spans(ids: list[int], surprise: Tensor, codec: Codec, limits: AnchorLimits) -> tuple[Anchor, ...]:
    """The spans with the most `surprise`, which is 0 where the token is the backbone's own first choice.

    Each begins and ends on a surprise, and tokenizes back to the same tokens.
    """
    values = surprise.tolist()
    places = [place for place, value in enumerate(values) if value > 0]
    spans = [range(first, last + 1) for first in places for last in places if 0 <= last - first < limits.max_tokens]
    taken: dict[range, Anchor] = {}
    for span in sorted(spans, key=lambda span: -sum(values[span.start : span.stop])):
        if len(taken) < limits.max_anchors and not any(place in other for other in taken for place in span):
            text = codec.continuation(ids[span.start : span.stop])
            if codec.encode(text) == ids[span.start : span.stop]:
                taken[span] = Anchor(text, span.start)
    return tuple(sorted(taken.values(), key=lambda anchor: anchor.position))
