"""Write a policy, with every local file that it needs and a model card, to one folder that names no local path."""

import json
import os
import re
import shutil
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData

from anchordlm import migrations
from anchordlm.backbones.settings import SCRATCH
from anchordlm.backbones.spec import describe
from anchordlm.evaluation.results import load_results
from anchordlm.plan.identity import by_role_and_name, edited, names_of
from anchordlm.policy.card import PolicyCard, portable, read_policy_card
from anchordlm.policy.loading import check_fit, find_policy, policy_plugins
from anchordlm.report.formatting import interval_text, number, p_cell, score_text
from anchordlm.report.training_findings import reward_changes
from anchordlm.report.view import ResultsView
from anchordlm.utils.errors import InputError
from anchordlm.utils.hub import in_hub_cache
from anchordlm.utils.logging import log, visible
from anchordlm.utils.own_modules import import_graph, read_source
from anchordlm.utils.plugins import search_beside
from anchordlm.utils.storage import CARD, RESULTS, ROLLOUTS, atomic, write_text, write_versioned

_TRAINING_FILES = ("README.md", "complete", "trainer_state.json", "training_args.bin", "*.pt", "*.pth", ".*")
_FILES_WITH_PATHS = ("*config.json", CARD)
_MODEL_CARD = """\
---
{{ card_data }}
---

# {{ title }}

An anchor policy for AnchorDLM. {{ job }}, and a frozen diffusion language model, the backbone, writes \
the rest. It is {{ kind }}.

{{ facts }}

## Use it

```python
from anchordlm import {{ imports }}

policy = load_policy({{ quoted_name }})  # this folder, or its id on the hub
backbone = load_backbone(policy.backbone, **policy.backbone_options)
{{ usage }}
print(rollout.text)
```
{% if plugins %}
It runs code of its own ({{ plugins }}), so loading it from the hub needs `trust_remote_code=True`.
{% endif %}{% if results %}
## Training

{{ training }}
{% endif %}
## Results

{{ results or "It isn't the final policy of a finished run, so no tasks or results are recorded." }}

"""


def export(policy: str | Path, out: Path, backbone: str | None = None) -> Path:
    """Export a policy to the new folder `out`. `backbone` is a hub id or folder to use in place of the policy's own."""
    folder = find_policy(policy)
    card, run = read_policy_card(folder), _finished_run(folder)
    if out.is_file() or any(out.glob("*")):
        raise InputError(f"{out} isn't an empty folder. Export to a new one.")
    if run:
        _check_code_is_as_evaluated(card, run)
    card, out = _with_resolved_backbone(card, folder, backbone), out.resolve()
    with atomic(out) as unfinished:
        _copy_model(folder, unfinished)
        if not card.needs_base_model:  # the name only says where its weights began, so nothing is copied
            card = card.model_copy(update={"base_model": _without_path(card.base_model)})
        card = card.with_paths(partial(_bundle_model, unfinished), partial(_bundle_data, unfinished))
        _write_card(unfinished, card)
        _model_card(out.name, card, run, has_new_backbone=bool(backbone)).save(unfinished / "README.md")
    return out


def _finished_run(policy: Path) -> Path | None:
    """Return the folder of the finished run whose final policy this is, if there is one."""
    policy = policy.resolve()
    run = policy.parent
    return run if policy.name == "policy" and (run / CARD).exists() and (run / RESULTS).exists() else None


def _check_code_is_as_evaluated(card: PolicyCard, run: Path) -> None:
    """Refuse plug-in code that has changed since the evaluation, whose results the model card will show."""
    evaluated = migrations.read(run / CARD, "run").get("evaluation_code", {})
    if evaluated and (keys := edited(evaluated, by_role_and_name(policy_plugins(card)))):
        raise InputError(
            f"The code of {', '.join(names_of(keys))} has changed since the policy was evaluated. Restore it, or "
            f"evaluate again with `anchordlm train {run / 'recipe.yaml'} --out {run}`."
        )


def _write_card(folder: Path, card: PolicyCard) -> None:
    """Write the policy's card, with the digests of the copied weights, whose folders lack the training files."""
    fields = card.model_dump() | {"exported": True}
    write_versioned(folder / CARD, "policy", fields)
    weights = read_policy_card(folder).with_present_weights().model_dump(include={"backbone_weights", "base_weights"})
    write_versioned(folder / CARD, "policy", fields | weights)


def _with_resolved_backbone(card: PolicyCard, folder: Path, backbone: str | None) -> PolicyCard:
    """Check the backbone and name its weights. One that is an adapter becomes its base model and an option."""
    card.check_base_model()
    if not backbone:
        card.check_backbone_is_there()
        card.check_backbone(loads_its_revision=True)  # the export names that revision
    options: dict[str, Any] = card.backbone_options
    revision = None if backbone else card.backbone_revision
    family, adapter, chat = map(options.get, ("family", "adapter", "chat"))
    spec = describe(backbone or card.backbone, family, adapter, chat, revision)
    if card.kind not in card.plugins:  # a user's class may not import here, as when a notebook defined it
        check_fit(folder, card, spec.config)
    revision = spec.revision if backbone else revision
    weights, adapter = portable(spec.weights), portable(spec.adapter or "")
    weights, revision = in_hub_cache(weights) or (weights, revision)
    options = options | spec.options | ({"adapter": adapter} if adapter else {})
    return card.model_copy(update={"backbone": weights, "backbone_revision": revision, "backbone_options": options})


def _bundle_model(folder: Path, name: str, value: str) -> str:
    """Copy a local model, or a plug-in's file, into `folder` under `name`. Return what the card should call it."""
    file, colon, attribute = value.rpartition(":") if ".py:" in value else (value, "", "")
    if cached := in_hub_cache(file):
        return cached[0]
    if not (file.startswith("/") or colon):
        return value
    if not Path(file).exists():
        raise InputError(f"The policy needs {file}, which is no longer there. Restore it.")
    if not Path(file).is_dir():
        copy = _bundle_data(folder, name, file)
        if colon:
            _copy_imports(Path(file), folder / name)
        return copy + colon + attribute
    log.info("Copying %s, of %.3g MB.", file, _copy_model(Path(file), folder / name) / 1e6)
    return f"./{name}"


def _copy_imports(file: Path, destination: Path) -> None:
    """Copy the user's modules that a file imports to where its copy finds them, which is beside it."""
    search_beside(file)
    _, *modules = import_graph(read_source("", file))
    for module in modules:
        path = destination.joinpath(*module.name.split("."))
        path = path / "__init__.py" if module.path.name == "__init__.py" else path.with_suffix(".py")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(module.text)


def _bundle_data(folder: Path, name: str, value: str) -> str:
    """Copy a file or folder likewise. Any other text, such as "/" or "..", is returned as it is."""
    path = Path(value)
    if not os.path.exists(value) or path.name in ("", ".."):  # noqa: PTH110  (Path.exists raises on long text)
        return value
    if folder.is_relative_to(path.resolve()):
        raise InputError(f"The policy needs all of {value}, so it can't be exported into that. Choose another --out.")
    (folder / name).mkdir()
    if path.is_dir():
        log.info("Copying the folder %s.", value)
        shutil.copytree(path, folder / name / path.name)
    else:
        shutil.copyfile(path, folder / name / path.name)
    return f"./{name}/{path.name}"


def _copy_model(source: Path, destination: Path) -> int:
    """Copy a model without its training files or any local path in its configs. Return its size in bytes."""
    destination.mkdir()
    files = [path for path in source.iterdir() if path.is_file() and not any(map(path.match, _TRAINING_FILES))]
    for path in files:
        shutil.copyfile(path, destination / path.name)
        if any(map(path.match, _FILES_WITH_PATHS)):
            fields = json.loads(path.read_bytes())
            scrubbed = _scrubbed(fields)
            if scrubbed != fields:
                write_text(destination / path.name, json.dumps(scrubbed, indent=2) + "\n")
    return sum(path.stat().st_size for path in files)


def _scrubbed(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _scrubbed(item, name) for name, item in value.items()}
    is_path = isinstance(value, str) and key.endswith(("_path", "_file", "_dir", "started_from", "family"))
    return _without_path(value) if is_path else value


def _without_path(name: str) -> str:
    if cached := in_hub_cache(name):
        return cached[0]
    return Path(name).name if name.startswith(("/", ".", "~")) or (name and Path(name).exists()) else name


def _model_card(name: str, card: PolicyCard, run: Path | None, has_new_backbone: bool) -> ModelCard:
    """Make the README.md from the policy's card and its run's files. It holds no task's text, which may be private."""
    is_on_hub = card.base_model.count("/") == 1 and not card.base_model.startswith(".")
    metadata = ModelCardData(
        base_model=card.base_model if is_on_hub else None,
        library_name="anchordlm",
        tags=["anchordlm", "diffusion-language-model", "anchor-policy"],
    )
    return ModelCard.from_template(
        metadata,
        template_str=_MODEL_CARD,
        title=_code(name),
        quoted_name=json.dumps(name),
        kind=card.description or f"a {_code(card.kind)}",
        facts=_policy_facts(card),
        **_usage(card, run),
        plugins=", ".join(map(_code, card.plugins)),
        training=run and _training_facts(migrations.read(run / CARD, "run")["recipe"]),
        results=run and _results_table(ResultsView.of(load_results(run)), has_new_backbone),
    )


def _policy_facts(card: PolicyCard) -> str:
    def model(name: str, revision: str | None, addition: str) -> str:
        parts = [f"included, in {_code(name)}" if name.startswith("./") else _code(name)]
        if revision:
            parts.append(f"at revision {_code(revision)}")
        if addition:
            parts.append(f"with {addition}")
        return ", ".join(parts)

    facts = {"Backbone": model(card.backbone, card.backbone_revision, _settings(card.backbone_options))}
    if card.base_model != SCRATCH:
        facts["Base model"] = model(card.base_model, card.base_revision, "a LoRA adapter" if card.lora else "")
    menu = card.reviser.menu if card.reviser else [source.name for source in card.sources]
    facts["Menu"] = ", ".join(map(_code, menu or ()))
    decoding = card.decoding.model_dump(include={"length", "steps"}) | card.decoding.model_dump(exclude_defaults=True)
    limits = "" if card.revises else _settings(card.limits.model_dump())
    return _bullets(facts | {"Decoding": _settings(decoding), "Limits": limits})


def _usage(card: PolicyCard, run: Path | None) -> dict[str, Any]:
    """Return what the policy does, and the imports and the lines of an example that makes a `rollout` with it."""
    if card.reviser:
        language = card.reviser.language
        examples = ', examples=["assert f(1) == 2"]' if language == "python" else f", language={json.dumps(language)}"
        return {
            "job": "It is shown a draft and keeps some spans of it pinned",
            "imports": "Task, load_backbone, load_policy, revise",
            "usage": "# With no draft, the backbone writes the first one.\n"
            f'tasks = [Task("1", "Your prompt", draft="Your draft"{examples})]\n'
            f"(rollout,) = revise(backbone, tasks, policy, tries={card.decoding.tries})",
        }
    job, hole = "For each prompt it proposes a short span of text and a position", _example_hole(card, run)
    prompt, classes = (hole, "Hole, ") if hole else ('"Your prompt"', "")
    if card.composer:
        job, classes = "It pins the words that a task requires", f"{classes}Task, "
        fields = f'"Your prompt", hole={hole}' if hole else prompt
        prompt = f'Task("1", {fields}, constraints=["use phrase dog"], language="text")'
    return {
        "job": job,
        "imports": f"{classes}denoise, load_backbone, load_policy",
        "usage": f"prompts = [{prompt}]\n"
        "(rollout,) = denoise(backbone, prompts, policy.decoding, policy.propose(backbone, prompts))",
    }


def _example_hole(card: PolicyCard, run: Path | None) -> str | None:
    """Return the code for a hole like those that the policy was trained on, or None if its prompts aren't holes."""
    prompt: Any = {"length": 8} if card.makes_guesses else ""
    if run and (run / ROLLOUTS).exists():
        with (run / ROLLOUTS).open(encoding="utf-8") as lines:
            prompt = json.loads(lines.readline())["prompt"]
    if not isinstance(prompt, dict):
        return None
    length = json.dumps(prompt["length"]) if prompt["length"] else None
    return f'Hole("The text before", " and after.", length={length})'


def _training_facts(recipe: dict[str, Any]) -> str:
    start, rounds = recipe["policy"].get("start"), recipe.get("alongside")
    facts = {
        "Tasks": _settings(recipe["env"]),
        "Held-out tasks": _settings(recipe["evaluation"].get("env") or {}),
        "Started from": _code(_shortened(start)) if start else "",
        "Rewards": ", ".join(f"{_code(_shortened(part['name']))} x {part['weight']:g}" for part in recipe["rewards"]),
        "GRPO": _settings({key: recipe["grpo"][key] for key in ("steps", "batch_size", "group_size", "learning_rate")}),
        "Rounds, in turn with the backbone": str(rounds["rounds"]) if rounds else "",
        "Seed": str(recipe["seed"]),
    }
    return _bullets(facts)


def _results_table(results: ResultsView, has_new_backbone: bool) -> str:
    first = results.rows[0]
    lines = [f"| Arm | Is | {first.metric.capitalize()} | 95% interval | p against no anchor (Holm) | Forward passes |"]
    lines.append("|---|---|--:|--:|--:|--:|")
    for row in results.rows:
        cells = [_code(row.arm), _escaped(row.description), score_text(row), interval_text(row)]
        lines.append(f"| {' | '.join([*cells, p_cell(row.p_adjusted), number(row.forward_passes, '.1f')])} |")
    notes = [f"These are {first.tasks:,} {results.split} tasks, and one training seed."]
    if unscored := ", ".join(f"{row.unscored:,} in {_code(row.arm)}" for row in results.rows if row.unscored):
        shared = max(row.scored_tasks for row in results.rows)
        notes.append(f"The scores are of the {shared:,} that have a value in every arm; with no value are {unscored}.")
    if first.has_verdict:
        notes.append("Success means that the tests pass and every constraint holds.")
    notes.append(results.validation.conclusion)
    notes += map(_escaped, reward_changes(results))
    if results.trained_with_rewards:
        notes.append("The rollouts were graded again with other rewards than those above.")
    if has_new_backbone:
        notes.append("They were measured on the run's own backbone, which this export names differently.")
    return "\n".join(lines) + "\n\n" + " ".join(filter(None, notes))


def _settings(values: dict[str, Any]) -> str:
    return ", ".join(_code(f"{key}={_shortened(value)}") for key, value in values.items() if value is not None)


def _bullets(facts: dict[str, str]) -> str:
    return "\n".join(f"- **{title}:** {text}" for title, text in facts.items() if text)


def _shortened(value: Any) -> Any:
    """Cut each path in a setting down to its last part."""
    if isinstance(value, dict):
        return {key: _shortened(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_shortened, value))
    return Path(value).name if isinstance(value, str) and value.startswith(("/", "~", "../")) else value


def _escaped(text: str) -> str:
    """Escape text so that Markdown reads none of it as markup."""
    return re.sub(r"[\\`*\[\]<>|&]", r"\\\g<0>", text)


def _code(text: str) -> str:
    """Return text as a Markdown code span that it can't break out of, even in a table."""
    return "`" + re.sub(r"[`|\n]", " ", visible(text)) + "`"
