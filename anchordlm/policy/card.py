"""What a saved policy says of itself."""

from collections.abc import Callable, Iterable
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

Change = Callable[[str, str], str]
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

    @property
    def kind(self) -> str:
        return self.policy_kind or ("guesser" if self.guesses else "writer")

    def load_kind(self) -> PolicyKind:
        return load_kind(KindSettings(kind=self.policy_kind, guesses=self.guesses, **self.limits.model_dump()))

    @property
    def plugins(self) -> list[str]:
        """The names of any code that isn't ours, which using the policy would run."""
        sources = [source.name for source in self.scorer.menu] if self.scorer else []
        names = [self.policy_kind or "", str(self.backbone_options.get("family")), *sources]
        return [name for name in names if ":" in name]

    def with_paths(self, change: Change, change_option: Change | None = None) -> Self:
        """`change` is given each field that may name a file or a folder, after the name for a copy of that.

        `change_option` is given the texts among the options of the user's own sources, which may name none.
        """

        def changed(fields: dict[str, Any], keys: Iterable[str], prefix: str = "") -> dict[str, Any]:
            return fields | {key: change(prefix + key, fields[key]) for key in keys if isinstance(fields.get(key), str)}

        def option(name: str, value: Any) -> Any:
            if isinstance(value, dict):
                return {key: option(f"{name}_{key}", item) for key, item in value.items()}
            if isinstance(value, list):
                return [option(f"{name}_{index}", item) for index, item in enumerate(value)]
            return (change_option or change)(name, value) if isinstance(value, str) else value

        fields = changed(self.model_dump(), ("base_model", "backbone", "policy_kind"))
        fields["backbone_options"] = changed(self.backbone_options, ("adapter", "family"), "backbone_")
        for index, source in enumerate(fields["scorer"]["menu"]) if self.scorer else ():
            if ":" in source["name"]:
                source |= changed(source, ["name"], f"source_{index}_")
                source["options"] = option(f"source_{index}", source["options"])
        return validate(type(self), fields)

    def check_backbone_is_there(self) -> None:
        if Path(self.backbone).is_absolute() and not Path(self.backbone).is_dir():
            raise InputError(f"The policy's backbone is no longer in {self.backbone}. Name it with --backbone.")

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
    """A run's own backbone is looked for beside the policy first, so a run folder can be moved or copied.

    An exported policy names what lies in its own folder as ./NAME.
    """
    if not (folder / CARD).exists():
        raise InputError(f"{folder} holds no policy. A finished run keeps its policy in DIR/policy.")
    fields = read_versioned(folder / CARD, "policy")
    card = validate(PolicyCard, {key: fields[key] for key in PolicyCard.model_fields if key in fields})
    if fields.get("exported"):
        return card.with_paths(lambda _, name: f"{folder.absolute()}/{name[2:]}" if name.startswith("./") else name)
    beside = folder.resolve().parent / "backbone"
    if Path(card.backbone).name == beside.name and (beside / CARD).exists() and (beside.parent / CARD).exists():
        return card.model_copy(update={"backbone": str(beside)})
    return card
