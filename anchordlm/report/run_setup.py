"""How a run was set up, from its results and from the plain files beside them."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from anchordlm.backbones.settings import SCRATCH
from anchordlm.report.records import joined
from anchordlm.report.results import Results
from anchordlm.report.training_runs import TrainingRun
from anchordlm.report.wording import clip
from anchordlm.utils.errors import InputError
from anchordlm.utils.storage import CARD
from anchordlm.utils.text import visible

Fact = tuple[str, Any]  # a title, and text or settings
_STAGES = {
    "finetune": "Backbone training",
    "reinforce": "Backbone RL",
    "acot": "Anchored chain of thought",
    "warm_start": "Warm start",
    "grpo": "GRPO",
    "alongside": "Rounds",
}
_SECRET = re.compile(r"(?i)(^|_|-|api)(key|token|secret|password)$|^authorization$")


@dataclass(frozen=True)
class Setup:
    """Each file is empty where the folder lacks it."""

    recipe: dict[str, Any]
    card: dict[str, Any]
    policy_card: dict[str, Any]

    @property
    def policy(self) -> dict[str, Any]:
        """The recipe's settings that apply to this policy."""
        card, recipe = self.policy_card, _mapping(self.recipe.get("policy"))
        if not (model := card.get("base_model") or recipe.get("model")):
            return {}
        guesses = recipe.get("guesses") or card.get("guesses")
        kind = recipe.get("kind") or card.get("policy_kind") or ("guesser" if guesses else "writer")
        applies = {
            "kind": False,
            "model": False,
            "scorer": kind == "scorer",
            "size": kind != "scorer" and recipe.get("model") == SCRATCH,
        }
        settings = _mapping(card.get("limits")) | {
            key: value for key, value in recipe.items() if applies.get(key, True)
        }
        return {"kind": kind, "model": model, "revision": card.get("base_revision")} | settings

    def env_name(self, title: str) -> str:
        """The env behind a title in the results, which is a label in a comparison and empty in a run of `train`."""
        envs = [_mapping(env) for env in self.recipe.get("envs") or ()]
        held_out = _mapping(_mapping(self.recipe.get("evaluation")).get("env") or self.recipe.get("env"))
        env = next((env for env in envs if env.get("label") == title), {} if title else held_out)
        return visible(str(env.get("name") or title))


def read_setup(folder: Path, runs: Sequence[TrainingRun]) -> Setup:
    return Setup(_read(folder / "recipe.yaml"), _read(folder / CARD), _read(runs[0].folder / "policy" / CARD))


def facts(results: Results, setup: Setup) -> dict[str, list[tuple[str, str]]]:
    """Titles and texts, by subheading."""
    groups = {
        "The run": _run(results, setup),
        "The policy and its training": _training(results, setup),
        "The evaluation": _evaluation(results, setup),
    }
    written = {
        heading: [(title, visible(clip(text, 4000))) for title, value in group if (text := _settings(value))]
        for heading, group in groups.items()
    }
    return {heading: group for heading, group in written.items() if group}


def _run(results: Results, setup: Setup) -> Iterator[Fact]:
    versions = _mapping(setup.card.get("versions"))
    yield "Date", results.date or "not recorded"
    yield "AnchorDLM version", results.version or versions.get("anchordlm") or "not recorded"
    yield "Packages", ", ".join(f"{name} {version}" for name, version in versions.items() if name != "anchordlm")
    seeds = ", ".join(map(str, results.training_seeds or results.seeds))
    yield "Training seeds" if results.training_seeds else "Seeds", seeds
    yield "Sandbox", results.isolation
    yield "Processes", results.processes
    for failure in results.failures:
        yield f"{failure.backbone} failed", failure.error or "No error was recorded."


def _training(results: Results, setup: Setup) -> Iterator[Fact]:
    yield "Policy", setup.policy
    yield "Policies", setup.recipe.get("policies")
    yield "Training tasks", setup.recipe.get("env")
    for key, title in _STAGES.items():
        stage = _mapping(setup.recipe.get(key))
        is_skipped = (stage.get("steps") == 0 and key != "alongside") or (
            key == "warm_start" and setup.policy.get("start")
        )
        yield title, "not run" if is_skipped else stage
    yield "Rewards in training", ", ".join(results.trained_with_rewards)


def _evaluation(results: Results, setup: Setup) -> Iterator[Fact]:
    """What differs from row to row is given once for each value, with the backbones that had it."""
    yield "Tasks", setup.recipe.get("envs") or _mapping(setup.recipe.get("evaluation")).get("env")
    yield "Split", results.split
    yield "Rewards", setup.recipe.get("rewards")
    yield "Backbone options", results.backbone_options
    for title, field in (("Decoding", "decoding"), ("Prompt template", "prompt_template")):
        users = defaultdict(list)
        for row in results.base:
            if row.arm == "none":
                names = results.names(row)
                users[_settings(getattr(row, field))].append(joined([names["backbone"], names["env"]]))
        yield from ((f"{title}: {', '.join(who)}" if len(users) > 1 else title, text) for text, who in users.items())


def _settings(value: Any) -> str:
    """A mapping on one line, and a list with a line for each item."""
    if isinstance(value, list):
        return "\n".join(map(_settings, value))
    if not isinstance(value, dict):
        return "" if value is None else str(value)
    pairs = _shareable(value).items()
    return ", ".join(f"{key}={json.dumps(each, ensure_ascii=False, default=str)}" for key, each in pairs)


def _shareable(value: Any) -> Any:
    """Without what is unset, and without what looks like a credential, since a report is passed around."""
    if isinstance(value, list):
        return list(map(_shareable, value))
    if not isinstance(value, dict):
        return value
    return {
        str(key): "hidden" if _SECRET.search(str(key)) else _shareable(each)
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
