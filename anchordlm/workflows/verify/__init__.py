"""The job behind `verify`: whether a checkpoint runs here as it was trained to, and at what cost."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from statistics import fmean
from typing import Any, NamedTuple

import torch

from anchordlm.backbones.backbone import Backbone
from anchordlm.core.canvas import Anchor, Rollout
from anchordlm.core.decoding import Decoding
from anchordlm.denoising.sampler import check_decoding, denoise
from anchordlm.evaluation.records import Meter
from anchordlm.utils.errors import InputError
from anchordlm.utils.logging import log
from anchordlm.workflows.verify.recovery import recover, rivals
from anchordlm.workflows.verify.samples import Sample

OK, FAULT, UNCLEAR = "ok", "FAULT", "unclear"
_LONGEST, _REPLIES = 64, 8
_LEAST_ACCURACY, _TIMES_CHANCE = 0.25, 2
_MARGIN, _LEAST_MARGIN = 0.15, 0.05  # between two losses that differ: a share of the lower one, and nats
_EXACT: dict[str, Any] = {"threshold": None, "cache": None, "trim": False, "edit_threshold": None}
_APPROXIMATE = [("threshold", 0.9), ("cache", "prefix"), ("cache", "dual"), ("trim", True)]


class Check(NamedTuple):
    name: str
    verdict: str
    detail: str


class Mode(NamedTuple):
    name: str
    tokens_per_second: float  # of the canvas
    forward_passes: float
    peak_memory: int | None
    same_replies: float  # the share that equal those with no approximation


class Findings(NamedTuple):
    checks: list[Check]
    replies: list[tuple[str, str]]
    modes: list[Mode]
    decoding: Decoding

    @property
    def has_fault(self) -> bool:
        return any(check.verdict == FAULT for check in self.checks)


def verify(backbone: Backbone, samples: Sequence[Sample], decoding: Decoding) -> Findings:
    """`decoding` holds changes to the backbone's own, whose length is cut to 64."""
    length = backbone.codec.uniform_canvas or min(_LONGEST, backbone.decoding.length)
    steps = backbone.decoding.steps and -(-backbone.decoding.steps * length // backbone.decoding.length)
    decoding = decoding.over(Decoding(length=length, steps=steps).over(backbone.decoding))
    check_decoding(decoding, backbone.codec, backbone.is_decoder)
    log.info("Recovering hidden tokens, as the backbone is loaded and in other ways.")
    checks = list(_recovery_checks(backbone, samples))
    log.info("Writing replies, with and without each approximate mode.")
    prompts = [sample.prompt for sample in samples[:_REPLIES]]
    checks += [_batch_check(backbone, prompts, decoding), _anchor_check(backbone, samples[0], decoding)]
    rollouts, modes = _time_modes(backbone, prompts, decoding)
    if backbone.codec.tokenizer.chat_template and backbone.codec.end_ids:
        ended = sum(_has_ended(backbone, rollout) for rollout in rollouts)
        detail = f"{ended} of {len(rollouts)} end within {decoding.length} tokens"
        would_fit = any(len(backbone.codec.encode(sample.reply)) < decoding.length for sample in samples[:_REPLIES])
        detail += "" if ended or would_fit else ", and neither does a reference; raise `length`"
        checks.append(Check("replies end", OK if ended else FAULT if would_fit else UNCLEAR, detail))
    replies = [(prompt, rollout.text) for prompt, rollout in zip(prompts, rollouts, strict=True)]
    return Findings(checks, replies, modes, decoding)


def _recovery_checks(backbone: Backbone, samples: Sequence[Sample]) -> Iterator[Check]:
    ours = recover(backbone, samples)
    is_high = ours.accuracy >= max(_LEAST_ACCURACY, _TIMES_CHANCE * ours.chance)
    detail = f"{ours.accuracy:.0%} of hidden tokens, where chance is {ours.chance:.0%}; the loss is {ours.loss:.2f}"
    yield Check("recovery", OK if is_high else FAULT, detail)
    for setting, tried in groupby(rivals(backbone, samples), key=lambda rival: rival[0]):
        _, change, loss = min(tried, key=lambda rival: rival[2])
        differs = abs(loss - ours.loss) > max(_LEAST_MARGIN, _MARGIN * min(loss, ours.loss))
        verdict = UNCLEAR if not differs else OK if loss > ours.loss else FAULT
        yield Check(setting, verdict, f"with {change} the loss is {loss:.2f}")


def _batch_check(backbone: Backbone, prompts: list[str], decoding: Decoding) -> Check:
    """In one step, since a rounding that changes one token changes all later steps."""
    length = min(decoding.length, decoding.block or backbone.codec.block or decoding.length)
    one_step = Decoding(length=length, steps=1).over(decoding)
    together, alone = (denoise(backbone, prompts, one_step, batch_size=size) for size in (None, 1))
    pairs = zip(together, alone, strict=True)
    same = fmean(ours == theirs for a, b in pairs for ours, theirs in zip(a.token_ids, b.token_ids, strict=True))
    least = 0.98 if backbone.dtype == torch.float32 else 0.8
    return Check("batching", OK if same >= least else FAULT, f"{same:.0%} of tokens are the same alone and in a batch")


def _anchor_check(backbone: Backbone, sample: Sample, decoding: Decoding) -> Check:
    first, *_, last = 2 * sample.reply.split()
    anchors = [Anchor(first, 0), Anchor(f" {last}", -1)]
    (rollout,) = denoise(backbone, [sample.prompt], Decoding(snap=0).over(decoding), [anchors])
    text = rollout.text.casefold().strip()  # some tokenizers have no capitals
    holds = text.startswith(first.casefold()) and text.endswith(last.casefold())
    return Check("anchors", OK if holds else FAULT, f"the reply is to open with {first!r} and close with {last!r}")


def _has_ended(backbone: Backbone, rollout: Rollout) -> bool:
    """By an end token, or by an end that is spelled out."""
    codec = backbone.codec
    return not codec.end_ids.isdisjoint(rollout.token_ids) or codec.decode(rollout.token_ids[:-1]) == rollout.text


def _time_modes(backbone: Backbone, prompts: list[str], decoding: Decoding) -> tuple[list[Rollout], list[Mode]]:
    """Returns the rollouts of `decoding` itself. The first mode has no approximation."""
    changes = {"exact": _EXACT}
    if Decoding(**_EXACT).over(decoding) != decoding.over(decoding):
        changes["as set"] = {}
    for key, value in _APPROXIMATE:
        if key != "cache" or not backbone.codec.block:  # a block model's cache is exact, and always on
            changes[f"{key}={value}".lower()] = _EXACT | {key: value}
    replies, modes = {}, []
    for name, change in changes.items():
        try:
            changed = Decoding(**change).over(decoding)
            check_decoding(changed, backbone.codec, backbone.is_decoder)
        except InputError:
            continue
        meter = Meter(str(backbone.device))
        replies[name] = rollouts = denoise(backbone, prompts, changed)
        speed = len(prompts) * decoding.length / meter.lap()
        same = fmean(ours.text == theirs.text for ours, theirs in zip(rollouts, replies["exact"], strict=True))
        modes.append(Mode(name, speed, fmean(rollout.forward_passes for rollout in rollouts), meter.peak(), same))
    return replies.get("as set", replies["exact"]), modes
