"""What a saved policy says of itself."""

from pathlib import Path
from typing import Any, Self

from pydantic import Field

from anchordlm.backbones.backbone import Backbone
from anchordlm.backbones.settings import SCRATCH
from anchordlm.core.decoding import Decoding
from anchordlm.core.limits import AnchorLimits
from anchordlm.policy.guesser import Guesser
from anchordlm.policy.kind import PolicyKind, Writer
from anchordlm.policy.settings import SCORER, KindSettings, ScorerSettings
from anchordlm.utils.errors import InputError
from anchordlm.utils.plugins import find_class
from anchordlm.utils.storage import CARD, read_versioned
from anchordlm.utils.validation import Settings, validate

KINDS: dict[str, type[PolicyKind]] = {"writer": Writer, "guesser": Guesser, SCORER: Guesser}


class PolicyCard(Settings):
    """What a policy was trained from, and for."""

    base_model: str
    base_revision: str | None
    lora: bool
    backbone: str
    backbone_revision: str | None
    decoding: Decoding
    limits: AnchorLimits
    backbone_options: dict[str, str | bool] = Field(default_factory=dict)  # keywords for load_backbone
    guesses: int = 0  # a guesser's beam width
    policy_kind: str | None = None  # before format 3, `guesses` alone told the kind
    scorer: ScorerSettings | None = None

    def load_kind(self) -> PolicyKind:
        return load_kind(KindSettings(kind=self.policy_kind, guesses=self.guesses, **self.limits.model_dump()))

    def for_backbone(self, backbone: Backbone) -> Self:
        return self.model_copy(update=backbone_fields(backbone))


def load_kind(settings: KindSettings) -> PolicyKind:
    """A scorer's causal LM is a guesser."""
    name = settings.kind or ("guesser" if settings.guesses else "writer")
    return find_class(name, KINDS, PolicyKind, "policy.kind")(settings)  # type: ignore[type-abstract]


def backbone_fields(backbone: Backbone) -> dict[str, Any]:
    options = backbone.options | {key: portable(value) for key, value in backbone.options.items() if key == "adapter"}
    return {"backbone": portable(backbone.name), "backbone_revision": backbone.revision, "backbone_options": options}


def portable(name: str) -> str:
    """A folder by its full path, so that the policy finds it from anywhere."""
    return str(Path(name).absolute()) if name and name != SCRATCH and Path(name).is_dir() else name


def read_policy_card(folder: Path) -> PolicyCard:
    """A run's own backbone is looked for beside the policy first, so a run folder can be moved or copied."""
    if not (folder / CARD).exists():
        raise InputError(f"{folder} holds no policy. A finished run keeps its policy in DIR/policy.")
    fields = read_versioned(folder / CARD, "policy")
    card = validate(PolicyCard, {key: fields[key] for key in PolicyCard.model_fields if key in fields})
    beside = folder.resolve().parent / "backbone"
    if Path(card.backbone).name == beside.name and (beside / CARD).exists() and (beside.parent / CARD).exists():
        return card.model_copy(update={"backbone": str(beside)})
    return card
