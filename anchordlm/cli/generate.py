"""The terminal side of `generate`: reading a prompt, showing the canvas, and printing the text."""

import json
import re
import sys
from contextlib import nullcontext
from itertools import groupby
from pathlib import Path

from rich.console import Console
from rich.text import Text

from anchordlm.backbones.codec import Codec
from anchordlm.cli.output import plain
from anchordlm.core.canvas import HOLE, Anchor, Hole, Rollout, read_hole
from anchordlm.denoising import diffusion_of
from anchordlm.policy.proposals import Proposal
from anchordlm.utils.errors import InputError
from anchordlm.utils.files import reading_text
from anchordlm.utils.logging import visible
from anchordlm.workflows.generate import Generator, Request, outputs, read_rows, save_outputs

_FRAMES = 8
_MAX_PROMPT_BYTES = 10_000_000


def read_prompt(file: str, hint: str) -> tuple[str, str]:
    """Read a file, or standard input for "-". Return the prompt for the model, and the original text.

    The prompt has plain line breaks and no byte-order mark. Unless it has a hole, it loses its final line break.
    `hint` is added to the error for an empty file.
    """
    name = "Standard input" if file == "-" else file
    with reading_text(name), nullcontext(sys.stdin.buffer) if file == "-" else Path(file).open("rb") as stream:
        content = stream.read(_MAX_PROMPT_BYTES + 1)
        if len(content) > _MAX_PROMPT_BYTES:
            raise InputError(f"{name} holds over {_MAX_PROMPT_BYTES:,} bytes, far more than a prompt can be.")
        original = content.decode()
    text = original.removeprefix("\N{BOM}").replace("\r\n", "\n")
    if not text.strip():
        raise InputError(f"{name} holds no prompt.{hint}")
    return text if HOLE in text else text.removesuffix("\n"), original


def parse_anchor(typed: str) -> Anchor:
    position, _, text = typed.partition(":")
    if not position.strip().removeprefix("-").isdecimal() or not text:
        raise InputError(f"--anchor takes POSITION:TEXT, as in '12:while' or '-1:</answer>', not {typed!r}.")
    return Anchor(text, int(position))


def generate_many(request: Request, data: str, out: Path | None, batch_size: int) -> None:
    generator = Generator(request)
    rows = read_rows(generator, "/dev/stdin" if data == "-" else data)
    if out:
        save_outputs(generator, rows, batch_size, out)
        return
    for line in outputs(generator, rows, batch_size):
        print(json.dumps(line), flush=True)


def generate_one(request: Request, text: str, original: str) -> None:
    """Denoise one prompt and print its text. With --complete, print `original` with its hole filled."""
    prompt = read_hole(text)
    for flag, is_given in (("--any-length", request.any_length), ("--complete", request.complete)):
        if is_given and not isinstance(prompt, Hole):
            raise InputError(f"{flag} is for a hole. Mark one in the prompt with <hole>.")
    generator = Generator(request)
    ((proposal, rollout),) = generator.run([generator.row(prompt)])
    _show_denoising(generator, proposal, rollout)
    if request.complete:
        sys.stdout.buffer.write(_fill_hole(original, visible(rollout.text)))  # as bytes, whatever the locale
        if sys.stdout.isatty():
            print()
    else:
        print(visible(rollout.text))


def _fill_hole(original: str, filling: str) -> bytes:
    """Put `filling` in the hole of a text, with the line break of the hole's own line. No other byte changes."""
    before, _, after = original.partition(HOLE)
    line = after.partition("\n")[0] if "\n" in after else before.rpartition("\n")[0]
    if line.endswith("\r"):
        filling = re.sub(r"\r?\n", "\r\n", filling)
    return (before + filling + after).encode()


def _show_denoising(generator: Generator, proposal: Proposal, rollout: Rollout) -> None:
    console = Console(stderr=True, highlight=False)
    if generator.request.policy:
        note = f" ({proposal.invalid}, so no anchor is used)" if proposal.invalid else ""
        console.print(plain(f"The policy proposes: {proposal.text}{note}"))
    steps = max(rollout.set_at, default=0)
    for step in sorted({round(steps * frame / _FRAMES) for frame in range(_FRAMES + 1)}):
        console.rule(f"step {step} of {steps}", align="left", style="dim")
        console.print(_canvas_after(step, rollout, generator.codec))
    console.rule(style="dim")
    if diffusion_of(generator.codec).revises_tokens(generator.decoding):
        console.print("Tokens may change on this canvas, so each is shaded until its last change.")
    for anchor in rollout.cut_off:
        console.print(plain(f"The reply ends before position {anchor.position}, so {anchor.text!r} is cut off."))


def _canvas_after(step: int, rollout: Rollout, codec: Codec) -> Text:
    """Draw the canvas with masks shaded, end tokens as dots, anchors highlighted and this step's tokens green."""
    cells = []
    for token, piece, set_at in zip(rollout.token_ids, codec.pieces(rollout.token_ids), rollout.set_at, strict=True):
        if set_at > step:
            cells.append(("dim", "\N{LIGHT SHADE}"))
        elif token in codec.end_ids:
            cells.append(("dim", "\N{MIDDLE DOT}"))
        else:
            cells.append(({step: "green", 0: "bold reverse"}.get(set_at, ""), piece or ""))
    runs = groupby(cells, key=lambda cell: cell[0])
    return Text.assemble(*(plain("".join(text for _, text in run), style) for style, run in runs))
