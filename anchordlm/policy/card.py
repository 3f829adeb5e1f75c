"""What a saved policy says of itself."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from anchordlm.backbones.backbone import Backbone
from anchordlm.backbones.description import base_model
from anchordlm.backbones.settings import SCRATCH
from anchordlm.core.decoding import Decoding
from anchordlm.core.limits import AnchorLimits
from anchordlm.policy.guesser import Guesser
from anchordlm.policy.kind import PolicyKind, Writer
from anchordlm.policy.settings import SCORER, KindSettings, ScorerSettings
from anchordlm.utils.errors import InputError, UnreachableError
from anchordlm.utils.hub import HubBusyError, ModelFiles, hub_revision, may_be_hub_id, model_identity, weights_digest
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
    # What tells a model from one that was retrained under its name. Earlier releases didn't record these.
    backbone_weights: dict[str, str] = Field(default_factory=dict)  # of a local `model`, and of any `adapter`
    base_weights: str | None = None  # of a local base model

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

    def check_backbone_is_there(self, option: str = "--backbone") -> None:
        if Path(self.backbone).is_absolute() and not Path(self.backbone).is_dir():
            raise InputError(f"The policy's backbone is no longer in {self.backbone}. Name it with {option}.")

    def check_backbone(self, option: str = "--backbone", *, loads_its_revision: bool = False) -> None:
        """Refuse a backbone that has been retrained in place since the policy was, or has a new revision on the hub.

        `option` is how the user can name a backbone here. One that can't be found is left to whatever loads it.
        A caller that loads `backbone_revision` itself needn't mind what the hub has since.
        """
        if not _can_be_read(self.backbone):
            return
        with _unless_unreachable():
            parts = _backbone_parts(self.backbone, self.backbone_options)
            for part, weights in _identities(parts).items():
                if self.backbone_weights.get(part, weights) != weights:
                    raise InputError(
                        f"The policy's backbone has changed: {parts[part]} holds other weights than those that the "
                        f"policy was trained for. Name a copy of the old backbone with {option}, or name the changed "
                        "one there to use it anyway."
                    )
            model, revision = parts["model"], None if loads_its_revision else self.backbone_revision
            if revision and _can_be_read(model) and (now := hub_revision(model)) not in (None, revision):
                raise InputError(
                    f"The policy was trained for {model} at revision {revision}, and the hub's is {now} now. Name the "
                    f"folder that `hf download {model} --revision {revision}` prints with {option}, or name "
                    f"{self.backbone} there to use the new revision anyway."
                )

    def is_for(self, backbone: str) -> bool:
        """Whether this hub id or folder is the one that the policy names as its backbone."""
        return backbone == self.backbone or Path(backbone).resolve() == Path(self.backbone).resolve()

    def check_base_model(self) -> None:
        """Refuse a local base model that has been retrained in place. One on the hub is loaded at its revision."""
        is_needed = self.lora or self.scorer
        if is_needed and self.base_weights and local_weights(self.base_model) not in (None, self.base_weights):
            raise InputError(
                f"The policy's base model has changed: {self.base_model} holds other weights than those that the "
                "policy was trained from. Restore them, or train the policy again."
            )

    def with_present_weights(self) -> Self:
        """The card with the weights that its models have now."""
        backbone = _identities(_backbone_parts(self.backbone, self.backbone_options))
        return self.model_copy(update={"backbone_weights": backbone, "base_weights": local_weights(self.base_model)})

    def for_backbone(self, backbone: Backbone) -> Self:
        return self.model_copy(update=backbone_fields(backbone))


def load_kind(settings: KindSettings) -> PolicyKind:
    """A scorer's causal LM is a guesser."""
    name = settings.kind or ("guesser" if settings.guesses else "writer")
    return find_class(name, KINDS, PolicyKind, "policy.kind")(settings)  # type: ignore[type-abstract]


def backbone_fields(backbone: Backbone) -> dict[str, Any]:
    options = backbone.options | {key: portable(value) for key, value in backbone.options.items() if key == "adapter"}
    weights: dict[str, str] = {}
    with _unless_unreachable():  # a backbone that was built in memory may have any name
        weights = _identities(_backbone_parts(backbone.name, options))
    return {
        "backbone": portable(backbone.name),
        "backbone_revision": backbone.revision,
        "backbone_options": options,
        "backbone_weights": weights,
    }


def _backbone_parts(name: str, options: Mapping[str, Any]) -> dict[str, str]:
    """The hub ids or folders of a backbone's whole model and of any adapter. `name` may itself be the adapter."""
    if adapter := options.get("adapter"):
        return {"model": name, "adapter": adapter}
    if _can_be_read(name) and (base := base_model(ModelFiles.open(name))):
        return {"model": base, "adapter": name}
    return {"model": name}


def _identities(parts: Mapping[str, str]) -> dict[str, str]:
    """A whole model on the hub is left out, since the card has its revision."""
    return {
        part: model_identity(name)
        for part, name in parts.items()
        if Path(name).is_dir() or (part == "adapter" and _can_be_read(name))
    }


@contextmanager
def _unless_unreachable() -> Iterator[None]:
    """A model that the hub doesn't give can't be loaded either. A hub that is only busy may give it a moment later."""
    try:
        yield
    except HubBusyError:
        raise
    except UnreachableError:
        pass


def _can_be_read(name: str) -> bool:
    return name != SCRATCH and (Path(name).is_dir() or may_be_hub_id(name))


def local_weights(name: str) -> str | None:
    """The digest of the weights in a model's folder. None for a hub id."""
    return weights_digest(Path(name)) if name != SCRATCH and Path(name).is_dir() else None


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
    run, named = folder.resolve().parent, Path(card.backbone)
    beside = run.joinpath(*named.parts[-3:]) if named.match("rounds/*/backbone") else run / "backbone"
    if named.name == beside.name and (beside / CARD).exists() and (run / CARD).exists():
        return card.model_copy(update={"backbone": str(beside)})
    return card
