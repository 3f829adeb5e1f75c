"""What each shipped recipe is for, and what it costs to run.

A shipped recipe states these facts in the first four lines of its file. They are comments, so no run depends on them:

    # Purpose: One sentence.
    # Command: train
    # Hardware: 2 CPU cores
    # Time: 2.5 minutes
"""

import re
from dataclasses import dataclass
from pathlib import Path

from anchordlm.recipes import loading

COMMANDS = ("train", "train-backbone", "compare")
# A newcomer wants these first: the whole loop, and then one recipe for each usual job.
_FIRST = ("quickstart", "sentiment_cpu", "math_cpu", "infill_rl_cpu", "repair_cpu", "commongen_cpu")
_HEAD = re.compile(rf"# Purpose: (.+)\n# Command: ({'|'.join(COMMANDS)})\n# Hardware: (.+)\n# Time: (.+)\n")


@dataclass(frozen=True)
class ShippedRecipe:
    """A recipe that comes with the package.

    Attributes:
        name: The name that a command takes in place of a file.
        purpose: What the recipe does, in a sentence or two.
        command: The command that runs it: `train`, `train-backbone` or `compare`.
        hardware: What its time was measured on or, if it has not been run, what it is meant for.
        time: How long one run took, or "not run".
    """

    name: str
    purpose: str
    command: str
    hardware: str
    time: str


def shipped_recipes() -> list[ShippedRecipe]:
    """Return every shipped recipe, grouped by command. In each group, the best ones to start from come first."""
    return sorted((_read_head(name, path) for name, path in loading.shipped_paths().items()), key=_rank)


def _read_head(name: str, path: Path) -> ShippedRecipe:
    head = _HEAD.match(path.read_text(encoding="utf-8"))
    if head is None:
        raise ValueError(f"{path} must begin with four comment lines: Purpose, Command, Hardware and Time.")
    return ShippedRecipe(name, *head.groups())


def _rank(recipe: ShippedRecipe) -> tuple[int, int, bool, str]:
    place = _FIRST.index(recipe.name) if recipe.name in _FIRST else len(_FIRST)
    return COMMANDS.index(recipe.command), place, "GPU" in recipe.hardware, recipe.name
