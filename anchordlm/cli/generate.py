"""The `generate` command."""

import json
import re
import sys
from contextlib import nullcontext
from itertools import groupby
from pathlib import Path

from rich.console import Console
from rich.text import Text

from anchordlm.backbones.codec import Codec
from anchordlm.cli.text import plain
from anchordlm.core.canvas import HOLE, Anchor, Hole, Rollout, read_hole
from anchordlm.utils.errors import InputError
from anchordlm.utils.files import reading_text
from anchordlm.utils.text import visible
from anchordlm.workflows.generate import Generator, Request, outputs, read_rows, save_outputs

_FRAMES = 8
_MOST_BYTES = 10_000_000  # of one prompt


def read_prompt(file: str) -> tuple[str, str]:
    """Read a file, or standard input for "-". Return the prompt that the model is given, and the text as it was saved.

    The prompt has plain line breaks and no byte-order mark. With no hole, it loses the line break that ends it.
    """
    name = "Standard input" if file == "-" else file
    with reading_text(name), nullcontext(sys.stdin.buffer) if file == "-" else Path(file).open("rb") as stream:
        if len(content := stream.read(_MOST_BYTES + 1)) > _MOST_BYTES:
            raise InputError(f"{name} holds over {_MOST_BYTES:,} bytes, far more than a prompt can be.")
        saved = content.decode()
    text = saved.removeprefix("\N{BOM}").replace("\r\n", "\n")
    return text if HOLE in text else text.removesuffix("\n"), saved


def fill_hole(saved: str, filling: str) -> bytes:
    """Put `filling` in the hole of a text, with the line break of the hole's own line. No other byte changes."""
    before, _, after = saved.partition(HOLE)
    line = after.partition("\n")[0] if "\n" in after else before.rpartition("\n")[0]
    if line.endswith("\r"):
        filling = re.sub(r"\r?\n", "\r\n", filling)
    return (before + filling + after).encode()


def generate_many(request: Request, data: str, out: Path | None, batch_size: int) -> None:
    generator = Generator(request)
    rows = read_rows(generator, "/dev/stdin" if data == "-" else data)
    if out:
        save_outputs(generator, rows, batch_size, out)
        return
    for line in outputs(generator, rows, batch_size):
        print(json.dumps(line), flush=True)


def generate_one(request: Request, text: str, saved: str) -> None:
    """`saved` is the text as its file holds it, for --complete."""
    prompt = read_hole(text)
    for flag, is_given in (("--any-length", request.any_length), ("--complete", request.complete)):
        if is_given and not isinstance(prompt, Hole):
            raise InputError(f"{flag} is for a hole. Mark one in the prompt with <hole>.")
    generator, console = Generator(request), Console(stderr=True, highlight=False)
    ((proposal, rollout),) = generator.run([generator.row(prompt)])
    if request.policy:
        note = f" ({proposal.invalid}, so no anchor is used)" if proposal.invalid else ""
        console.print(plain(f"The policy proposes: {proposal.text}{note}"))
    steps = max(rollout.set_at)
    for step in sorted({round(steps * frame / _FRAMES) for frame in range(_FRAMES + 1)}):
        console.rule(f"step {step} of {steps}", align="left", style="dim")
        console.print(_frame(rollout, generator.codec, step))
    console.rule(style="dim")
    if generator.decoding.edits or generator.decoding.remask or generator.codec.uniform_canvas:
        console.print("Tokens may change on this canvas, and each is shaded until it does so for the last time.")
    for anchor in rollout.cut_off:
        console.print(plain(f"The reply ends before position {anchor.position}, so {anchor.text!r} is cut off."))
    if request.complete and isinstance(prompt, Hole):
        sys.stdout.buffer.write(fill_hole(saved, visible(rollout.text)))  # as bytes, whatever the locale's encoding
        if sys.stdout.isatty():
            print()
    else:
        print(visible(rollout.text))


def read_anchor(typed: str) -> Anchor:
    position, _, text = typed.partition(":")
    if not position.strip().removeprefix("-").isdecimal() or not text:
        raise InputError(f"--anchor takes POSITION:TEXT, as in '12:while' or '-1:</answer>', not {typed!r}.")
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
