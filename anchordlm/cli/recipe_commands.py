"""The commands that write, check or run a recipe."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import anchordlm
from anchordlm.cli.arguments import AsJson, Out, Overrides, RecipeName, importing_models
from anchordlm.utils import storage
from anchordlm.utils.errors import InputError, UnreachableError
from anchordlm.utils.logging import is_main_process
from anchordlm.utils.process import collector_paused
from anchordlm.utils.storage import BEFORE_RL, COMPARISON, MEASURES, read_versioned


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The project's folder. It is made if it is missing.")],
    kind: Annotated[
        str, typer.Option("--for", metavar="text|code|maths|repair|pytest", help="The kind of task to train on.")
    ] = "text",
) -> None:
    """Write a small project that trains on a CPU.

    The project has a recipe, tasks and a reward. The kind of task decides the kind of policy. With `--for pytest`, DIR
    may be your own tested project. Then only the recipe and the reward are written, and the tasks come from your code.
    No file is ever overwritten.
    """
    from anchordlm.cli.starting import show_project
    from anchordlm.workflows.init import write_project

    show_project(write_project(folder, kind))


def recipes() -> None:
    """List the shipped recipes, with purpose, hardware and time."""
    from anchordlm.cli.starting import show_recipes
    from anchordlm.recipes.catalogue import shipped_recipes

    show_recipes(shipped_recipes())


def quickstart(out: Out, overrides: Overrides = None) -> None:
    """Run the whole loop on generated tasks, with no download.

    This trains a tiny backbone from scratch, trains a policy to steer it, and evaluates both. It is `train` on the
    recipe `quickstart`.
    """
    train("quickstart", out, overrides)


def check(
    recipe: RecipeName,
    overrides: Overrides = None,
    gpu: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The GPU to estimate for, such as h100, or its dense bfloat16 TFLOPS."),
    ] = None,
    grades_all: Annotated[
        bool, typer.Option("--all", help="Grade every task of the env `generated`, not just a sample.")
    ] = False,
) -> None:
    """Check a recipe, and estimate its memory and hours.

    It lists every problem with the keys, data, rewards and models. Fixing one can reveal another. It loads no weights,
    except those that your rewards load.

    It also grades each task's reference answer, and a dummy answer such as `pass`. It exits with 1 if a reference
    fails, if a dummy passes, or if the total reward never tells the two apart.

    The hours are a range for one process, computed from the models' FLOPs. They ignore downloads, slow rewards and any
    time that `cache` saves. No whole recipe has been timed on a GPU, so use `pilot` to time your own. Comparisons and
    `acot` get no estimate.
    """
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


def pilot(
    recipe: RecipeName,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The pilot's folder. The same command adds more tasks.")],
    overrides: Overrides = None,
    minutes: Annotated[float, typer.Option(help="The time budget, in minutes.")] = 10,
) -> None:
    """Find out whether a policy is worth training.

    It tries anchors on validation tasks until its time is spent, and then estimates the run's hours. It keeps each
    task's best anchor, and calls their mean score the *ceiling*. The ceiling includes luck, so expect less from a
    policy. The baseline is the best decoding with no anchor.

    It advises training if the ceiling beats the baseline by 5 points, and that gain's 95% interval is above 0. It
    advises against training if 90% of the tasks already succeed, or if the interval rules out such a gain. With fewer
    than 10 problems it gives no advice. These thresholds are our own.

    A backbone from `scratch` is trained first, outside the time budget. Any other is tried as it is.
    \f

    **The figures** are saved in `DIR/pilot.json`. Each of its `rows` has a 95% interval and a gain over `tuned`:

    | Row | What is tried |
    |---|---|
    | `none`, `more_steps` | No anchor, with the recipe's decoding and with one token a step. |
    | `tuned` | No anchor, with the best decoding at the recipe's steps. |
    | `menu`, `menu/SOURCE` | Each task's best candidate, from the whole menu or from one source. |
    | `rule`, `rule/NAME` | The best fixed rule, and each rule of a reviser or a composer. |
    | `spans` | Spans of the backbone's own answer, as a writer might propose. Each task's best one counts. |

    If tasks have drafts, `none` is the unchanged draft, and gains are over `none`. If tasks have only a reward, with no
    pass or fail, 5 points means 5% of the range of rewards seen. GRPO learns only from groups whose rewards differ, and
    `signal` estimates the share of such groups. `hours` is for one process on this device, and tends to be too high for
    a reviser, a composer or your own policy.
    """
    settings = _load(anchordlm.load_recipe, recipe, overrides)
    with importing_models():
        from anchordlm.cli.output import show_pilot
        from anchordlm.workflows.pilot import pilot as workflow

    show_pilot(workflow(settings, out, minutes), out)


def train(recipe: RecipeName, out: Out, overrides: Overrides = None) -> None:
    """Train an anchor policy, then evaluate it.

    If the recipe has `finetune` or `reinforce`, the backbone is trained first. The run ends with a table of results,
    and `DIR/report.html` has the details.

    Ctrl-C loses only the work since the last checkpoint. On SIGTERM, a training stage first finishes its step and saves
    it. The same command then resumes. Repeating a finished run prints its table again. Raise `grpo.steps` to train it
    further.

    A folder is refused if it holds other files, or a run with other settings, tasks or models. To try a finished policy
    with other arms or tasks, use `compare`.
    \f

    **The run folder** holds these files:

    | Path | Contents |
    |---|---|
    | `report.html`, `tables/` | The report and its tables. |
    | `results.json`, `rollouts.jsonl` | The evaluation's figures, and every rollout behind them. |
    | `metrics.jsonl`, `validation.jsonl` | The logs of training and validation. |
    | `policy/`, `warm_start/` | The policy after and before GRPO, for `load_policy`. |
    | `backbone/` | The backbone, if the recipe trains it, for `load_backbone`. |
    | `recipe.yaml` | The recipe with every key filled in. It can be given as RECIPE. |
    | `anchordlm.json` | The format version, the packages' versions and what identifies the run. |
    | `measures.json`, `rounds/` | The output of the sections `measures` and `alongside`. |
    | `results-earlier.json`, `rollouts-earlier.jsonl` | Results that were replaced. Further copies are numbered. |
    | `policy-N/`, `results-N.json`, `rollouts-N.jsonl` | What a run had at N steps, before it was extended. |
    | `checkpoints/` | Each stage's last two checkpoints, for resuming or extending, and TensorBoard's files. |

    **Before resuming**, you may move the project. You may also change `device`, `cache`, `logging`, the backbone's
    `batch_size`, `compile` and `cuda_graphs`, and any `save_every`, `accumulation` or `activation_checkpointing`.
    `grpo.validate_every` may change if it stays above 0. A run can't be extended if it has `alongside` or if its
    rewards have changed.

    **If you edit your code**, a rerun redoes the part of the evaluation that depends on it, but repeats no training.
    This covers each Python file that the recipe names, and your modules that those import. An edit to code that trained
    the backbone can stop the run from resuming. If a reward's data file changes, the rollouts are graded again. For
    that, its path must be in the reward's `options`, or be a string literal in its code.
    """
    settings = _load(anchordlm.load_recipe, recipe, overrides)
    with importing_models():
        from anchordlm.cli import display
        from anchordlm.workflows import train as workflow

    workflow.train(settings, out)
    if is_main_process():
        display.show_results(anchordlm.load_results(out), out)


def train_backbone(recipe: RecipeName, out: Out, overrides: Overrides = None) -> None:
    """Train a backbone, and print the folder that holds it.

    This runs the recipe's `finetune` and `reinforce` sections, or its `acot` section, and trains no policy. The folder
    can then be used wherever a backbone is named. The run resumes and can be extended as with `train`.

    With a `measures` section, the measures are printed and saved in `DIR/measures.json`. `DIR/before_rl` keeps the
    measures and any fine-tuned backbone as they were before `reinforce`. With `acot`, `DIR/comparison` compares the
    methods, and the first method's folder is printed.
    """
    settings = _load(anchordlm.load_recipe, recipe, overrides)
    with importing_models():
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


def measure(recipe: RecipeName, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Measure a backbone by itself, on a recipe's held-out data.

    It gives a bound on perplexity, the share of valid syntax, pass@k and the quality of samples. The recipe's
    `measures` section sets their sizes. Nothing is trained, so name a trained model with `backbone.model=NAME`.
    Perplexities are comparable only under one tokenizer.
    """
    settings = _load(anchordlm.load_recipe, recipe, overrides)
    with importing_models():
        from anchordlm.cli import display
        from anchordlm.workflows import train as workflow

    measures = workflow.measure(settings)
    if not is_main_process():
        return
    if as_json:
        print(storage.as_json(measures))
    else:
        display.show_measures(measures)


def compare(recipe: RecipeName, out: Out, overrides: Overrides = None) -> None:
    """Compare backbones, arms and settings on the same tasks.

    It tests each difference, and writes `DIR/report.html`. One backbone is in memory at a time. Every rollout is saved,
    so the same command resumes, and added backbones, arms, seeds or tasks cost only the new work. After a change to the
    rewards, the saved rollouts are graded again.

    If a backbone, policy or setting fails, the others are still reported, and the command exits with 1. `check` finds
    most such faults beforehand.
    \f

    **The folder** holds these files:

    | Path | Contents |
    |---|---|
    | `report.html`, `tables/` | The report and its tables. |
    | `results.json`, `rollouts.jsonl`, `probes.json` | The present recipe's figures and rollouts. |
    | `samples/` | The generated programs, in the format that EvalPlus and `score` read. |
    | `predictions/` | The patches for SWE-bench's harness. |
    | `cells/` | Every rollout so far, including those that the recipe no longer asks for. |

    A task that is too long for a model's context fails with the status `no_reply`. If over 10% of an env's tasks are
    too long, that model's result is left out.
    """
    settings = _load(anchordlm.load_comparison, recipe, overrides)
    with importing_models():
        from anchordlm.cli import display
        from anchordlm.workflows import compare as workflow

    results = workflow.compare(settings, out)
    if is_main_process():
        display.show_comparison(anchordlm.load_results(out), out)
    raise typer.Exit(1 if results["failures"] else 0)


def report(folder: Annotated[Path, typer.Argument(metavar="DIR", help="A finished run or comparison.")]) -> None:
    """Write a run's HTML report again, and print its path.

    The tables beside it are written again too. No model is loaded, and nothing is graded.
    """
    from anchordlm.report.page import write_report

    print(write_report(folder))


def _load(loader: Callable[[str, list[str]], Any], recipe: str, overrides: list[str] | None) -> Any:
    """Load a recipe or comparison, and check the options of its envs and rewards, without importing torch."""
    from anchordlm.recipes.checks import check_plugin_options

    settings = loader(recipe, overrides or [])
    check_plugin_options(settings)
    return settings
