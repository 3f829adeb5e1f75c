"""The commands: parse, call the library, print. Heavy imports wait until the recipe's keys are checked."""

import atexit
import gc
import logging
import os
import re
import signal
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import anchordlm
from anchordlm.utils import storage
from anchordlm.utils.errors import InputError
from anchordlm.utils.storage import BEFORE_RL, COMPARISON, MEASURES, read_versioned
from anchordlm.utils.text import visible

app = typer.Typer(
    help="Steer frozen diffusion language models with learned anchors.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

probe = typer.Typer(help="Analyse a frozen backbone.", no_args_is_help=True, rich_markup_mode=None)
app.add_typer(probe, name="probe")

RecipeName = Annotated[str, typer.Argument(metavar="RECIPE", help="A YAML file, or the name of a shipped recipe.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the recipe, such as grpo.steps=100.")
]
Out = Annotated[Path, typer.Option(metavar="DIR", help="The run folder. The same command resumes a stopped run.")]
EnvOptions = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="The env's options, such as cpu_seconds=10.")
]
Data = Annotated[str | None, typer.Option(metavar="FILE", help="Its tasks. By default they come from the hub.")]
Family = Annotated[str | None, typer.Option(help="The backbone's family, if it isn't recognised.")]
Quantized = Annotated[str | None, typer.Option(metavar="4bit|8bit", help="Load the backbone in fewer bits.")]
Dtype = Annotated[
    Literal["auto", "float32", "bfloat16", "float16"], typer.Option(help="The dtype of the backbone's weights.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON Lines.")]


@app.command()
def quickstart(out: Out, overrides: Overrides = None) -> None:
    """Run the whole loop on generated tasks, with no download."""
    train("quickstart", out, overrides)


@app.command()
def pilot(
    recipe: RecipeName,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Its folder. The same command adds more tasks.")],
    overrides: Overrides = None,
    minutes: Annotated[float, typer.Option(help="The time to spend.")] = 10,
) -> None:
    """Find out, on validation tasks, whether a policy is worth training and what the run would cost."""
    settings = _checked(anchordlm.load_recipe(recipe, overrides or []))
    from anchordlm.cli.pilot import show_pilot
    from anchordlm.workflows.pilot import pilot as workflow

    _quieten()
    show_pilot(workflow(settings, out, minutes), out)


@app.command()
def train(recipe: RecipeName, out: Out, overrides: Overrides = None) -> None:
    """Train an anchor policy, then evaluate it."""
    settings = _checked(anchordlm.load_recipe(recipe, overrides or []))
    from anchordlm.cli import display

    _quieten()
    results = anchordlm.train(settings, out)
    if _is_main():
        display.show_results(results, out)


@app.command()
def train_backbone(recipe: RecipeName, out: Out, overrides: Overrides = None) -> None:
    """Train a backbone, and print the folder that holds it."""
    settings = _checked(anchordlm.load_recipe(recipe, overrides or []))
    from anchordlm.cli import display

    _quieten()
    folder = anchordlm.train_backbone(settings, out)
    if _is_main():
        if settings.acot:
            from anchordlm.cli.compare import show_comparison

            show_comparison(read_versioned(out / COMPARISON / "results.json", "results"), out / COMPARISON)
        if settings.measures and settings.reinforce:
            display.show_measures(read_versioned(out / BEFORE_RL / MEASURES, "measures"), "Before RL, on")
        if settings.measures:
            display.show_measures(read_versioned(out / MEASURES, "measures"))
        print(folder)


@app.command()
def measure(recipe: RecipeName, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Measure a backbone on a recipe's held-out data: perplexity, syntax, pass@k and sample quality."""
    settings = _checked(anchordlm.load_recipe(recipe, overrides or []))
    from anchordlm.cli import display
    from anchordlm.workflows import train as workflow

    _quieten()
    measures = workflow.measure(settings)
    if _is_main():
        print(storage.as_json(measures)) if as_json else display.show_measures(measures)


@app.command()
def compare(recipe: RecipeName, out: Out, overrides: Overrides = None) -> None:
    """Run backbones, arms and settings on the same tasks, and write a report."""
    settings = _checked(anchordlm.load_comparison(recipe, overrides or []))
    from anchordlm.cli.compare import show_comparison

    _quieten()
    results = anchordlm.compare(settings, out)
    if _is_main():
        show_comparison(results, out)
    raise typer.Exit(1 if results["failures"] else 0)


@app.command()
def report(folder: Annotated[Path, typer.Argument(metavar="DIR", help="A finished run or comparison.")]) -> None:
    """Write the HTML report and its tables again, and print the page's path."""
    from anchordlm.report.page import write_report

    print(write_report(folder))


@app.command()
def check(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Validate a recipe, its data and its rewards. Loads no backbone or policy."""
    from anchordlm.recipes.loading import load_any
    from anchordlm.recipes.schema import Recipe

    if not isinstance(settings := _checked(load_any(recipe, overrides or [])), Recipe):
        from anchordlm.cli.compare import check_comparison

        raise typer.Exit(0 if check_comparison(settings) else 1)
    from anchordlm.cli.score import show_check, show_memory
    from anchordlm.workflows import train as workflow

    splits, audit, memory = workflow.check(settings)
    show_check(splits, audit)
    show_memory(memory)
    raise typer.Exit(1 if audit.has_faults else 0)


@app.command()
def score(
    samples: Annotated[str, typer.Argument(metavar="SAMPLES", help="JSON Lines: task_id, and completion or solution.")],
    env: Annotated[str, typer.Option(metavar="NAME", help="The environment that the tasks are from.")],
    overrides: EnvOptions = None,
    data: Data = None,
    k: Annotated[
        list[int] | None,
        typer.Option("--k", "-k", min=1, help="A k for pass@k; may be repeated. By default 1, 10, 100."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line for each sample, not a summary.")] = False,
    field: Annotated[str | None, typer.Option(metavar="NAME", help="The field that holds what is graded.")] = None,
) -> None:
    """Grade saved outputs, and give pass@k. Loads no model."""
    from anchordlm.cli.score import show_lines, show_scores
    from anchordlm.workflows import score as workflow

    options = _env_options(data, overrides)
    if not Path(samples).exists():
        raise InputError(f"There is no file {samples}.")
    splits = anchordlm.load_env(env, **options)
    scores = workflow.score(workflow.read_samples(samples, splits, field))
    if as_json:
        show_lines(scores)
    else:
        show_scores(scores, splits, k or [])


@app.command()
def generate(
    prompt: Annotated[
        str | None, typer.Argument(help="A prompt, or text with <hole> where it is to be filled; - for standard input.")
    ] = None,
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Decoding settings, such as steps=8.")
    ] = None,
    backbone: Annotated[str | None, typer.Option(help="A hub id or folder. By default the policy's own.")] = None,
    policy: Annotated[str | None, typer.Option(help="A trained policy: its folder, its run's or a hub id.")] = None,
    anchor: Annotated[
        list[str] | None,
        typer.Option(
            metavar="POSITION:TEXT",
            help="An anchor, such as '12:while', or '-1:.' to close the reply. May be repeated.",
        ),
    ] = None,
    seed: Annotated[int, typer.Option(help="The seed of the denoising noise.")] = 0,
    family: Family = None,
    quantize: Quantized = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system prompt.")] = None,
    dtype: Dtype = "auto",
    any_length: Annotated[
        bool,
        typer.Option("--any-length", help="Let the policy or the sampler choose the hole's length, up to `length`."),
    ] = False,
    literal: Annotated[
        str | None, typer.Option("--prompt", metavar="TEXT", help="A prompt that looks like a setting or an option.")
    ] = None,
    file: Annotated[str | None, typer.Option("--file", metavar="FILE", help="Read the prompt from this file.")] = None,
    complete: Annotated[bool, typer.Option("--complete", help="Print the whole text, with its hole filled.")] = False,
    data: Annotated[
        str | None, typer.Option("--input", metavar="FILE", help="JSON Lines of prompts. Prints a line for each.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write those lines here. The same command resumes.")
    ] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="The prompts of --input that are run at once.")] = 64,
) -> None:
    """Denoise one prompt and show the canvas filling in, or a file of prompts in batches."""
    from anchordlm.recipes.loading import apply_overrides
    from anchordlm.utils.validation import validate

    sources = [source for source in (literal, file, data) if source is not None]
    if len(sources) > 1 or (sources and prompt and "=" not in prompt):
        raise InputError("Give only one of a prompt, --file and --input.")
    if out and not data:
        raise InputError("--out is for the lines of --input. To keep one prompt's text, add > FILE.")
    setting = re.fullmatch(r"(\w+)=[\w.+-]+", prompt or "")  # as when the prompt is piped in
    hint = ""
    if prompt and (sources or (setting and setting[1] in anchordlm.Decoding.model_fields)):
        if not sources:
            hint = f" {prompt} was read as a setting. If it is the prompt, write --prompt '{prompt}'."
        overrides, prompt = [prompt, *(overrides or [])], None
    try:
        decoding = validate(anchordlm.Decoding, apply_overrides({}, overrides or []))
    except InputError as error:
        raise InputError(f"{error}{hint}") from None
    if prompt is None and not sources and sys.stdin.isatty():
        raise InputError(f"Give a prompt, - for standard input, --file or --input.{hint}")
    from anchordlm.cli.generate import generate_many, generate_one, read_anchor, read_prompt
    from anchordlm.workflows.generate import Request

    _quieten()
    options = {key: value for key, value in (("family", family), ("quantize", quantize), ("dtype", dtype)) if value}
    anchors = list(map(read_anchor, anchor or []))
    request = Request(decoding, backbone, options, policy, anchors, system, any_length, complete, seed)
    if data:
        generate_many(request, data, out, batch_size)
    elif (typed := literal if prompt in (None, "-") else prompt) is not None:
        generate_one(request, typed, typed)
    else:
        text, saved = read_prompt(file or "-")
        if not text.strip():
            raise InputError(f"{'Standard input' if file in (None, '-') else file} holds no prompt.{hint}")
        generate_one(request, text, saved)


@app.command()
def export(
    policy: Annotated[str, typer.Argument(metavar="POLICY", help="A trained policy's folder, or its run's.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    backbone: Annotated[str | None, typer.Option(help="Its backbone's hub id or folder, if that has moved.")] = None,
) -> None:
    """Write a policy to a folder that is fit for the hub, with a model card and no local path."""
    from anchordlm.workflows import export as workflow

    print(workflow.export(policy, out, backbone))


@app.command()
def verify(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A backbone's hub id or folder.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Decoding settings, such as length=128.")
    ] = None,
    family: Family = None,
    quantize: Quantized = None,
    dtype: Dtype = "auto",
    env: Annotated[str | None, typer.Option(metavar="NAME", help="Check on its tasks, not on general text.")] = None,
    data: Data = None,
    chat: Annotated[bool | None, typer.Option(help="Whether prompts go through its chat template.")] = None,
) -> None:
    """Check that a backbone runs as it was trained to, and measure its speed. Exits with 1 on a fault."""
    from anchordlm.recipes.loading import apply_overrides
    from anchordlm.utils.validation import validate

    decoding = validate(anchordlm.Decoding, apply_overrides({}, overrides or []))
    if data and not env:
        raise InputError("--data holds the tasks of an env. Name that with --env, such as code or text.")
    from anchordlm.cli.verify import show_verify
    from anchordlm.workflows.verify.samples import GENERAL, from_tasks

    _quieten()
    samples = from_tasks(anchordlm.load_env(env, **_env_options(data, None))) if env else GENERAL
    options = {"family": family, "quantize": quantize, "dtype": dtype, "chat": chat}
    raise typer.Exit(1 if show_verify(model, options, samples, decoding) else 0)


@app.command()
def anchortree(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Source code, or a reply with fenced code.")],
    language: Annotated[str | None, typer.Option(help="By default the file's suffix names it.")] = None,
    decay: Annotated[float, typer.Option(help="How fast weights fall with depth; 0 for not at all.")] = 0.5,
    as_json: AsJson = False,
) -> None:
    """Show a file coloured by its anchor weights."""
    from anchordlm.cli.anchortree import show_weights

    show_weights(file, language, decay, as_json)


@probe.command()
def ancestry(
    backbone: Annotated[str, typer.Option(help="A hub id or folder.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where ancestry.png and ancestry.json go.")],
    overrides: EnvOptions = None,
    env: Annotated[str, typer.Option(metavar="NAME", help="Its test split's references are probed.")] = "humaneval",
    data: Data = None,
    targets: Annotated[int, typer.Option(min=2, help="How many tokens are probed.")] = 200,
    ancestors: Annotated[int, typer.Option(min=1, help="How many are revealed.")] = 3,
    family: Family = None,
    seed: Annotated[int, typer.Option(help="The seed of the targets and the noise.")] = 0,
) -> None:
    """Plot how well a token is predicted as its ancestors in the syntax tree are revealed."""
    from anchordlm.envs.loading import check_options

    check_options(env, options := _env_options(data, overrides))
    from anchordlm.cli.probe import probe_ancestry

    _quieten()
    probe_ancestry(backbone, family, env, options, out, targets, ancestors, seed)


def _checked(settings: Any) -> Any:
    from anchordlm.recipes.options import check_plugin_options

    check_plugin_options(settings)
    return settings


def _env_options(data: str | None, overrides: list[str] | None) -> dict[str, Any]:
    from anchordlm.recipes.loading import apply_overrides

    return apply_overrides(
        {"data": data} if data else {}, (override.removeprefix("env.") for override in overrides or [])
    )


def main() -> None:
    # Torch's idle threads spin 300,000 times by default, and so hold a core that a waiting thread could have moved to.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    # Torch and transformers import many lasting objects, and walking them costs seconds at start and exit.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # a model may write any character
    log = logging.getLogger("anchordlm")
    log.addHandler(_AboveBars())
    log.setLevel(logging.INFO if _is_main() else logging.ERROR)
    log.propagate = False
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a job in the background ignores it
        signal.signal(signal.SIGINT, _interrupt)
    try:
        app(prog_name="anchordlm")
    except (InputError, OSError) as error:
        cause = f"{error.filename}: {error.strerror}." if isinstance(error, OSError) and error.filename else error
        print(visible(f"Error: {cause}"), file=sys.stderr)
        sys.exit(2)


def _interrupt(*_: object) -> None:
    """Handle the first Ctrl-C. A reward may catch it, or hang in another thread, so the second ends the process."""
    signal.signal(signal.SIGINT, lambda *_: os._exit(128 + signal.SIGINT))
    raise KeyboardInterrupt


class _AboveBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(self.format(record), file=sys.stderr)


def _is_main() -> bool:
    """Of the processes that torchrun starts, one speaks for all."""
    return os.environ.get("RANK", "0") == "0"


def _quieten() -> None:
    """Libraries draw a bar at each save and load, which would break up ours."""
    from datasets import disable_progress_bars
    from transformers.utils import logging as transformers_logging

    disable_progress_bars()
    transformers_logging.disable_progress_bar()
