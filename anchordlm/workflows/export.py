"""The job behind `export`: a policy, with all local files that it needs, in one folder that names no path."""

import json
import os
import shutil
from functools import partial
from pathlib import Path
from typing import Any

from anchordlm.backbones.description import describe
from anchordlm.policy.card import PolicyCard, portable, read_policy_card
from anchordlm.policy.locating import find_policy
from anchordlm.policy.scorer import check_width
from anchordlm.utils.errors import InputError
from anchordlm.utils.hub import in_hub_cache
from anchordlm.utils.logging import log
from anchordlm.utils.own_modules import import_graph, read_source
from anchordlm.utils.reloading import search_beside
from anchordlm.utils.storage import CARD, atomic, read_versioned, write_text, write_versioned
from anchordlm.workflows.edits import names_of, policy_code
from anchordlm.workflows.model_card import model_card

_OF_TRAINING = ("README.md", "complete", "trainer_state.json", "training_args.bin", "*.pt", "*.pth", ".*")
_NAMES_PATHS = ("*config.json", CARD)


def export(policy: str | Path, out: Path, backbone: str | None = None) -> Path:
    """`backbone` is a hub id or a folder to take in place of the policy's own."""
    folder = find_policy(policy)
    trained = read_policy_card(folder)
    if out.is_file() or any(out.glob("*")):
        raise InputError(f"{out} isn't an empty folder. Export to a new one.")
    _check_results_hold(trained, folder)
    card, out = _with_whole_backbone(trained, folder, backbone), out.resolve()
    with atomic(out) as unfinished:
        _copy_model(folder, unfinished)
        if not (card.lora or card.scorer):  # it has all its weights, so this only says where they began
            card = card.model_copy(update={"base_model": _without_path(card.base_model)})
        card = card.with_paths(partial(_with_model, unfinished), partial(_with_data, unfinished))
        _write_card(unfinished, card)
        write_text(unfinished / "README.md", model_card(out.name, card, folder, is_replaced=bool(backbone)))
    return out


def _check_results_hold(card: PolicyCard, folder: Path) -> None:
    """A run's table goes out with its policy, so it must be that of the code that goes out."""
    run = folder.resolve().parent
    if folder.resolve().name != "policy" or not (run / "results.json").exists() or not (run / CARD).exists():
        return
    evaluated = read_versioned(run / CARD, "run").get("evaluation_code", {})
    present = policy_code(card.policy_kind, card.scorer.menu if card.scorer else ()) if evaluated else {}
    if keys := [key for key, code in present.items() if evaluated.get(key, code) != code]:
        raise InputError(
            f"The code of {', '.join(names_of(keys))} has changed since the policy was evaluated. Restore it, or "
            f"evaluate again with `anchordlm train {run / 'recipe.yaml'} --out {run}`."
        )


def _write_card(folder: Path, card: PolicyCard) -> None:
    """The weights are recorded as they are in the copies, which lack the files of training."""
    write_versioned(folder / CARD, "policy", fields := card.model_dump() | {"exported": True})
    weights = read_policy_card(folder).with_present_weights().model_dump(include={"backbone_weights", "base_weights"})
    write_versioned(folder / CARD, "policy", fields | weights)


def _with_whole_backbone(card: PolicyCard, folder: Path, backbone: str | None) -> PolicyCard:
    """A backbone that is an adapter becomes its base model, with that adapter as an option."""
    card.check_base_model()
    if not backbone:
        card.check_backbone_is_there()
        card.check_backbone(loads_its_revision=True)  # the export names that revision
    options: dict[str, Any] = card.backbone_options
    revision = None if backbone else card.backbone_revision
    family, adapter, chat = map(options.get, ("family", "adapter", "chat"))
    checkpoint = describe(backbone or card.backbone, family, adapter, chat, revision)
    check_width(folder, checkpoint.config)
    revision = checkpoint.revision if backbone else revision
    weights, adapter = portable(checkpoint.weights), portable(checkpoint.adapter or "")
    weights, revision = in_hub_cache(weights) or (weights, revision)
    options = options | checkpoint.options | ({"adapter": adapter} if adapter else {})
    return card.model_copy(update={"backbone": weights, "backbone_revision": revision, "backbone_options": options})


def _with_model(folder: Path, name: str, value: str) -> str:
    """A local model or file of code is copied into `folder`. Returns what the card is to call it."""
    file, colon, attribute = value.rpartition(":") if ".py:" in value else (value, "", "")
    if cached := in_hub_cache(file):
        return cached[0]
    if not (file.startswith("/") or colon):
        return value
    if not Path(file).exists():
        raise InputError(f"The policy needs {file}, which is no longer there. Restore it.")
    if not Path(file).is_dir():
        copy = _with_data(folder, name, file)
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


def _with_data(folder: Path, name: str, value: str) -> str:
    """Likewise for a file or a whole folder. Any other text, such as "/" or "..", stays as it is."""
    if not os.path.exists(value) or (path := Path(value)).name in ("", ".."):  # noqa: PTH110  (it may be long)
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
    """Returns the bytes."""
    destination.mkdir()
    files = [path for path in source.iterdir() if path.is_file() and not any(map(path.match, _OF_TRAINING))]
    for path in files:
        shutil.copyfile(path, destination / path.name)
        if any(map(path.match, _NAMES_PATHS)) and (fields := json.loads(path.read_bytes())) != _scrubbed(fields):
            write_text(destination / path.name, json.dumps(_scrubbed(fields), indent=2) + "\n")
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
