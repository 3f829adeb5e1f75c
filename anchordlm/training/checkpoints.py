"""Which of Trainer's checkpoints are whole."""

import json
import shutil
from pathlib import Path
from zipfile import is_zipfile

from safetensors import SafetensorError, safe_open

from anchordlm.utils import distributed
from anchordlm.utils.errors import InputError
from anchordlm.utils.logging import log
from anchordlm.utils.storage import write_text

COMPLETE = "complete"  # Trainer writes a checkpoint file by file; this marks a finished one, and lists the sizes


def newest_step(checkpoints: Path) -> int:
    """That of the newest whole checkpoint, or 0. Those that aren't whole are removed."""
    step = 0
    for checkpoint in filter(Path.is_dir, checkpoints.glob("checkpoint-*")):
        if not checkpoint.name.removeprefix("checkpoint-").isdecimal():
            raise InputError(
                f"Training would take {checkpoint} for an old checkpoint, and delete it. Move it out of that folder."
            )
        if _is_whole(checkpoint):
            step = max(step, int(checkpoint.name.removeprefix("checkpoint-")))
        else:
            shutil.rmtree(checkpoint)
    return step


def mark_complete(checkpoints: Path, step: int) -> None:
    """Once every process has written its part."""
    checkpoint = checkpoints / f"checkpoint-{step}"
    distributed.on_main(lambda: write_text(checkpoint / COMPLETE, json.dumps(_sizes(checkpoint))))


def _sizes(checkpoint: Path) -> dict[str, int]:
    files = (path for path in checkpoint.rglob("*") if path.is_file() and path.name != COMPLETE)
    return {str(path.relative_to(checkpoint)): path.stat().st_size for path in files}


def _is_whole(checkpoint: Path) -> bool:
    if not (checkpoint / COMPLETE).exists():
        return False
    try:
        listed = json.loads((checkpoint / COMPLETE).read_text() or "{}")  # earlier releases left it empty
    except ValueError:
        listed = {COMPLETE: None}
    damaged = [checkpoint / name for name, _ in listed.items() - _sizes(checkpoint).items()]
    if damaged := damaged if listed else [path for path in checkpoint.iterdir() if not _opens(path)]:
        log.warning("%s is cut short or missing, so that checkpoint is dropped.", min(damaged))
    return not damaged


def _opens(path: Path) -> bool:
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            safe_open(path, "pt")
    except (ValueError, SafetensorError):
        return False
    return path.suffix not in (".pt", ".pth") or is_zipfile(path)
