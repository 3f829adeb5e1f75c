"""The `generate` command."""

from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from anchordlm.backbones.codec import Codec
from anchordlm.backbones.description import describe
from anchordlm.backbones.loading import load_backbone
from anchordlm.cli.text import plain
from anchordlm.core.canvas import Anchor, Hole, Prompt, Rollout, read_hole
from anchordlm.core.decoding import Decoding
from anchordlm.denoising.sampler import check_cache
from anchordlm.policy.card import read_policy_card
from anchordlm.policy.format import Proposal
from anchordlm.policy.policy import load_policy
from anchordlm.rollouts.engine import RolloutEngine
from anchordlm.utils.devices import float32_on_cpu
from anchordlm.utils.errors import InputError

_FRAMES = 8


def generate_one(
    text: str,
    system: str | None,
    decoding: Decoding,
    name: str | None,
    options: dict[str, Any],
    policy: Path | None,
    typed: list[str],
    seed: int,
    any_length: bool,
) -> None:
    if policy and typed:
        raise InputError("Give --policy or --anchor, not both.")
    prompt: Prompt = read_hole(text)
    if any_length:
        if not isinstance(prompt, Hole):
            raise InputError("--any-length is for a hole. Mark one in the prompt with <hole>.")
        prompt = replace(prompt, length="auto")
    if system is not None:
        if isinstance(prompt, Hole):
            raise InputError("A hole gets no chat template, so it takes no --system. Put that text before the hole.")
        prompt = [{"role": "system", "content": system}, {"role": "user", "content": text}]
    anchors = [_read_anchor(text) for text in typed]
    if policy:
        card = read_policy_card(policy)
        options = options if name else card.backbone_options | options
        name, decoding = name or card.backbone, decoding.over(card.decoding)
    if name is None:
        raise InputError("Name a model with --backbone, or a trained policy with --policy.")
    checkpoint = describe(name, options.get("family"), options.get("adapter"), options.get("chat"))
    codec, decoding = checkpoint.codec, decoding.over(checkpoint.decoding)
    check_cache(decoding, checkpoint.family is not None)
    codec.canvas(prompt, decoding.length)  # these raise on bad input, before the weights load
    codec.pin(anchors, decoding.length)
    decoding.check_steps(decoding.length)

    console, engine = Console(stderr=True, highlight=False), RolloutEngine(load_backbone(name, **options), decoding)
    if policy:
        engine = replace(engine, limits=card.limits)
    with float32_on_cpu(options["dtype"] == "float32"):
        proposer = engine.policy_proposer(load_policy(policy)) if policy else lambda _: [Proposal("", tuple(anchors))]
    (proposal,), (rollout,), _, _ = engine.run([prompt], seed, proposer)
    if policy:
        note = f" ({proposal.invalid}, so no anchor is used)" if proposal.invalid else ""
        console.print(plain(f"The policy proposes: {proposal.text}{note}"))
    steps = max(rollout.set_at)
    for step in sorted({round(steps * frame / _FRAMES) for frame in range(_FRAMES + 1)}):
        console.rule(f"step {step} of {steps}", align="left", style="dim")
        console.print(_frame(rollout, codec, step))
    console.rule(style="dim")
    for anchor in rollout.cut_off:
        console.print(plain(f"The reply ends before position {anchor.position}, so {anchor.text!r} is cut off."))
    print(plain(rollout.text).plain)


def _read_anchor(typed: str) -> Anchor:
    position, _, text = typed.partition(":")
    if not position.strip().isdecimal() or not text:
        raise InputError(f"--anchor takes POSITION:TEXT, as in '12:while', not {typed!r}.")
    return Anchor(text, int(position))


def _frame(rollout: Rollout, codec: Codec, step: int) -> Text:
    """The canvas after `step`: masks shaded, end tokens as dots, anchors highlighted and new tokens green."""

    def look(position: int) -> str:
        if rollout.set_at[position] > step:
            return "\N{LIGHT SHADE}"
        if rollout.token_ids[position] in codec.end_ids:
            return "\N{MIDDLE DOT}"
        return {step: "green", 0: "bold reverse"}.get(rollout.set_at[position], "none")

    frame, pieces = Text(), codec.pieces(rollout.token_ids)
    for style, positions in groupby(range(len(rollout.token_ids)), look):
        run = [pieces[position] or "" for position in positions]
        frame += Text(style * len(run), "dim") if len(style) == 1 else plain("".join(run), style)
    return frame
