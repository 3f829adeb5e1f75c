"""Check that a checkpoint runs here as it was trained to, and measure its speed, for `anchordlm verify`.

A checkpoint recovers hidden tokens best with the settings that it was trained with. So a changed setting that
recovers them better shows a fault, and one that does worse shows that such a fault would have been found.

A change that does about as well is `unclear`, which is no fault. So a slightly wrong rotary base goes unnoticed, as
does a wrong template that still beats none. The checks are our own design, and their thresholds have not been tried on
a large model.
"""

import platform
import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anchordlm.backbones.backbone import Backbone
from anchordlm.backbones.loading import load_backbone
from anchordlm.backbones.spec import describe
from anchordlm.core.canvas import Anchor, Rollout
from anchordlm.core.decoding import Decoding
from anchordlm.core.task import Splits
from anchordlm.denoising import diffusion_of
from anchordlm.denoising.sampler import check_decoding, denoise
from anchordlm.evaluation.records import Meter
from anchordlm.store import versions
from anchordlm.utils.devices import dtype_name
from anchordlm.utils.errors import InputError
from anchordlm.utils.logging import log

OK, FAULT, UNCLEAR = "ok", "FAULT", "unclear"
_MAX_LENGTH, _MAX_REPLIES, _MAX_SAMPLES = 64, 8, 32
_HIDDEN_SHARE, _MIN_HIDDEN_TOKENS = 0.25, 200
_MIN_ACCURACY, _MIN_TIMES_CHANCE = 0.25, 2
_MARGIN_SHARE, _MARGIN_NATS = 0.15, 0.05  # two losses differ if their gap exceeds both; the share is of the lower one
_OTHER_MASKS = 6
_ROTARY_POWERS = (1 / 2, 3 / 4, 4 / 3, 2)  # a base of 10,000 becomes 100, 1,000, 215,000 and 100 million
_EXACT: dict[str, Any] = {"threshold": None, "cache": None, "trim": False, "window": None, "edit_threshold": None}
_APPROXIMATE = [("threshold", 0.9), ("cache", "prefix"), ("cache", "dual"), ("trim", True)]


class Sample(NamedTuple):
    prompt: str
    reply: str


# Prompts and replies that any general backbone should find easy.
GENERAL = [
    Sample("What is the capital of France? Answer in one short sentence.", "The capital of France is Paris."),
    Sample("What is 2 plus 3? Answer in one short sentence.", "The sum of 2 and 3 is 5."),
    Sample(
        "Write a Python function that adds up a list. Give only the code.",
        "def add_up(numbers):\n    total = 0\n    for number in numbers:\n        total += number\n    return total",
    ),
    Sample(
        "Name the days of the week.",
        "The days of the week are Monday, Tuesday, Wednesday, Thursday, Friday, Saturday and Sunday.",
    ),
    Sample(
        "Why does it get dark at night?",
        "The Earth turns on its axis once a day. At night your side of the Earth faces away from the Sun, so the light "
        "of the Sun cannot reach you. In the morning the Earth has turned far enough for you to see the Sun again.",
    ),
    Sample(
        "Write a Python function that counts the words of a text.",
        "def count_words(text):\n    counts = {}\n    for word in text.split():\n        if word not in counts:\n"
        "            counts[word] = 0\n        counts[word] += 1\n    return counts",
    ),
    Sample(
        "Tom has 12 apples and gives 5 apples to Anna. How many apples does he have left?",
        "Tom starts with 12 apples. He gives 5 apples to Anna, so we subtract 5 from 12. Since 12 - 5 = 7, Tom has 7 "
        "apples left.",
    ),
    Sample(
        "How do I make a cup of tea?",
        "First, boil some water in a kettle. Then put a tea bag in a cup and pour the hot water over it. Wait for a "
        "few minutes, take the tea bag out of the cup, and add milk or sugar if you like.",
    ),
]


class Check(NamedTuple):
    name: str
    verdict: str
    detail: str


class Mode(NamedTuple):
    name: str
    tokens_per_second: float  # counting the whole canvas
    forward_passes: float
    peak_memory: int | None
    same_replies: float  # the share of replies that equal those of exact decoding


class Findings(NamedTuple):
    checks: list[Check]
    replies: list[tuple[str, str]]
    modes: list[Mode]
    decoding: Decoding

    @property
    def faults(self) -> set[str]:
        return {check.name for check in self.checks if check.verdict == FAULT}


def samples_of(splits: Splits) -> list[Sample]:
    """Take samples from an env, training tasks first, since the question is whether it runs as it was trained."""
    tasks = [task for task in (*splits.train, *splits.validation, *splits.test) if task.reference and not task.hole]
    if len(tasks) < 2:
        raise InputError("verify needs prompts with reference answers. Name another --env, or leave it out.")
    return [Sample(task.shown, task.reference) for task in tasks[:_MAX_SAMPLES]]  # type: ignore[arg-type]


def verify_checkpoint(
    model: str, options: dict[str, Any], samples: Sequence[Sample], decoding: Decoding
) -> tuple[dict[str, str], Findings]:
    """Load a backbone with `load_backbone`'s options and verify it. Return how it was run, and the findings."""
    spec = describe(model, options["family"], chat=options["chat"])
    check_decoding(decoding.over(spec.decoding), spec.codec, spec.is_decoder)
    backbone = load_backbone(model, **options, cuda_graphs=False)
    findings = verify(backbone, samples, decoding)
    codec, device, installed = backbone.codec, backbone.device, versions()
    family = spec.family.name if spec.family else "masked LM"
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} {device.type}"
    mask = "none"
    if diffusion_of(codec).has_masks:
        mask = f"{codec.tokenizer.convert_ids_to_tokens(codec.mask_id)} ({codec.mask_id})"
    settings = findings.decoding.model_dump(exclude_defaults=True)
    setup = {
        "model": f"{backbone.name}, revision {backbone.revision or 'unknown'}",
        "run as": f"{family}, shift={codec.shift}, mask {mask}, {dtype_name(backbone.dtype)} on {hardware}",
        "decoding": " ".join(f"{key}={value}" for key, value in settings.items()),
        "versions": ", ".join(f"{name} {installed[name]}" for name in ("anchordlm", "torch", "transformers", "python")),
    }
    return setup, findings


def verify(backbone: Backbone, samples: Sequence[Sample], decoding: Decoding) -> Findings:
    """Run every check. `decoding` holds changes to the backbone's own decoding, whose length is cut to 64 tokens."""
    length = backbone.codec.canvas_size or min(_MAX_LENGTH, backbone.decoding.length)
    steps = backbone.decoding.steps and -(-backbone.decoding.steps * length // backbone.decoding.length)
    decoding = decoding.over(Decoding(length=length, steps=steps).over(backbone.decoding))
    check_decoding(decoding, backbone.codec, backbone.is_decoder)
    log.info("Recovering hidden tokens, with the backbone's settings and with others.")
    checks = list(_recovery_checks(backbone, samples))
    log.info("Writing replies, with and without each approximate mode.")
    prompts = [sample.prompt for sample in samples[:_MAX_REPLIES]]
    checks += [_batch_check(backbone, prompts, decoding), _anchor_check(backbone, samples[0], decoding)]
    rollouts, modes = _time_modes(backbone, prompts, decoding)
    if backbone.codec.tokenizer.chat_template and backbone.codec.end_ids:
        checks.append(_ending_check(backbone, samples[:_MAX_REPLIES], rollouts, decoding.length))
    replies = [(prompt, rollout.text) for prompt, rollout in zip(prompts, rollouts, strict=True)]
    return Findings(checks, replies, modes, decoding)


def _recovery_checks(backbone: Backbone, samples: Sequence[Sample]) -> Iterator[Check]:
    loss, accuracy, chance = _recover(backbone, samples)
    is_high = accuracy >= max(_MIN_ACCURACY, _MIN_TIMES_CHANCE * chance)
    detail = f"{accuracy:.0%} of hidden tokens, where chance is {chance:.0%}; the loss is {loss:.2f}"
    yield Check("recovery", OK if is_high else FAULT, detail)
    for setting, losses in _losses_with_other_settings(backbone, samples).items():
        change, other = min(losses.items(), key=lambda item: item[1])
        verdict = UNCLEAR
        if abs(other - loss) > max(_MARGIN_NATS, _MARGIN_SHARE * min(other, loss)):
            verdict = OK if other > loss else FAULT
        yield Check(setting, verdict, f"with {change} the loss is {other:.2f}")


def _recover(backbone: Backbone, samples: Sequence[Sample]) -> tuple[float, float, float]:
    """Hide some of each reply's tokens, the same ones on every call, and predict them.

    Return the loss in nats a token, the accuracy, and the accuracy of always guessing the commonest hidden token.
    """
    rng, losses, hits, hidden = random.Random(0), list[float](), list[bool](), list[int]()
    one_pass = backbone.codec.block if backbone.codec.causal_context else backbone.codec.canvas_size
    while len(hidden) < _MIN_HIDDEN_TOKENS:
        for prompt, reply in samples:
            clean = backbone.codec.encode(reply)[:one_pass]
            positions = rng.sample(range(len(clean)), max(1, round(_HIDDEN_SHARE * len(clean))))
            log_probs = _logits(backbone, prompt, clean, positions)[positions].float().log_softmax(-1).cpu()
            targets = torch.tensor(clean)[positions]
            losses += (-log_probs[range(len(positions)), targets]).tolist()
            hits += (log_probs.argmax(-1) == targets).tolist()
            hidden += targets.tolist()
    return fmean(losses), fmean(hits), max(Counter(hidden).values()) / len(hidden)


@torch.no_grad()
def _logits(backbone: Backbone, prompt: str, clean: list[int], positions: list[int]) -> Tensor:
    """Return [reply position, vocabulary] with `positions` hidden. End tokens fill the canvas, as in training."""
    codec = backbone.codec
    reply = list(clean)
    if codec.end_id is not None and codec.end_ids and codec.tokenizer.chat_template:
        reply += [codec.end_id] * (backbone.decoding.length - len(clean))
    canvas, rng = codec.canvas(prompt, len(reply)), random.Random(len(clean))
    return diffusion_of(codec).recovery_logits(backbone, canvas, reply, positions, rng)


def _losses_with_other_settings(backbone: Backbone, samples: Sequence[Sample]) -> dict[str, dict[str, float]]:
    """Return, for each setting that could be wrong, the recovery loss after each change to it."""
    codec, losses = backbone.codec, defaultdict[str, dict[str, float]](dict)

    def loss(**codec_changes: Any) -> float:
        changed = copy(codec)
        vars(changed).update(codec_changes)
        return _recover(replace(backbone, codec=changed), samples)[0]

    if diffusion_of(codec).has_masks:
        losses["shift"][f"shift={not codec.shift}"] = loss(shift=not codec.shift)
        names = {token: codec.tokenizer.convert_ids_to_tokens(token) for token in codec.special_ids - {codec.mask_id}}
        for token in sorted(names, key=lambda token: ("mask" not in str(names[token]).lower(), token))[:_OTHER_MASKS]:
            losses["mask token"][f"{names[token]} as the mask"] = loss(mask_id=token)
    if frequencies := [buffer for name, buffer in backbone.model.named_buffers() if name.endswith("inv_freq")]:
        for power in _ROTARY_POWERS:
            with _raised(frequencies, power):
                losses["rotary base"][f"the base to the power {power:.2g}"] = loss()
    if codec.tokenizer.chat_template:
        tokenizer = copy(codec.tokenizer)
        tokenizer.chat_template = None
        losses["template"]["no chat template"] = loss(tokenizer=tokenizer)
    return losses


@contextmanager
def _raised(frequencies: list[Tensor], power: float) -> Iterator[None]:
    """Raise the rotary base to a power within the block. The frequencies are powers of it, so they are raised."""
    originals = [buffer.clone() for buffer in frequencies]
    try:
        for buffer in frequencies:
            buffer.pow_(power)
        yield
    finally:
        for buffer, original in zip(frequencies, originals, strict=True):
            buffer.copy_(original)


def _batch_check(backbone: Backbone, prompts: list[str], decoding: Decoding) -> Check:
    """Compare rows alone and in a batch, after one step, since a token that rounding changes alters later steps."""
    length = min(decoding.length, decoding.block or backbone.codec.block or decoding.length)
    one_step = Decoding(length=length, steps=1).over(decoding)
    together, alone = (denoise(backbone, prompts, one_step, batch_size=size) for size in (None, 1))
    pairs = zip(together, alone, strict=True)
    same = fmean(ours == theirs for a, b in pairs for ours, theirs in zip(a.token_ids, b.token_ids, strict=True))
    least = 0.98 if backbone.dtype == torch.float32 else 0.8
    return Check("batching", OK if same >= least else FAULT, f"{same:.0%} of tokens are the same alone and in a batch")


def _anchor_check(backbone: Backbone, sample: Sample, decoding: Decoding) -> Check:
    """Pin a reply's first and last words, or only a character of each if the words don't fit on the canvas."""
    reply = sample.reply.strip() or "a"
    words = reply.split()
    for first, last in ((words[0], words[-1]), (reply[0], reply[-1])):
        anchors = [Anchor(first, 0), Anchor(f" {last}", -1)]
        if backbone.codec.fits(anchors, decoding.length):
            break
    else:
        return Check("anchors", UNCLEAR, f"{first!r} and {last!r} can't both be pinned at length={decoding.length}")
    (rollout,) = denoise(backbone, [sample.prompt], Decoding(snap=0).over(decoding), [anchors])
    text = rollout.text.casefold().strip()  # some tokenizers have no capitals
    holds = text.startswith(first.casefold()) and text.endswith(last.casefold())
    return Check("anchors", OK if holds else FAULT, f"the reply is to open with {first!r} and close with {last!r}")


def _ending_check(backbone: Backbone, samples: Sequence[Sample], rollouts: Sequence[Rollout], length: int) -> Check:
    """Check that some reply ends, by an end token or by a stop that is spelled out."""
    codec = backbone.codec
    ended = sum(
        not codec.end_ids.isdisjoint(rollout.token_ids) or codec.decode(rollout.token_ids[:-1]) == rollout.text
        for rollout in rollouts
    )
    detail = f"{ended} of {len(rollouts)} end within {length} tokens"
    if ended or any(len(codec.encode(sample.reply)) < length for sample in samples):
        return Check("replies end", OK if ended else FAULT, detail)
    return Check("replies end", UNCLEAR, f"{detail}, and neither does a reference; raise `length`")


def _time_modes(backbone: Backbone, prompts: list[str], decoding: Decoding) -> tuple[list[Rollout], list[Mode]]:
    """Time exact decoding, and then each approximation. Also return the rollouts of `decoding` itself."""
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
