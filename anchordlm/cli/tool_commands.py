"""The commands that need no recipe: they use or inspect a model, a policy or a file."""

import json
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import anchordlm
from anchordlm.cli.arguments import (
    AsJson,
    Data,
    DecodingOptions,
    Dtype,
    EnvOptions,
    Family,
    Quantized,
    importing_models,
    read_decoding,
    read_env_options,
)
from anchordlm.utils import storage
from anchordlm.utils.errors import InputError


def generate(
    prompt: Annotated[
        str | None,
        typer.Argument(metavar="PROMPT", help="A prompt, or text with a `<hole>` to fill. `-` reads standard input."),
    ] = None,
    overrides: DecodingOptions = None,
    backbone: Annotated[str | None, typer.Option(help="A hub id or folder. By default the policy's own.")] = None,
    policy: Annotated[str | None, typer.Option(help="A trained policy's folder, run folder or hub id.")] = None,
    anchor: Annotated[
        list[str] | None,
        typer.Option(
            metavar="POSITION:TEXT",
            help="An anchor, such as `12:while`, or `-1:.` to close the reply. May be repeated.",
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
        str | None,
        typer.Option("--prompt", metavar="TEXT", help="Use this for a prompt that looks like KEY=VALUE or an option."),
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
    """Generate text for one prompt, or for a file of prompts.

    For one prompt, the canvas is drawn on standard error as it fills, and the text goes to standard output. A `<hole>`
    in the prompt is a gap of `length` tokens. Decoding settings default to the policy's, or to the backbone's if there
    is no policy.

    An anchor's position counts the backbone's tokens from the start. A negative position counts from the end, so -1
    puts the anchor's last token in the canvas's last place. A negative position also stops the reply from ending before
    the anchor.

    The rows of `--input` have the fields of the env `text`, and may have `anchors`. A hole's `length` may be `"auto"`
    or `[shortest, longest]`. One JSON line is printed for each row, in order, with `text`, `anchors` and any id.
    `cut_off` lists any anchors that lie after the reply's end.
    \f

    For example, `--input` can hold these rows:

    ```json
    {"id": 1, "prompt": "def last(items):\\n<hole>\\n", "length": "auto"}
    {"id": 2, "prompt": "Say hello.", "anchors": [{"text": "!", "position": -1}]}
    ```

    With `--complete`, each line also has the `completed` text. A row's noise depends on the seed and the row's number.
    """
    sources = [source for source in (literal, file, data) if source is not None]
    if len(sources) > 1 or (sources and prompt and "=" not in prompt):
        raise InputError("Give only one of a prompt, --file and --input.")
    if out and not data:
        raise InputError("--out is for the lines of --input. To keep one prompt's text, add > FILE.")
    prompt, decoding, hint = _prompt_and_decoding(prompt, overrides or [], has_other_source=bool(sources))
    with importing_models():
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
        decoding = read_decoding(rest)
    except InputError as error:
        raise InputError(f"{error}{hint}") from None
    if prompt is None and not has_other_source and sys.stdin.isatty():
        raise InputError(f"Give a prompt, - for standard input, --file or --input.{hint}")
    return prompt, decoding, hint


def revise(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A Python file that fails its tests.")],
    tests: Annotated[str, typer.Option(metavar="FILE", help="A pytest file that imports FILE, or one FILE::TEST.")],
    policy: Annotated[
        str | None, typer.Option(help="A trained reviser's folder, run folder or hub id. By default a fixed rule.")
    ] = None,
    tries: Annotated[int, typer.Option(min=1, max=1000, help="How many edits may be tested.")] = 20,
    write: Annotated[bool, typer.Option("--write", help="Also apply the diff to FILE.")] = False,
    backbone: Annotated[
        str | None, typer.Option(help="A hub id or folder. By default the policy's own, or ModernBERT-large.")
    ] = None,
    causal_lm: Annotated[
        str | None,
        typer.Option(help="A causal LM that helps the fixed rule to rank edits, or `none`. By default SmolLM2-360M."),
    ] = None,
    cpu_seconds: Annotated[int, typer.Option(min=1, max=3600, help="The limit for one run of all the tests.")] = 5,
) -> None:
    """Print a diff that makes a Python file pass its tests.

    It fixes faults of a few words, and doesn't write missing code. The diff goes to standard output, for `git apply` or
    `patch -p1`. Read it, since it is only as right as the tests are thorough.

    It exits with 0 if the diff passes or the tests already passed, and with 1 if no edit passed.

    The tests run in the sandbox, with your project's modules, conftests and pytest configuration. The sandbox has the
    packages that are installed beside AnchorDLM, but no network and none of your data files. FILE and its tests may
    each have up to 150,000 bytes. In a long file, it edits only the three sections most likely to hold the fault.
    \f

    The project is the nearest folder above both files that has a `pyproject.toml`, `setup.py`, `setup.cfg`,
    `pytest.ini`, `pytest.toml` or `tox.ini`. If there is none, it is the nearest folder that isn't a package. `--write`
    keeps the file's mode, encoding and line endings, and refuses if the file has changed in the meantime.
    """
    if policy and causal_lm:
        raise InputError("A policy has its own causal LM. Give --policy or --causal-lm, not both.")
    from anchordlm.cli.revise import revise_file

    def models() -> Any:
        with importing_models():
            from anchordlm.workflows.revise import Models

        return Models(policy, backbone, causal_lm)

    raise typer.Exit(0 if revise_file(file.expanduser(), tests, cpu_seconds, tries, write, models) else 1)


def export(
    policy: Annotated[str, typer.Argument(metavar="POLICY", help="A trained policy's folder or run folder.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    backbone: Annotated[str | None, typer.Option(help="The backbone's hub id or folder, if it has moved.")] = None,
) -> None:
    """Write a policy to a folder that is ready to upload.

    The folder works anywhere, and names none of your paths. It refers to hub models by id, and holds copies of local
    models and adapters. It also holds your code for any custom policy, candidate source or family. If that code has
    changed since the run, first repeat `train` to evaluate it again.

    The model card gives the backbone, the decoding and an example. For a run's final policy it also gives the rewards
    and the results. It quotes no tasks. Add a licence yourself, one that your models and data allow.
    """
    from anchordlm.workflows import export as workflow

    print(workflow.export(policy, out, backbone))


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
    field: Annotated[
        str | None, typer.Option(metavar="NAME", help="The field to grade, where a sample has several.")
    ] = None,
) -> None:
    """Grade saved outputs, and print pass@k. No model is loaded.

    Each line of SAMPLES has a `task_id`, and a `completion` (a continuation or a raw reply) or a `solution` (a whole
    program). SWE-bench's `instance_id` and `model_patch` work too, and a run's `rollouts.jsonl` is scored by arm. Tasks
    may repeat or be absent. An id may be written as `Mbpp/2`, `mbpp/2` or `2`.

    pass@k is the unbiased estimate of Chen et al. (2021), over the tasks that have samples. It is printed only if each
    of those tasks has at least k samples.

    With `--json`, each sample gets a line with `task_id`, `passed`, `status`, `success` and `detail`.
    """
    from anchordlm.cli.output import show_score_line, show_summary
    from anchordlm.workflows import score as workflow

    options = read_env_options(data, overrides)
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
    """Check that a backbone is loaded and run correctly.

    It hides a quarter of some replies' tokens, and has the backbone recover them. It repeats this with other settings,
    such as another mask token. If one does clearly better, the present setting is wrong. It also checks batching,
    anchors and that replies end. It then times the approximate decoding modes.

    It prints plain text for a bug report, and exits with 1 on a fault. A result of `unclear` is no fault. The
    thresholds are our own and have not been tried on a large model, so read the replies that it shows too.

    By default it uses eight short texts in English and Python. For a backbone that knows only one kind of task, give
    `--env`.
    \f

    | Check | It finds a fault if |
    |---|---|
    | `recovery` | Accuracy is under 25%, or under twice that of always guessing the commonest token. |
    | `shift`, `mask token`, `rotary base`, `template` | Another value lowers the loss by about 15%, and by 0.05 nats. |
    | `batching` | Batching changes over 2% of one step's tokens, or over 20% with a 16-bit dtype. |
    | `anchors` | An opening or a closing anchor is missing from the reply. |
    | `replies end` | No chat reply has an end token, although `length` is enough for a reference answer. |
    """
    decoding = read_decoding(overrides or [])
    if data and not env:
        raise InputError("--data holds the tasks of an env. Name that with --env, such as code or text.")
    with importing_models():
        from anchordlm.cli.output import show_verify
        from anchordlm.workflows import verify as workflow

    samples = workflow.samples_of(anchordlm.load_env(env, **read_env_options(data, None))) if env else workflow.GENERAL
    options = {"family": family, "quantize": quantize, "dtype": dtype, "chat": chat}
    setup, findings = workflow.verify_checkpoint(model, options, samples, decoding)
    show_verify(setup, findings, is_general_text=not env)
    raise typer.Exit(1 if findings.faults else 0)


def anchortree(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Source code, or a reply with fenced code.")],
    language: Annotated[str | None, typer.Option(help="The code's language. By default, from the suffix.")] = None,
    decay: Annotated[float, typer.Option(help="How fast weights fall with depth; 0 for not at all.")] = 0.5,
    as_json: AsJson = False,
) -> None:
    """Show the syntax-tree weight of each word in a program.

    Keywords and identifiers weigh more the nearer they are to the root. `finetune` can use these weights in its loss.
    The languages are python, javascript, cpp, java, go and rust. With markdown, only fenced code counts. Where there is
    no colour, each weight is printed in brackets.

    With `--json`, each leaf of the syntax tree gets a line with `text`, `start`, `end` and `weight`. The offsets count
    characters. A file may have up to 2,000,000 characters.
    """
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
    """Plot how a token's syntactic ancestors help to predict it.

    The experiment follows the AnCoder paper. A target is a keyword or an identifier in a test task's reference. The
    target, its ancestors in the syntax tree and 85% or 95% of the other tokens are masked. The ancestors are then
    revealed one by one, nearest first or outermost first. A control reveals as many random tokens.

    Two choices are our own. An ancestor is the first keyword or identifier of an enclosing node, such as `return` or
    `def`. The measure is the log-probability of the target's first token. Error bars are 95% intervals, and need at
    least 10 tasks.
    """
    from anchordlm.envs.loading import check_options

    options = read_env_options(data, overrides)
    check_options(env, options)
    record, picture = out / "ancestry.json", out / "ancestry.png"
    if record.exists() or picture.exists():
        raise InputError(f"{out} already holds an ancestry probe. Choose another --out.")
    with importing_models():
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
