"""Find a saved policy's folder, by its path, its run's or its hub id, and the backbone that it was trained for."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from anchordlm.backbones.description import Description, describe
from anchordlm.policy.card import PolicyCard, read_policy_card
from anchordlm.utils.errors import InputError, UnreachableError
from anchordlm.utils.hub import HubBusyError, ModelFiles, may_be_hub_id, reading
from anchordlm.utils.storage import CARD


def find_policy(name: str | Path, revision: str | None = None, trust_remote_code: bool = False) -> Path:
    """A name such as runs/typo, whose first part is a folder here, is never asked for on the hub."""
    folder = Path(name).expanduser()
    if isinstance(name, str) and "/" in name and may_be_hub_id(name) and not Path(folder.parts[0]).exists():
        return _download(name, revision, trust_remote_code)
    if seeds := sorted(folder.glob("seed-*/policy")):
        raise InputError(f"{name} holds a policy for each seed. Name one, such as {seeds[0].parent}.")
    if (folder / "recipe.yaml").exists() and (folder / CARD).exists():
        return folder / "policy"
    return folder / "policy" if (folder / "policy").is_dir() else folder


def describe_own_backbone(card: PolicyCard, options: Mapping[str, Any], option: str) -> Description:
    """Describe a policy's backbone as it was in training: at its revision on the hub, or unchanged in its folder.

    `options` are keywords of `load_backbone`. `option` is how the user can name another backbone.
    """
    card.check_backbone_is_there(option)
    card.check_backbone(option, loads_its_revision=True)
    family, adapter, chat = map(options.get, ("family", "adapter", "chat"))
    try:
        return describe(card.backbone, family, adapter, chat, card.backbone_revision)
    except HubBusyError:
        raise
    except UnreachableError:
        card.check_backbone(option)  # says so if only the policy's revision is out of reach
        raise


def _download(name: str, revision: str | None, trust_remote_code: bool) -> Path:
    """The card comes first, so that nothing large is fetched for a model that is no policy."""
    missing = f"'{name}' is no folder, and the hub gives no policy by that name"
    try:
        files = ModelFiles.open(name, revision)
        path = files.find(CARD)
    except HubBusyError:
        raise
    except UnreachableError as error:
        raise UnreachableError(f"{missing}. {error}") from None
    if not path:
        raise UnreachableError(f"{missing}: it has no {CARD} for it.")
    card = read_policy_card(folder := Path(path).parent)
    files.fetch_all()
    with reading(f"the policy '{name}'"):
        options = (json.loads(path.read_bytes()).get("base_options", {}) for path in folder.glob(f"*/{CARD}"))
        code = [*card.plugins, *(family for part in options if ":" in (family := part.get("family", "")))]
    if code and not trust_remote_code:
        raise InputError(
            f"The policy '{name}' runs code of its own ({Path(code[0]).name}). Read that in {folder}. If you trust it, "
            "give that folder in place of the hub id, or pass trust_remote_code=True to load_policy."
        )
    return folder
