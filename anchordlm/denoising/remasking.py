"""ReMDM (Wang et al., 2025): a set token may go back to being a mask. Alpha is the share that is visible."""

import torch
from torch import Tensor

from anchordlm.core.decoding import Decoding

_RATES = {"cap": 0.008, "rescale": 0.015, "confidence": 1.0, "loop": 0.02}


def chances(decoding: Decoding, step: int, steps: Tensor) -> tuple[Tensor, Tensor]:
    """For rows that take `steps` over this block: the chance of a mask being set, and of a token being masked.

    Under `confidence`, the second is for the whole block, and `spread` shares it out.
    """
    now, then = (1 - (step + ahead) / steps for ahead in (0, 1))
    visible, visible_then = _alpha(decoding, now), _alpha(decoding, then)
    most = ((1 - visible_then) / visible.clamp(min=1e-9)).clamp(0, 1)
    rate = _RATES[str(decoding.remask)] if decoding.remask_rate is None else decoding.remask_rate
    back = rate * most if decoding.remask in ("rescale", "confidence") else most.clamp(max=rate)
    if decoding.remask == "loop":
        back = back * ((decoding.loop_end < now) & (now <= decoding.loop_start))
    staying = visible if decoding.remask == "confidence" else (1 - back) * visible
    return ((visible_then - staying) / (1 - visible)).where(then > 0, 1.0), back * (then > 0)


def spread(confidence: Tensor, visible: Tensor) -> Tensor:
    """[row, position]: the less sure the model was of a token when it set it, the greater its share."""
    return (-confidence).masked_fill(~visible, -torch.inf).softmax(-1).nan_to_num(0)


def _alpha(decoding: Decoding, time: Tensor) -> Tensor:
    if decoding.remask != "loop":
        return 1 - time
    level = decoding.loop_visible
    rising, closing = level * (1 - time) / (1 - decoding.loop_start), 1 - time * (1 - level) / decoding.loop_end
    return rising.clamp(max=level).where(time > decoding.loop_end, closing)
