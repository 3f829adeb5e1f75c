"""The commands: each parses its arguments, calls a workflow and prints the result.

Imports wait inside each command until its arguments are checked, so that `--help` and a typo don't wait for torch.
"""

import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import anchordlm
from anchordlm.utils import storage
from anchordlm.utils.errors import InputError, UnreachableError
from anchordlm.utils.logging import is_main_process
from anchordlm.utils.process import collector_paused
from anchordlm.utils.storage import BEFORE_RL, COMPARISON, MEASURES, read_versioned

app = typer.Typer(
    help="Steer frozen diffusion language models with learned anchors.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

probes = typer.Typer(help="Analyse a frozen backbone.", no_args_is_help=True, rich_markup_mode=None)
app.add_typer(probes, name="probe")

RecipeName = Annotated[str, typer.Argument(metavar="RECIPE", help="A YAML file, or the name of a shipped recipe.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the recipe, such as grpo.steps=100.")
]
Out = Annotated[Path, typer.Option(metavar="DIR", help="The run folder. The same command resumes a stopped run.")]
EnvOptions = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="The env's options, such as cpu_seconds=10.")
]
DecodingOptions = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Decoding settings, such as length=128 steps=8.")
]
Data = Annotated[str | None, typer.Option(metavar="FILE", help="The env's tasks. By default they come from the hub.")]
Family = Annotated[str | None, typer.Option(help="The backbone's family, if it isn't recognised.")]
Quantized = Annotated[str | None, typer.Option(metavar="4bit|8bit|int8|fp8", help="Load the backbone in fewer bits.")]
Dtype = Annotated[
    Literal["auto", "float32", "bfloat16", "float16"], typer.Option(help="The dtype of the backbone's weights.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON Lines.")]


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The project's folder. It is made if it is missing.")],
    kind: Annotated[
        str, typer.Option("--for", metavar="text|code|maths|repair|pytest", help="The kind of task to train on.")
    ] = "text",
) -> None:
    """Write a small project that trains on a CPU: a recipe, tasks and a reward.

    The kind of task decides the kind of policy. With `--for pytest`, a folder that already has pytest tests gets only
    the recipe and the reward, and the tasks come from its code. No file is ever overwritten.
    """
    from anchordlm.cli.starting import show_project
    from anchordlm.workflows.init import write_project

    show_project(write_project(folder, kind))


@app.command()
def recipes() -> None:
    """List the shipped recipes, each with its purpose, hardware and time."""
    from anchordlm.cli.starting import show_recipes
    from anchordlm.recipes.catalogue import shipped_recipes

    show_recipes(shipped_recipes())


@app.command()
def quickstart(out: Out, overrides: Overrides = None) -> None:
    """Run the whole loop on generated tasks, with no download."""
    train("quickstart", out, overrides)


@app.command()
def pilot(
    recipe: RecipeName,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The pilot's folder. The same command adds more tasks.")],
    overrides: Overrides = None,
    minutes: Annotated[float, typer.Option(help="The time budget, in minutes.")] = 10,
) -> None:
    """Find out, on validation tasks, whether a policy is worth training and what the run would cost."""
    settings = _load(anchordlm.load_recipe, recipe, overrides)
    with _importing_models():
        from anchordlm.cli.output import show_pilot
        from anchordlm.workflows.pilot import pilot as workflow

    show_pilot(workflow(settings, out, minutes), out)


@app.command()
def train(recipe: RecipeName, out: Out, overrides: Overrides = None) -> None:
    """Train an anchor policy, then evaluate it."""
    settings = _load(anchordlm.load_recipe, recipe, overrides)
    with _importing_models():
        from anchordlm.cli import display
        from anchordlm.workflows import train as workflow

    workflow.train(settings, out)
    if is_main_process():
        display.show_results(anchordlm.load_results(out), out)


@app.command()
def train_backbone(recipe: RecipeName, out: Out, overrides: Overrides = None) -> None:
    """Train a backbone, and print the folder that holds it."""
    settings = _load(anchordlm.load_recipe, recipe, overrides)
    with _importing_models():
        from anchordlm.cli import display
        from anchordlm.workflows import train as workflow

    folder = workflow.train_backbone(settings, out)
    if is_main_process():
        if settings.acot:
            display.show_comparison(anchordlm.load_results(out / COMPARISON), out / COMPARISON)
        if settings.measures and settings.reinforce:
            display.show_measures(read_versioned(out / BEFORE_RL / MEASURES, "measures"), "Before RL, on")
        if settings.measures:
            display.show_measures(read_versioned(out / MEASURES, "measures"))
        print(folder)


@app.command()
def measure(recipe: RecipeName, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Measure a backbone on a recipe's held-out data: perplexity, syntax, pass@k and sample quality."""
    settings = _load(anchordlm.load_recipe, recipe, overrides)
    with _importing_models():
        from anchordlm.cli import display
        from anchordlm.workflows import train as workflow

    measures = workflow.measure(settings)
    if not is_main_process():
        return
    if as_json:
        print(storage.as_json(measures))
    else:
        display.show_measures(measures)


@app.command()
def compare(recipe: RecipeName, out: Out, overrides: Overrides = None) -> None:
    """Run backbones, arms and settings on the same tasks, and write a report."""
    settings = _load(anchordlm.load_comparison, recipe, overrides)
    with _importing_models():
        from anchordlm.cli import display
        from anchordlm.workflows import compare as workflow

    results = workflow.compare(settings, out)
    if is_main_process():
        display.show_comparison(anchordlm.load_results(out), out)
    raise typer.Exit(1 if results["failures"] else 0)


@app.command()
def report(folder: Annotated[Path, typer.Argument(metavar="DIR", help="A finished run or comparison.")]) -> None:
    """Write the HTML report and its tables again, and print the page's path."""
    from anchordlm.report.page import write_report

    print(write_report(folder))


@app.command()
def check(
    recipe: RecipeName,
    overrides: Overrides = None,
    gpu: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The GPU to estimate the hours for: a name, or its TFLOPS."),
    ] = None,
    grades_all: Annotated[bool, typer.Option("--all", help="Grade every generated task, not a sample.")] = False,
) -> None:
    """List every problem in a recipe, its data and its rewards, and estimate its memory and hours. Loads no weights."""
    from anchordlm.recipes.loading import load_any
    from anchordlm.recipes.schema import Recipe
    from anchordlm.utils.problems import Problems

    problems = Problems()
    settings = load_any(recipe, overrides or [], problems)
    with collector_paused():
        from anchordlm.cli.output import show_check, show_comparison_check
        from anchordlm.workflows import check as workflow

    if isinstance(settings, Recipe):
        checked = workflow.check(settings, problems, gpu, grades_all)
        show_check(checked, is_valid=not problems.errors)
        problems.raise_any()
        raise typer.Exit(1 if checked.audit and checked.audit.has_faults else 0)
    if gpu:
        problems.add(InputError("The hours of a comparison aren't estimated. Leave --gpu out."))
    plan, audits = workflow.check_comparison(settings, problems)
    show_comparison_check(plan, audits)
    # A model that the hub can't supply here may be available where the comparison runs, so that is no fault.
    errors = [error for model in plan.models for error in model.errors if not isinstance(error, UnreachableError)]
    raise typer.Exit(1 if errors or any(audit.has_faults for audit in audits) else 0)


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
    field: Annotated[str | None, typer.Option(metavar="NAME", help="The field of each sample to grade.")] = None,
) -> None:
    """Grade saved outputs, and give pass@k. Loads no model."""
    from anchordlm.cli.output import show_score_line, show_summary
    from anchordlm.workflows import score as workflow

    options = _env_options(data, overrides)
    if not Path(samples).exists():
        raise InputError(f"There is no file {samples}.")
    splits = anchordlm.load_env(env, **options)
    scores = workflow.score(workflow.read_samples(samples, splits, field))
    if as_json:
        for each in scores:
            show_score_line(each)
    else:
        for name, summary in workflow.summarize_groups(scores, k or (1, 10, 100)).items():
            show_summary(name, summary, splits, k or ())


@app.command()
def generate(
    prompt: Annotated[
        str | None, typer.Argument(help="A prompt, or text with <hole> where it is to be filled; - for standard input.")
    ] = None,
    overrides: DecodingOptions = None,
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
        Path | None, typer.Option(metavar="FILE", help="Write the lines for --input here. The same command resumes.")
    ] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="How many prompts of --input are run at once.")] = 64,
) -> None:
    """Denoise one prompt and show the canvas filling in, or a file of prompts in batches."""
    sources = [source for source in (literal, file, data) if source is not None]
    if len(sources) > 1 or (sources and prompt and "=" not in prompt):
        raise InputError("Give only one of a prompt, --file and --input.")
    if out and not data:
        raise InputError("--out is for the lines of --input. To keep one prompt's text, add > FILE.")
    prompt, decoding, hint = _prompt_and_decoding(prompt, overrides or [], has_other_source=bool(sources))
    with _importing_models():
        from anchordlm.cli.generate import generate_many, generate_one, parse_anchor, read_prompt
        from anchordlm.workflows.generate import Request

    options = {key: value for key, value in (("family", family), ("quantize", quantize), ("dtype", dtype)) if value}
    anchors = list(map(parse_anchor, anchor or []))
    request = Request(decoding, backbone, options, policy, anchors, system, any_length, complete, seed)
    typed = literal if prompt in (None, "-") else prompt
    if data:
        generate_many(request, data, out, batch_size)
    elif typed is not None:
        generate_one(request, typed, original=typed)
    else:
        generate_one(request, *read_prompt(file or "-", hint))


def _prompt_and_decoding(
    first: str | None, rest: list[str], has_other_source: bool
) -> tuple[str | None, "anchordlm.Decoding", str]:
    """Split `generate`'s arguments into any prompt and the decoding. Also return a hint to add to later errors.

    The first argument is a setting if the prompt comes from an option, or if it looks like one, as after a pipe.
    """
    prompt, hint = first, ""
    setting = re.fullmatch(r"(\w+)=[\w.+-]+", first or "")
    if first and (has_other_source or (setting and setting[1] in anchordlm.Decoding.model_fields)):
        prompt, rest = None, [first, *rest]
        if not has_other_source:
            hint = f" {first} was read as a setting. If it is the prompt, write --prompt '{first}'."
    try:
        decoding = _decoding(rest)
    except InputError as error:
        raise InputError(f"{error}{hint}") from None
    if prompt is None and not has_other_source and sys.stdin.isatty():
        raise InputError(f"Give a prompt, - for standard input, --file or --input.{hint}")
    return prompt, decoding, hint


@app.command()
def revise(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A Python file that fails its tests.")],
    tests: Annotated[str, typer.Option(metavar="FILE", help="A pytest file that imports FILE, or one FILE::TEST.")],
    policy: Annotated[
        str | None, typer.Option(help="A trained reviser: its folder, its run's or a hub id. By default a fixed rule.")
    ] = None,
    tries: Annotated[int, typer.Option(min=1, max=1000, help="How many edits may be tested.")] = 20,
    write: Annotated[bool, typer.Option("--write", help="Change FILE, too.")] = False,
    backbone: Annotated[
        str | None, typer.Option(help="A hub id or folder. By default the policy's own, or ModernBERT-large.")
    ] = None,
    causal_lm: Annotated[
        str | None, typer.Option(help="The model that the fixed rule also asks, or none. By default SmolLM2-360M.")
    ] = None,
    cpu_seconds: Annotated[int, typer.Option(min=1, max=3600, help="The limit for one run of all the tests.")] = 5,
) -> None:
    """Print a diff with which a Python file passes its pytest file. Exits with 1 if none is found."""
    if policy and causal_lm:
        raise InputError("A policy has its own causal LM. Give --policy or --causal-lm, not both.")
    from anchordlm.cli.revise import revise_file

    def models() -> Any:
        with _importing_models():
            from anchordlm.workflows.revise import Models

        return Models(policy, backbone, causal_lm)

    raise typer.Exit(0 if revise_file(file.expanduser(), tests, cpu_seconds, tries, write, models) else 1)


@app.command()
def export(
    policy: Annotated[str, typer.Argument(metavar="POLICY", help="A trained policy's folder, or its run's.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    backbone: Annotated[str | None, typer.Option(help="The backbone's hub id or folder, if it has moved.")] = None,
) -> None:
    """Write a policy to a folder that is ready to upload, with a model card and no local path."""
    from anchordlm.workflows import export as workflow

    print(workflow.export(policy, out, backbone))


@app.command()
def verify(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A backbone's hub id or folder.")],
    overrides: DecodingOptions = None,
    family: Family = None,
    quantize: Quantized = None,
    dtype: Dtype = "auto",
    env: Annotated[
        str | None, typer.Option(metavar="NAME", help="Check on this env's tasks, not general text.")
    ] = None,
    data: Data = None,
    chat: Annotated[bool | None, typer.Option(help="Whether prompts go through its chat template.")] = None,
) -> None:
    """Check that a backbone runs as it was trained to, and measure its speed. Exits with 1 on a fault."""
    decoding = _decoding(overrides or [])
    if data and not env:
        raise InputError("--data holds the tasks of an env. Name that with --env, such as code or text.")
    with _importing_models():
        from anchordlm.cli.output import show_verify
        from anchordlm.workflows import verify as workflow

    samples = workflow.samples_of(anchordlm.load_env(env, **_env_options(data, None))) if env else workflow.GENERAL
    options = {"family": family, "quantize": quantize, "dtype": dtype, "chat": chat}
    setup, findings = workflow.verify_checkpoint(model, options, samples, decoding)
    show_verify(setup, findings, is_general_text=not env)
    raise typer.Exit(1 if findings.faults else 0)


@app.command()
def anchortree(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Source code, or a reply with fenced code.")],
    language: Annotated[str | None, typer.Option(help="The code's language. By default, from the suffix.")] = None,
    decay: Annotated[float, typer.Option(help="How fast weights fall with depth; 0 for not at all.")] = 0.5,
    as_json: AsJson = False,
) -> None:
    """Show a file coloured by its anchor weights."""
    from anchordlm.anchortree import MARKDOWN, MAX_CHARACTERS, SUFFIXES, AnchorTree, leaves, weight
    from anchordlm.cli.output import show_weights
    from anchordlm.utils.files import reading_text
    from anchordlm.utils.validation import validate

    validate(AnchorTree, {"decay": decay}, "--")
    language = language.lower() if language else {**SUFFIXES, ".txt": "python"}.get(file.suffix.lower() or ".py")
    if language is None:
        raise InputError(f"The suffix of {file} names no language that is known. Give one with --language.")
    with reading_text(file), file.open(encoding="utf-8-sig", newline="") as stream:
        text = stream.read(MAX_CHARACTERS + 1)
    spans = [(leaf.start, leaf.end, weight(leaf, decay)) for leaf in leaves(text, language)]
    if as_json:
        for start, end, value in spans:
            print(json.dumps({"text": text[start:end], "start": start, "end": end, "weight": value}))
    else:
        show_weights(text, spans, "fenced code" if language == MARKDOWN else "code")


@probes.command()
def ancestry(
    backbone: Annotated[str, typer.Option(help="A hub id or folder.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where ancestry.png and ancestry.json go.")],
    overrides: EnvOptions = None,
    env: Annotated[str, typer.Option(metavar="NAME", help="The env whose test references are probed.")] = "humaneval",
    data: Data = None,
    targets: Annotated[int, typer.Option(min=2, help="How many tokens are probed.")] = 200,
    ancestors: Annotated[int, typer.Option(min=1, help="How many ancestors of each are revealed.")] = 3,
    family: Family = None,
    seed: Annotated[int, typer.Option(help="The seed of the targets and the noise.")] = 0,
) -> None:
    """Plot how well a token is predicted as its ancestors in the syntax tree are revealed."""
    from anchordlm.envs.loading import check_options

    options = _env_options(data, overrides)
    check_options(env, options)
    record, picture = out / "ancestry.json", out / "ancestry.png"
    if record.exists() or picture.exists():
        raise InputError(f"{out} already holds an ancestry probe. Choose another --out.")
    with _importing_models():
        from anchordlm.backbones.spec import describe
        from anchordlm.cli.output import show_ancestry
        from anchordlm.denoising import diffusion_of
        from anchordlm.evaluation.ancestry import find_targets, plot, probe

    codec = describe(backbone, family).codec
    if not diffusion_of(codec).has_masks:
        raise InputError("The ancestry probe reveals masked tokens, and this backbone has no masks.")
    found = find_targets(anchordlm.load_env(env, **options).test, codec, targets, ancestors, seed)
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Can't write to {out}: {error.strerror}. Choose another --out.") from None
    model = anchordlm.load_backbone(backbone, family=family)
    points = probe(model, found, ancestors, seed)
    source = {"backbone": backbone, "revision": model.revision, "env": env, "seed": seed, "targets": len(found)}
    storage.write_versioned(record, "probe", source | {"points": points})
    plot(points, picture)
    show_ancestry(points, len(found), ancestors, picture)


def _load(loader: Callable[[str, list[str]], Any], recipe: str, overrides: list[str] | None) -> Any:
    """Load a recipe or comparison, and check the options of its envs and rewards, without importing torch."""
    from anchordlm.recipes.checks import check_plugin_options

    settings = loader(recipe, overrides or [])
    check_plugin_options(settings)
    return settings


def _decoding(overrides: list[str]) -> "anchordlm.Decoding":
    from anchordlm.recipes.loading import apply_overrides
    from anchordlm.utils.validation import validate

    return validate(anchordlm.Decoding, apply_overrides({}, overrides))


def _env_options(data: str | None, overrides: list[str] | None) -> dict[str, Any]:
    from anchordlm.recipes.loading import apply_overrides

    return apply_overrides({"data": data} if data else {}, [each.removeprefix("env.") for each in overrides or []])


@contextmanager
def _importing_models() -> Iterator[None]:
    """Import what runs models, then turn off the bars that its libraries draw, which would break up ours."""
    with collector_paused():
        yield
        from transformers.utils import logging as transformers_logging

    transformers_logging.disable_progress_bar()
    if datasets := sys.modules.get("datasets"):  # a command that doesn't need it shouldn't wait for it
        datasets.disable_progress_bars()
