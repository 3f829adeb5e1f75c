"""What `init` and `recipes` print."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from rich.console import Console
from rich.padding import Padding

from anchordlm.cli.output import plain
from anchordlm.utils.logging import visible

if TYPE_CHECKING:
    from anchordlm.recipes.catalogue import ShippedRecipe
    from anchordlm.workflows.init import Project

_JOBS = {"train": "Train a policy", "train-backbone": "Train a backbone", "compare": "Compare models"}


def show_project(project: Project) -> None:
    """List the new files, and end with the next command on a line of its own, so that it can be copied."""
    files = [f"  {path}" for path in project.files]
    print(visible("\n".join(["Wrote:", *files, "", project.summary, "Train it with:", "", project.command])))


def show_recipes(recipes: Sequence[ShippedRecipe]) -> None:
    """Print the recipes under the commands that run them. Each has a line of facts, with its purpose below."""
    console = Console(highlight=False)
    name_width = max(len(recipe.name) for recipe in recipes)
    hardware_width = max(len(recipe.hardware) for recipe in recipes)
    for command, group in groupby(recipes, lambda recipe: recipe.command):
        console.print(plain(f"{_JOBS[command]}: anchordlm {command} NAME --out DIR\n", "bold"))
        for recipe in group:
            facts = plain(f"  {recipe.hardware:{hardware_width}}  {recipe.time}")
            console.print(plain(f"  {recipe.name:{name_width}}", "cyan") + facts)
            console.print(Padding.indent(plain(recipe.purpose), 6))
        console.print()
    console.print("To start from tasks of your own, run: anchordlm init DIR")
