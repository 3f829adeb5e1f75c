"""Read what earlier releases stored about policies and their training. Each function returns today's form."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

from safetensors import SafetensorError, safe_open

from anchordlm.utils.digests import digest


def _kind_by_guesses(fields: Mapping[str, Any]) -> str:
    return "guesser" if fields.get("guesses") else "writer"


def policy_card(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Name the kind in a policy's card. Formats 1 and 2 never name it, and 3 and 4 may leave it to `guesses`."""
    return {**fields, "policy_kind": fields.get("policy_kind") or _kind_by_guesses(fields)}


def policy_section(section: Mapping[str, Any]) -> dict[str, Any]:
    """Name the kind in the `policy` section of a stored run's recipe, and drop `guesses: 0`, which meant no guesses."""
    migrated = {**section, "kind": section.get("kind") or _kind_by_guesses(section)}
    if migrated.get("guesses") == 0:
        del migrated["guesses"]
    return migrated


def training_tasks(lines: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Add `has_constraints` to the lines of training_tasks.jsonl. A special mark said so, or they had none."""
    special = digest(["marks with constraints"])
    has_constraints = any(special in line["marks"] for line in lines)
    return [
        {"has_constraints": has_constraints, **line, "marks": [mark for mark in line["marks"] if mark != special]}
        for line in lines
    ]


def checkpoint_sizes(checkpoint: Path, listing: str) -> dict[str, int | None]:
    """Parse a checkpoint's list of file sizes. Where that is empty, list each file that doesn't open, with no size."""
    if listing:
        return json.loads(listing)
    return {path.name: None for path in checkpoint.iterdir() if not _opens(path)}


def _opens(path: Path) -> bool:
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            safe_open(path, "pt")
    except (ValueError, SafetensorError):
        return False
    return path.suffix not in (".pt", ".pth") or is_zipfile(path)


def validation_points(points: Iterable[dict[str, Any]], rewards: str, without_imports: str) -> list[dict[str, Any]]:
    """Give validation points today's digest of the rewards, where they have none or one that omits imported modules."""
    return [
        point | {"rewards_digest": rewards} if point.get("rewards_digest") in (None, without_imports) else point
        for point in points
    ]


def muon_layers(model: Any, saved_matrices: int, present_matrices: int) -> list[Any]:
    """Return the layers that Muon trained in a checkpoint. With fewer matrices, it trained only `Linear` layers."""
    import torch

    if saved_matrices == present_matrices:
        return list(model.modules())
    return [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
