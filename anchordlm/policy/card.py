"""The records in a saved policy's folder: its card, and the tasks that it has learned from."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from anchordlm import migrations
from anchordlm.backbones.backbone import Backbone
from anchordlm.backbones.settings import SCRATCH
from anchordlm.backbones.spec import BackboneSpec, base_model, describe
from anchordlm.core.anchor_settings import AnchorLimits
from anchordlm.core.decoding import Decoding
from anchordlm.core.task import Splits, Task
from anchordlm.envs.decontamination import bare_prompt, marks, marks_to_store, report_learned, seen_before, wording
from anchordlm.policy.settings import (
    COMPOSER,
    KIND_DESCRIPTIONS,
    REVISER,
    ComposerSettings,
    PolicySettings,
    ReviserSettings,
    ScorerSettings,
    SourceSettings,
)
from anchordlm.utils.digests import digest
from anchordlm.utils.errors import InputError, UnreachableError
from anchordlm.utils.hub import HubBusyError, ModelFiles, hub_revision, may_be_hub_id, model_identity, weights_digest
from anchordlm.utils.storage import CARD, read_lines, write_lines, write_versioned
from anchordlm.utils.validation import Settings, validate

PathChange = Callable[[str, str], str]  # (a name for a copy of the file, the field's value) -> its new value
_TASKS_FILE = "training_tasks.jsonl"
_SPLITS = ("train", "validation")


class PolicyCard(Settings):
    """The contents of a policy's anchordlm.json: what it was trained from, and for which backbone."""

    base_model: str
    base_revision: str | None
    lora: bool
    backbone: str
    backbone_revision: str | None
    decoding: Decoding
    limits: AnchorLimits
    backbone_options: dict[str, str | bool] = Field(default_factory=dict)  # keywords for load_backbone
    guesses: int = 0  # the width of its search for guesses at a hole, or 0 if it makes none
    policy_kind: str
    scorer: ScorerSettings | None = None
    composer: ComposerSettings | None = None
    reviser: ReviserSettings | None = None
    # These digests reveal a model that was retrained in place. A card without them isn't checked for that.
    backbone_weights: dict[str, str] = Field(default_factory=dict)  # of a local `model`, and of any `adapter`
    base_weights: str | None = None  # of a local base model

    @classmethod
    def new(cls, settings: PolicySettings, backbone: Backbone, decoding: Decoding, *, lora: bool = False) -> Self:
        """Return the card of a policy that is about to be trained."""
        return cls(
            base_model=settings.model,
            base_revision=None if settings.model == SCRATCH else hub_revision(settings.model),
            base_weights=_local_weights(settings.model),
            lora=lora,
            decoding=decoding,
            limits=settings.limits,
            guesses=settings.beam_width,
            policy_kind=settings.resolved_kind,
            scorer=settings.scorer if settings.has_menu else None,
            composer=settings.composer if settings.kind == COMPOSER else None,
            reviser=settings.reviser if settings.kind == REVISER else None,
            **_backbone_fields(backbone),
        )

    @property
    def kind(self) -> str:
        return self.policy_kind

    @property
    def description(self) -> str | None:
        """A phrase that says what a built-in kind of policy is, such as "a causal LM that ..."."""
        return KIND_DESCRIPTIONS.get(self.kind)

    @property
    def has_menu(self) -> bool:
        """Whether the policy chooses from a menu, and so has fixed rules to compare it with."""
        return any((self.scorer, self.composer, self.reviser))

    @property
    def revises(self) -> bool:
        """Whether its proposals are whole revised drafts, whose anchors no other arm can pin."""
        return self.reviser is not None

    @property
    def sources(self) -> list[SourceSettings]:
        """The sources of candidates that the policy uses, if any."""
        return self.scorer.menu if self.scorer else []

    @property
    def makes_guesses(self) -> bool:
        """Whether its proposals at a hole come with a guess at the whole hole."""
        return self.guesses > 0

    @property
    def needs_base_model(self) -> bool:
        """Whether `base_model` is loaded with the policy. If not, the policy's folder holds all of its weights."""
        return any((self.lora, self.scorer, self.reviser))

    @property
    def plugins(self) -> list[str]:
        """The names of any user's code that the policy runs."""
        names = [self.kind, str(self.backbone_options.get("family")), *(source.name for source in self.sources)]
        return [name for name in names if ":" in name]

    def save(self, folder: Path) -> None:
        write_versioned(folder / CARD, "policy", self.model_dump())

    def with_paths(self, change: PathChange, change_option: PathChange | None = None) -> Self:
        """Return the card with `change` applied to each field that may name a file or a folder.

        The strings among the options of a user's sources, which need not be paths, get `change_option` if it is given.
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
        for index, source in enumerate(fields["scorer"]["menu"] if self.scorer else []):
            if ":" in source["name"]:
                source |= changed(source, ["name"], f"source_{index}_")
                source["options"] = option(f"source_{index}", source["options"])
        return validate(type(self), fields)

    def check_backbone_is_there(self, option: str = "--backbone") -> None:
        if Path(self.backbone).is_absolute() and not Path(self.backbone).is_dir():
            raise InputError(f"The policy's backbone is no longer in {self.backbone}. Name it with {option}.")

    def check_backbone(self, option: str = "--backbone", *, loads_its_revision: bool = False) -> None:
        """Refuse a backbone that has been retrained in place since the policy was, or has a new revision on the hub.

        `option` tells the user, in the message, how to name another backbone. A backbone that can't be found is left
        for its loader to report. With `loads_its_revision`, a newer revision is no fault, as it won't be loaded.
        """
        if not _can_be_read(self.backbone):
            return
        with _unless_unreachable():
            parts = _backbone_parts(self.backbone, self.backbone_options)
            for part, weights in _weight_digests(parts).items():
                if self.backbone_weights.get(part, weights) != weights:
                    raise InputError(
                        f"The policy's backbone has changed: {parts[part]} holds other weights than those that the "
                        f"policy was trained for. Name a copy of the old backbone with {option}, or name the changed "
                        "one there to use it anyway."
                    )
            model, revision = parts["model"], self.backbone_revision
            if loads_its_revision or not revision or not _can_be_read(model):
                return
            if (now := hub_revision(model)) not in (None, revision):
                raise InputError(
                    f"The policy was trained for {model} at revision {revision}, and the hub's is {now} now. Name the "
                    f"folder that `hf download {model} --revision {revision}` prints with {option}, or name "
                    f"{self.backbone} there to use the new revision anyway."
                )

    def is_for(self, backbone: str) -> bool:
        """Tell whether this hub id or folder is the one that the policy names as its backbone."""
        return backbone == self.backbone or Path(backbone).resolve() == Path(self.backbone).resolve()

    def check_base_model(self) -> None:
        """Refuse a local base model that has been retrained in place. One on the hub is loaded at its revision."""
        if not (self.needs_base_model and self.base_weights):
            return
        if _local_weights(self.base_model) not in (None, self.base_weights):
            raise InputError(
                f"The policy's base model has changed: {self.base_model} holds other weights than those that the "
                "policy was trained from. Restore them, or train the policy again."
            )

    def with_present_weights(self) -> Self:
        """Return the card with the digests of the weights that its models have at present."""
        backbone = _weight_digests(_backbone_parts(self.backbone, self.backbone_options))
        return self.model_copy(update={"backbone_weights": backbone, "base_weights": _local_weights(self.base_model)})

    def for_backbone(self, backbone: Backbone) -> Self:
        return self.model_copy(update=_backbone_fields(backbone))


def describe_own_backbone(card: PolicyCard, options: Mapping[str, Any], option: str) -> BackboneSpec:
    """Describe a policy's backbone as it was in training: at its revision on the hub, or unchanged in its folder.

    `options` are keywords of `load_backbone`. `option` tells the user, in a message, how to name another backbone.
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


def _backbone_fields(backbone: Backbone) -> dict[str, Any]:
    options = backbone.options | {key: portable(value) for key, value in backbone.options.items() if key == "adapter"}
    weights: dict[str, str] = {}
    with _unless_unreachable():  # a backbone that was built in memory may have any name
        weights = _weight_digests(_backbone_parts(backbone.name, options))
    return {
        "backbone": portable(backbone.name),
        "backbone_revision": backbone.revision,
        "backbone_options": options,
        "backbone_weights": weights,
    }


def _backbone_parts(name: str, options: Mapping[str, Any]) -> dict[str, str]:
    """Return the hub ids or folders of a backbone's model and of any adapter. `name` may itself be the adapter."""
    if adapter := options.get("adapter"):
        return {"model": name, "adapter": adapter}
    if _can_be_read(name) and (base := base_model(ModelFiles.open(name))):
        return {"model": base, "adapter": name}
    return {"model": name}


def _weight_digests(parts: Mapping[str, str]) -> dict[str, str]:
    """Return a digest of each part's weights. A whole model on the hub needs none, since the card has its revision."""
    return {
        part: model_identity(name)
        for part, name in parts.items()
        if Path(name).is_dir() or (part == "adapter" and _can_be_read(name))
    }


@contextmanager
def _unless_unreachable() -> Iterator[None]:
    """Skip a check of a model that the hub doesn't serve, since it can't be loaded either. A busy hub still raises."""
    try:
        yield
    except HubBusyError:
        raise
    except UnreachableError:
        pass


def _can_be_read(name: str) -> bool:
    return name != SCRATCH and (Path(name).is_dir() or may_be_hub_id(name))


def _local_weights(name: str) -> str | None:
    """Return the digest of the weights in a model's folder, or None for a hub id."""
    return weights_digest(Path(name)) if name != SCRATCH and Path(name).is_dir() else None


def portable(name: str) -> str:
    """Make a folder's name absolute, so that the policy finds it from anywhere. A hub id stays as it is."""
    return str(Path(name).absolute()) if name and name != SCRATCH and Path(name).is_dir() else name


def read_policy_card(folder: Path) -> PolicyCard:
    """Read a saved policy's card, and make the paths in it point at where the files are.

    A backbone that the same run trained is looked for beside the policy first, so a run folder can be moved or copied.
    An exported policy names the files in its own folder as ./NAME.
    """
    if not (folder / CARD).exists():
        raise InputError(f"{folder} holds no policy. A finished run keeps its policy in DIR/policy.")
    fields = migrations.read(folder / CARD, "policy")
    card = validate(PolicyCard, {key: fields[key] for key in PolicyCard.model_fields if key in fields})
    if fields.get("exported"):
        return card.with_paths(lambda _, name: f"{folder.absolute()}/{name[2:]}" if name.startswith("./") else name)
    run, named = folder.resolve().parent, Path(card.backbone)
    beside = run.joinpath(*named.parts[-3:]) if named.match("rounds/*/backbone") else run / "backbone"
    if named.name == beside.name and (beside / CARD).exists() and (run / CARD).exists():
        return card.model_copy(update={"backbone": str(beside)})
    return card


@dataclass
class TrainingTasks:
    """The tasks that a policy has learned from. Only digests are kept, so a policy gives no task's text away."""

    splits: dict[str, str] = field(default_factory=dict)  # "train" or "validation", by the digest of a task's mark
    has_constraints: bool = False  # whether the marks cover the tasks' constraints

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Read a folder's record. It is empty for a policy that kept none, and for any other model."""
        if not cls.is_recorded_in(folder):
            return cls()
        path = folder / _TASKS_FILE
        lines = migrations.training_tasks(read_lines(path))
        if len(lines) != len(_SPLITS):
            raise InputError(f"{path} is cut short. Restore it, or delete it to go without the check of overlap.")
        return cls({mark: line["split"] for line in lines for mark in line["marks"]}, lines[0]["has_constraints"])

    @staticmethod
    def is_recorded_in(folder: Path) -> bool:
        return (folder / _TASKS_FILE).is_file()

    def save(self, folder: Path) -> None:
        lines = []
        for split in _SPLITS:
            keys = sorted(key for key in self.splits if self.splits[key] == split)
            lines.append({"split": split, "marks": keys, "has_constraints": self.has_constraints})
        write_lines(folder / _TASKS_FILE, lines)

    def add(self, tasks: Sequence[Task], split: str = "train") -> None:
        if tasks and not self.splits:
            self.has_constraints = True
        for key in map(digest, marks_to_store(tasks)):
            self.splits[key] = "train" if self.splits.get(key) == "train" else split

    def shared_with(self, splits: Splits, held_out: str) -> list[Task]:
        """Return the `held_out` tasks that the policy learned from. Its validation tasks count only against "test"."""
        learned = _SPLITS if held_out == "test" else _SPLITS[:1]

        def is_known(task: Task, across_sets: bool) -> bool:
            bare = [] if self.has_constraints else [wording(bare_prompt(task))]
            return any(self.splits.get(digest(mark)) in learned for mark in (*marks(task, across_sets), *bare))

        return seen_before(splits, held_out, is_known)

    def left_out(self, splits: Splits, held_out: str, overlap: str, policy: str | None, env: str) -> set[str]:
        """Apply `evaluation.overlap`, and return the ids of the tasks to drop. `policy` and `env` are for messages."""
        return report_learned(self.shared_with(splits, held_out), held_out, overlap, f"the policy {policy}", env)
