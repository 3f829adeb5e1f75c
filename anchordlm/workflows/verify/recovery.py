"""How well a backbone recovers hidden tokens: as it is loaded, and with each setting that may be wrong changed.

A checkpoint predicts best with the settings that it was trained with. So a change that predicts better shows a fault,
and one that predicts worse shows that such a fault would have been seen.
"""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anchordlm.backbones.backbone import Backbone
from anchordlm.backbones.gemma import Context, capped_logits
from anchordlm.workflows.verify.samples import Sample

_HIDDEN_SHARE = 0.25
_HIDDEN_TOKENS = 200  # at least, over all samples
_OTHER_MASKS = 6
_ROTARY_POWERS = (1 / 2, 3 / 4, 4 / 3, 2)  # a base of 10,000 becomes 100, 1,000, 215,000 and 100 million


class Recovery(NamedTuple):
    loss: float  # in nats for each hidden token
    accuracy: float
    chance: float  # the accuracy of always guessing the commonest of them


def recover(backbone: Backbone, samples: Sequence[Sample]) -> Recovery:
    """Every call hides the same tokens."""
    rng, losses, hits, hidden = random.Random(0), list[float](), list[bool](), list[int]()
    most = backbone.codec.block if backbone.codec.causal_context else backbone.codec.uniform_canvas  # in one pass
    while len(hidden) < _HIDDEN_TOKENS:
        for prompt, reply in samples:
            clean = backbone.codec.encode(reply)[:most]
            places = rng.sample(range(len(clean)), max(1, round(_HIDDEN_SHARE * len(clean))))
            log_probs = _logits(backbone, prompt, clean, places)[places].float().log_softmax(-1).cpu()
            targets = torch.tensor(clean)[places]
            losses += (-log_probs[range(len(places)), targets]).tolist()
            hits += (log_probs.argmax(-1) == targets).tolist()
            hidden += targets.tolist()
    return Recovery(fmean(losses), fmean(hits), max(Counter(hidden).values()) / len(hidden))


def rivals(backbone: Backbone, samples: Sequence[Sample]) -> Iterator[tuple[str, str, float]]:
    """For each other way to run it: the setting, how it was changed, and the loss then."""
    codec = backbone.codec

    def loss(**changes: Any) -> float:
        vars(changed := copy(codec)).update(changes)
        return recover(replace(backbone, codec=changed), samples).loss

    if not codec.uniform_canvas:
        yield "shift", f"shift={not codec.shift}", loss(shift=not codec.shift)
        names = {token: codec.tokenizer.convert_ids_to_tokens(token) for token in codec.special_ids - {codec.mask_id}}
        for token in sorted(names, key=lambda token: ("mask" not in str(names[token]).lower(), token))[:_OTHER_MASKS]:
            yield "mask token", f"{names[token]} as the mask", loss(mask_id=token)
    frequencies = [buffer for name, buffer in backbone.model.named_buffers() if name.endswith("inv_freq")]
    for power in _ROTARY_POWERS if frequencies else ():
        with _raised(frequencies, power):
            result = loss()
        yield "rotary base", f"the base to the power {power:.2g}", result
    if codec.tokenizer.chat_template:
        (plain := copy(codec.tokenizer)).chat_template = None
        yield "template", "no chat template", loss(tokenizer=plain)


@torch.no_grad()
def _logits(backbone: Backbone, prompt: str, clean: list[int], places: list[int]) -> Tensor:
    """[position in the reply, vocabulary]. End tokens fill the canvas, as they do in training."""
    codec = backbone.codec
    is_filled = codec.end_id is not None and codec.end_ids and codec.tokenizer.chat_template
    reply = clean + [codec.end_id or 0] * max(0, backbone.decoding.length - len(clean)) if is_filled else list(clean)
    canvas, rng = codec.canvas(prompt, len(reply)), random.Random(len(clean))
    for place in places:
        reply[place] = rng.randrange(len(codec.tokenizer)) if codec.uniform_canvas else codec.mask_id
    if not codec.uniform_canvas:
        return backbone.logits(torch.tensor([[*canvas.before, *reply, *canvas.after]]))[0, len(canvas.before) :]
    noisy = torch.tensor([reply[: codec.uniform_canvas]], device=backbone.device)
    return capped_logits(backbone.model, Context.of(backbone.model.model, [canvas.before]).decode(noisy)[0])


@contextmanager
def _raised(frequencies: list[Tensor], power: float) -> Iterator[None]:
    """Rotary frequencies are powers of the base, so raising them raises it."""
    originals = [buffer.clone() for buffer in frequencies]
    try:
        for buffer in frequencies:
            buffer.pow_(power)
        yield
    finally:
        for buffer, original in zip(frequencies, originals, strict=True):
            buffer.copy_(original)
