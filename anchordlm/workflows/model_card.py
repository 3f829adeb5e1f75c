"""The README.md of an exported policy. It says only what the policy's card and its run's files say."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from anchordlm.backbones.settings import SCRATCH
from anchordlm.policy.card import PolicyCard
from anchordlm.report.results import Results, normalise
from anchordlm.report.training_findings import reward_changes
from anchordlm.report.wording import number
from anchordlm.utils.storage import CARD, read_versioned
from anchordlm.utils.text import visible

_KINDS = {
    "writer": "a causal LM that writes each anchor with its position",
    "guesser": "a causal LM that guesses at a hole, and pins the part of its guess that surprises the backbone",
    "scorer": "a small network that chooses among a menu of candidate anchors",
}
_USAGE = """\
```python
from anchordlm import {names}

policy = load_policy({name})  # this folder, or its id on the hub
backbone = load_backbone(policy.backbone, **policy.backbone_options)
prompts = [{prompt}]
(rollout,) = denoise(backbone, prompts, policy.decoding, policy.propose(backbone, prompts))
print(rollout.text)
```"""


def model_card(name: str, card: PolicyCard, source: Path, is_replaced: bool) -> str:
    """`source` is the folder that it came from. Only the final policy of a run has that run's results."""
    run = source.resolve().parent
    is_final = source.resolve().name == "policy" and (run / CARD).exists() and (run / "results.json").exists()
    kind = _KINDS.get(card.kind, f"a {_code(card.kind)}")
    has_base = card.base_model.count("/") == 1 and not card.base_model.startswith(".")
    tags = {"library_name": "anchordlm", "tags": ["anchordlm", "diffusion-language-model", "anchor-policy"]}
    sections = [
        f"---\n{yaml.safe_dump(tags | ({'base_model': card.base_model} if has_base else {}))}---",
        f"# {_code(name)}",
        "An anchor policy for AnchorDLM. For each prompt it proposes a short span of text and a position, and a frozen "
        f"diffusion language model, the backbone, writes the rest. It is {kind}.",
        "\n".join(f"- **{title}:** {text}" for title, text in _facts(card)),
        "## Use it",
        _usage(name, card, run / "rollouts.jsonl" if is_final else None),
    ]
    if card.plugins:
        files = ", ".join(map(_code, card.plugins))
        sections.append(
            f"It runs code of its own ({files}), so loading it from the hub needs `trust_remote_code=True`."
        )
    if is_final:
        results = read_versioned(run / "results.json", "results")
        sections += ["## Training", _training(read_versioned(run / CARD, "run")["recipe"])]
        sections += ["## Results", *_results(normalise(results), is_replaced)]
    else:
        sections += ["## Results", "It isn't the final policy of a finished run, so no tasks or results are recorded."]
    return "\n\n".join(sections) + "\n"


def _facts(card: PolicyCard) -> list[tuple[str, str]]:
    def model(name: str, revision: str | None) -> str:
        where = "included, in " * name.startswith("./")
        return f"{where}{_code(name)}" + (f", at revision {_code(revision)}" if revision else "")

    options = f", with {_settings(card.backbone_options)}" * bool(card.backbone_options)
    facts = [("Backbone", model(card.backbone, card.backbone_revision) + options)]
    if card.base_model != SCRATCH:
        facts.append(("Base model", model(card.base_model, card.base_revision) + ", with a LoRA adapter" * card.lora))
    if card.scorer:
        facts.append(("Menu", ", ".join(_code(source.name) for source in card.scorer.menu)))
    decoding = card.decoding.model_dump(include={"length", "steps"}) | card.decoding.model_dump(exclude_defaults=True)
    return [*facts, ("Decoding", _settings(decoding)), ("Limits", _settings(card.limits.model_dump()))]


def _usage(name: str, card: PolicyCard, rollouts: Path | None) -> str:
    """The prompt has the form of the run's, and none of their text, which may be private."""
    shown: Any = {"length": 8} if card.guesses else ""
    if rollouts and rollouts.exists():
        with rollouts.open(encoding="utf-8") as lines:
            shown = json.loads(lines.readline())["prompt"]
    if not isinstance(shown, dict):
        names, prompt = "", '"Your prompt"'
    else:
        length = json.dumps(shown["length"]) if shown["length"] else None
        names, prompt = "Hole, ", f'Hole("The text before", " and after.", length={length})'
    return _USAGE.format(names=f"{names}denoise, load_backbone, load_policy", name=json.dumps(name), prompt=prompt)


def _training(recipe: dict[str, Any]) -> str:
    start, rounds = recipe["policy"].get("start"), recipe.get("alongside")
    facts = {
        "Tasks": _settings(recipe["env"]),
        "Held-out tasks": _settings(recipe["evaluation"].get("env") or {}),
        "Started from": _code(_plain(start)) if start else "",
        "Rewards": ", ".join(f"{_code(_plain(part['name']))} x {part['weight']:g}" for part in recipe["rewards"]),
        "GRPO": _settings({key: recipe["grpo"][key] for key in ("steps", "batch_size", "group_size", "learning_rate")}),
        "Rounds, in turn with the backbone": str(rounds["rounds"]) if rounds else "",
        "Seed": str(recipe["seed"]),
    }
    return "\n".join(f"- **{title}:** {text}" for title, text in facts.items() if text)


def _results(results: Results, is_replaced: bool) -> list[str]:
    first = results.rows[0]
    lines = [f"| Arm | Is | {first.metric.capitalize()} | 95% interval | p against no anchor (Holm) | Forward passes |"]
    lines.append("|---|---|--:|--:|--:|--:|")
    for row in results.rows:
        cells = [_code(row.arm), _escaped(row.description), row.in_words(), row.span()]
        lines.append(f"| {' | '.join([*cells, number(row.p_adjusted, '.2g'), number(row.forward_passes, '.1f')])} |")
    notes = [f"These are {first.tasks:,} {results.split} tasks, and one training seed."]
    if unscored := ", ".join(f"{row.unscored:,} in {_code(row.arm)}" for row in results.rows if row.unscored):
        shared = max(row.scored_tasks for row in results.rows)
        notes.append(f"The scores are of the {shared:,} that have a value in every arm; with no value are {unscored}.")
    if first.has_verdict:
        notes.append("Success means that the tests pass and every constraint holds.")
    notes.append(results.validation.get("conclusion", ""))
    notes += map(_escaped, reward_changes(results))
    if results.trained_with_rewards:
        notes.append("The rollouts were graded again with other rewards than those above.")
    if is_replaced:
        notes.append("They were measured on the backbone of the run, which was named anew for this export.")
    return ["\n".join(lines), " ".join(filter(None, notes))]


def _settings(values: dict[str, Any]) -> str:
    return ", ".join(_code(f"{key}={_plain(value)}") for key, value in values.items() if value is not None)


def _plain(value: Any) -> Any:
    """With only the last part of any path."""
    if isinstance(value, dict | list):
        return {key: _plain(item) for key, item in value.items()} if isinstance(value, dict) else [*map(_plain, value)]
    return Path(value).name if isinstance(value, str) and value.startswith(("/", "~", "../")) else value


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&]", r"\\\g<0>", text)


def _code(text: str) -> str:
    return "`" + re.sub(r"[`|\n]", " ", visible(text)) + "`"
