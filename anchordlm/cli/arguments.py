"""What several commands share: their arguments' types, how those are read, and the late import of models."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import anchordlm
from anchordlm.utils.process import collector_paused

RecipeName = Annotated[str, typer.Argument(metavar="RECIPE", help="A YAML file, or the name of a shipped recipe.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Changes to the recipe, such as grpo.steps=100.")
]
Out = Annotated[Path, typer.Option(metavar="DIR", help="The run folder. The same command resumes a stopped run.")]
EnvOptions = Annotated[
    list[str] | None, typer.Argument(metavar="KEY=VALUE", help="The env's options, such as cpu_seconds=10.")
]
DecodingOptions = Annotated[
    list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Decoding settings, such as length=128 steps=8.")
]
Data = Annotated[str | None, typer.Option(metavar="FILE", help="The env's tasks. By default they come from the hub.")]
Family = Annotated[str | None, typer.Option(help="The backbone's family, if it isn't recognised.")]
Quantized = Annotated[str | None, typer.Option(metavar="4bit|8bit|int8|fp8", help="Load the backbone in fewer bits.")]
Dtype = Annotated[
    Literal["auto", "float32", "bfloat16", "float16"], typer.Option(help="The dtype of the backbone's weights.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON Lines.")]


def read_decoding(overrides: list[str]) -> "anchordlm.Decoding":
    from anchordlm.recipes.loading import apply_overrides
    from anchordlm.utils.validation import validate

    return validate(anchordlm.Decoding, apply_overrides({}, overrides))


def read_env_options(data: str | None, overrides: list[str] | None) -> dict[str, Any]:
    from anchordlm.recipes.loading import apply_overrides

    return apply_overrides({"data": data} if data else {}, [each.removeprefix("env.") for each in overrides or []])


@contextmanager
def importing_models() -> Iterator[None]:
    """Import what runs models, then turn off the bars that its libraries draw, which would break up ours."""
    with collector_paused():
        yield
        from transformers.utils import logging as transformers_logging

    transformers_logging.disable_progress_bar()
    if datasets := sys.modules.get("datasets"):  # a command that doesn't need it shouldn't wait for it
        datasets.disable_progress_bars()
