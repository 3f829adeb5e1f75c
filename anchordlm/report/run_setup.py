"""How a run was set up, from its results and the files beside them, and what the page's terms mean in this run."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from anchordlm import migrations
from anchordlm.core.anchor_settings import AnchorLimits
from anchordlm.core.chat import transcript
from anchordlm.evaluation.results import Results, load_results
from anchordlm.policy.settings import REVISER, keys_in_use
from anchordlm.report.formatting import clip, clip_start, counted, distinct, joined
from anchordlm.report.rollouts import RolloutIndex
from anchordlm.report.view import ResultsView, env_title
from anchordlm.utils.errors import InputError
from anchordlm.utils.logging import visible
from anchordlm.utils.storage import CARD, RECIPE, RESULTS
from anchordlm.utils.validation import as_overrides

Fact = tuple[str, Any]  # a title, and text or settings
_STAGES = {
    "finetune": "Backbone training",
    "reinforce": "Backbone RL",
    "acot": "Anchored chain of thought",
    "warm_start": "Warm start",
    "grpo": "GRPO",
    "alongside": "Rounds",
}
_SECRET_KEY = re.compile(r"(?i)(^|_|-|api)(key|token|secret|password)$|^authorization$")
_LONGEST_EXAMPLE = 400  # characters of a prompt
_TASKS = {
    "code": "programming problems from the user's own data",
    "commongen": "CommonGen's sets of everyday words, each to be used in one sentence",
    "countdown": "puzzles in which given numbers must be combined to reach a target",
    "generated": "small generated Python functions to write, each with a constraint such as using a while loop",
    "gsm8k": "GSM8K's school maths word problems",
    "humaneval": "HumanEval's Python functions to write from a docstring",
    "humaneval_infilling": "HumanEval's solutions with a part hidden, to be filled in",
    "humaneval_plus": "HumanEval's Python functions, checked on EvalPlus's further inputs",
    "humaneval_x": "HumanEval-X's functions to write from their documentation",
    "infill": "programs with one line hidden, to be filled in",
    "livecodebench": "LiveCodeBench's contest programming problems",
    "math": "maths problems from the user's own data",
    "math500": "MATH-500's competition maths problems",
    "mbpp": "MBPP's short Python problems",
    "mbpp_plus": "MBPP's short Python problems, checked on EvalPlus's further inputs",
    "prontoqa": "logic questions about made-up rules",
    "prosqa": "logic questions that need a search among made-up rules",
    "repair": "drafts of programs that may be wrong, to be revised until they pass hidden tests",
    "repobench": "RepoBench's next lines of code to predict, given other files of the repository",
    "repoqa": "RepoQA's functions to find in a repository from their description",
    "sudoku": "4x4 Sudoku puzzles",
    "swebench": "SWE-bench's issues, each to be resolved by a patch",
    "text": "prompts with no right answer, judged by the rewards alone",
    "word_problems": "generated maths word problems",
}


class TrainingRun(NamedTuple):
    seed: str  # empty unless the run is one of a seed group
    folder: Path
    results: ResultsView


@dataclass(frozen=True)
class Setup:
    """The contents of a folder's recipe and cards. Each is empty if the folder lacks it."""

    recipe: dict[str, Any]
    card: dict[str, Any]
    policy_card: dict[str, Any]

    @property
    def policy(self) -> dict[str, Any]:
        """The recipe's settings that apply to this policy."""
        card, recipe = self.policy_card, _mapping(self.recipe.get("policy"))
        if not (model := card.get("base_model") or recipe.get("model")):
            return {}
        kind = recipe.get("kind") or card.get("policy_kind")
        named = {"kind": kind, "model": model}
        settings = _mapping(card.get("limits")) | keys_in_use(recipe | {"kind": kind})
        if kind == REVISER:  # any span of a draft may stay
            settings = {key: value for key, value in settings.items() if key not in AnchorLimits.model_fields}
        return named | {"revision": card.get("base_revision")} | settings | named

    def env_name(self, title: str) -> str:
        """Return the name of the env with this title. A title is a label in a comparison, and empty in a run."""
        envs = [_mapping(env) for env in self.recipe.get("envs") or ()]
        held_out = _mapping(_mapping(self.recipe.get("evaluation")).get("env") or self.recipe.get("env"))
        env = next((env for env in envs if env.get("label") == title), {} if title else held_out)
        return visible(str(env.get("name") or title))


def training_runs(folder: Path, view: ResultsView) -> list[TrainingRun]:
    """Return the runs that a folder's results come from: its own, or one for each training seed."""
    runs = []
    for seed in view.training_seeds:
        run = folder / f"seed-{seed}"
        results = load_results(run) if (run / RESULTS).is_file() else Results()
        runs.append(TrainingRun(str(seed), run, ResultsView.of(results)))
    return runs or [TrainingRun("", folder, view)]


def read_setup(folder: Path, runs: Sequence[TrainingRun]) -> Setup:
    card = _read(runs[0].folder / "policy" / CARD)
    recipe = migrations.recipe(_read(folder / RECIPE))
    return Setup(recipe, _read(folder / CARD), migrations.policy_card(card) if card else {})


def task_sets(view: ResultsView, setup: Setup, index: RolloutIndex) -> Iterator[tuple[str, str]]:
    """Yield a description of each env, and one of its prompts."""
    firsts = (next((row for row in view.rows if row.env == env), None) for env in view.main_envs)
    for row in filter(None, firsts):
        title = env_title(row)
        name = setup.env_name(title)
        source = f" of the env “{title or name}”" if name else ""
        description = f"{counted(row.tasks, 'task')}{source}" + (f": {_TASKS[name]}." if name in _TASKS else ".")
        prompt = index[row.key].first_prompt
        if isinstance(prompt, dict):
            before, after = prompt.get("prefix") or "", prompt.get("suffix") or ""
            example = f"{clip_start(before, _LONGEST_EXAMPLE)}<hole>{clip(after, _LONGEST_EXAMPLE // 2)}"
        else:
            example = clip(transcript(prompt), _LONGEST_EXAMPLE)
        if draft := index[row.key].first_draft:
            example = f"{example.rstrip()}\n{clip(draft, _LONGEST_EXAMPLE)}"
        yield description, visible(example).rstrip()


def arm_entries(view: ResultsView) -> Iterator[tuple[str, str, str]]:
    """Yield each arm's name, its description, and the question that it answers."""
    for arm in distinct(row.arm for row in view.rows):
        first = next(row for row in view.rows if row.arm == arm)
        description, rows = first.description, [row for row in view.unswept_rows or view.rows if row.arm == arm]
        if len(rows) == 1 and rows[0].chosen:
            description += f" (it chose {clip(as_overrides(rows[0].chosen), 200)}{rows[0].chosen_where})"
        yield arm, description, first.arm_class.question


def facts(view: ResultsView, setup: Setup) -> dict[str, list[tuple[str, str]]]:
    """Return the titles and texts of the page's Setup section, by subheading."""
    groups = {
        "The run": _run_facts(view, setup),
        "The policy and its training": _training_facts(view, setup),
        "The evaluation": _evaluation_facts(view, setup),
    }
    written = {
        heading: [(title, visible(clip(text, 4000))) for title, value in group if (text := _settings_text(value))]
        for heading, group in groups.items()
    }
    return {heading: group for heading, group in written.items() if group}


def _run_facts(view: ResultsView, setup: Setup) -> Iterator[Fact]:
    versions = _mapping(setup.card.get("versions"))
    yield "Date", view.date or "not recorded"
    yield "AnchorDLM version", view.version or versions.get("anchordlm") or "not recorded"
    yield "Packages", ", ".join(f"{name} {version}" for name, version in versions.items() if name != "anchordlm")
    seeds = ", ".join(map(str, view.training_seeds or view.seeds))
    yield "Training seeds" if view.training_seeds else "Seeds", seeds
    yield "Sandbox", view.isolation
    yield "Processes", view.processes
    for failure in view.failures:
        yield f"{failure.backbone} failed", failure.error or "No error was recorded."


def _training_facts(view: ResultsView, setup: Setup) -> Iterator[Fact]:
    yield "Policy", setup.policy
    yield "Policies", setup.recipe.get("policies")
    yield "Training tasks", setup.recipe.get("env")
    for key, title in _STAGES.items():
        stage = _mapping(setup.recipe.get(key))
        has_no_steps = stage.get("steps") == 0 and key != "alongside"
        is_replaced = key == "warm_start" and setup.policy.get("start")
        if key == "warm_start" and setup.policy.get("kind") == REVISER and not is_replaced:
            yield title, "the fixed rule that earns the most on training tasks"
            continue
        yield title, "not run" if has_no_steps or is_replaced else stage
    yield "Rewards in training", ", ".join(view.trained_with_rewards)


def _evaluation_facts(view: ResultsView, setup: Setup) -> Iterator[Fact]:
    """Yield the evaluation's settings. One that differs between rows is given once for each value."""
    yield "Tasks", setup.recipe.get("envs") or _mapping(setup.recipe.get("evaluation")).get("env")
    yield "Split", view.split
    yield "Rewards", setup.recipe.get("rewards")
    yield "Backbone options", view.backbone_options
    for title, field in (("Decoding", "decoding"), ("Prompt template", "prompt_template")):
        rows_by_text = defaultdict(list)
        for row in view.unswept_rows:
            if row.arm_class.is_baseline:
                names = view.names(row)
                rows_by_text[_settings_text(getattr(row, field))].append(joined([names["backbone"], names["env"]]))
        for text, labels in rows_by_text.items():
            yield f"{title}: {', '.join(labels)}" if len(rows_by_text) > 1 else title, text


def _settings_text(value: Any) -> str:
    """Format a mapping on one line, and a list with a line for each item."""
    if isinstance(value, list):
        return "\n".join(map(_settings_text, value))
    if not isinstance(value, dict):
        return "" if value is None else str(value)
    pairs = _shareable(value).items()
    return ", ".join(f"{key}={json.dumps(each, ensure_ascii=False, default=str)}" for key, each in pairs)


def _shareable(value: Any) -> Any:
    """Drop unset values, and hide those that look like credentials, since a report is passed around."""
    if isinstance(value, list):
        return list(map(_shareable, value))
    if not isinstance(value, dict):
        return value
    return {
        str(key): "hidden" if _SECRET_KEY.search(str(key)) else _shareable(each)
        for key, each in value.items()
        if each is not None and each != {}
    }


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        return _mapping((json.loads if path.suffix == ".json" else yaml.safe_load)(path.read_bytes()))
    except (ValueError, yaml.YAMLError):
        raise InputError(f"{path} is damaged. Restore it from a copy.") from None
