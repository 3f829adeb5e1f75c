"""The `policy` section of a recipe. Nothing here imports torch, so that a recipe loads quickly."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from anchordlm.backbones.settings import SCRATCH, Lora, Size
from anchordlm.core.anchor_settings import AnchorLimits
from anchordlm.utils.errors import InputError
from anchordlm.utils.validation import Settings

WRITER, GUESSER, SCORER, COMPOSER, REVISER = "writer", "guesser", "scorer", "composer", "reviser"
DEFAULT_GUESSES = 8
# What each built-in kind is, to follow the words "It is".
KIND_DESCRIPTIONS = {
    WRITER: "a causal LM that writes each anchor with its position",
    GUESSER: "a causal LM that guesses at a hole, and pins the part of its guess that surprises the backbone",
    SCORER: "a small network that chooses among a menu of candidate anchors",
    COMPOSER: "a small network that places what the constraints require, one anchor after another",
    REVISER: "a small network that chooses which spans of a draft stay pinned, and how long the gaps between them are",
}
# These have few weights, so they take large steps. Where most rollouts come from the cache, they take large batches.
_GRPO_DEFAULTS = {
    SCORER: {"batch_size": 256, "learning_rate": 3e-2},
    COMPOSER: {"learning_rate": 0.15},
    REVISER: {"batch_size": 512, "group_size": 16, "learning_rate": 1e-2},
}
_COMPOSER_LIMITS = {"max_anchors": 32, "max_tokens": 32}  # so that it pins all that is required


class SourceSettings(Settings):
    """A source of candidates for a scorer's menu. One with no options can be given by its name alone."""

    name: str
    """A built-in source, or your own as `file.py:function`."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the source."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, data: object) -> object:
        return {"name": data} if isinstance(data, str) else data


class ScorerSettings(Settings):
    """The settings of a scorer, which chooses among a menu of candidate anchors."""

    menu: list[SourceSettings] = Field(
        default=[SourceSettings(name=name) for name in ("lengths", "guesses", "constraints", "tokens")], min_length=1
    )
    """The sources of candidates that fill the menu."""
    lengths: list[PositiveInt] | None = None
    """A shortlist of lengths for a hole of unknown length, such as `[3, 4, 5]`. Only these lengths and those of the
    model's guesses are tried. That is faster, but may cost accuracy. By default every length is tried.
    """
    states: bool = True
    """Whether the scorer reads the backbone's hidden states. If it does, it fits only backbones of that width."""
    hidden: int = Field(default=0, ge=0, le=4096)
    """The width of the scorer's hidden layer. With 0 the scorer is linear."""


class ComposerSettings(Settings):
    """The settings of a composer, which places the words or JSON keys that a task requires."""

    max_gap: int = Field(default=4, gt=0, le=256)
    """The most masks that it leaves before an anchor, or before the end of the text. Raise it for longer
    JSON values.
    """
    ending: str | None = Field(default=None, min_length=1)
    """A text to pin after the last anchor, such as a full stop."""


class ReviserSettings(Settings):
    """The settings of a reviser, which chooses the spans of a draft that the backbone writes again."""

    menu: list[Literal["deletions", "words", "lengths", "lines", "tails"]] | None = Field(default=None, min_length=1)
    """The sources of edits. The default is `deletions`, `words` and `lengths` if the tasks have drafts, and otherwise
    `lines` and `tails`.
    """
    language: str | None = None
    """The programming language to assume for a prompt that comes without a task, as in `generate`. By default it is the
    training tasks' language.
    """
    hidden: int = Field(default=32, gt=0, le=4096)
    """The width of the network's hidden layer."""


class PolicySettings(AnchorLimits):
    """The policy, which proposes anchors for each task. Write `policy: {}` for a scorer with the default settings."""

    kind: str | None = None
    """`scorer`, `writer`, `guesser`, `composer`, `reviser`, or your own as `file.py:Class`.

    With no `model`, the default is `scorer`. With a `model`, the default is `writer`, or `guesser` if all tasks are
    holes with tests or references.
    """
    guesses: int = Field(default=DEFAULT_GUESSES, gt=0, le=256)
    """The width of the beam search that guesses at a hole's text."""
    model: str = SCRATCH
    """A causal LM's hub id or folder. You must set it for a writer or a guesser. `scratch` gives those a small Llama
    with random weights. Other built-in kinds don't need it. A scorer uses the model to guess a hole's text, and a
    reviser uses it to rate a draft's words.
    """
    start: str | None = None
    """A saved policy to train further, in place of the warm start: its folder, its run's folder or a hub id. It keeps
    its own kind, model, adapter and menu. The arm `warm_start` evaluates it as it was saved.
    """
    scorer: ScorerSettings = ScorerSettings()
    composer: ComposerSettings = ComposerSettings()
    reviser: ReviserSettings = ReviserSettings()
    size: Size = Size()
    """The shape of a writer or a guesser, if `model` is `scratch`."""
    lora: Lora | None = None
    """Train a LoRA adapter on `model`. Without one, a writer or a guesser trains all its weights, and a scorer leaves
    its model frozen.
    """

    @property
    def resolved_kind(self) -> str:
        assert self.kind is not None, "resolve_settings fills in the kind"
        return self.kind

    @property
    def limits(self) -> AnchorLimits:
        return AnchorLimits(**self.model_dump(include=set(AnchorLimits.model_fields)))

    @property
    def has_menu(self) -> bool:
        """Whether the policy chooses from a menu that sources of candidates fill."""
        return self.kind == SCORER

    @property
    def sources(self) -> list[SourceSettings]:
        """The sources of candidates that the policy uses, if any."""
        return self.scorer.menu if self.has_menu else []

    @property
    def beam_width(self) -> int:
        """The width of the policy's search for guesses at a hole, or 0 if it makes no guesses."""
        is_guessing = self.kind == GUESSER or (self.has_menu and self.model != SCRATCH)
        return self.guesses if is_guessing else 0

    def unused_keys(self) -> Iterator[tuple[str, list[str], str]]:
        """Yield a section of the recipe, the keys in it that this policy ignores, and what those keys need."""
        if self.kind != COMPOSER:
            yield "policy.composer", list(ComposerSettings.model_fields), "policy.kind=composer"
        if self.kind != REVISER:
            yield "policy.reviser", list(ReviserSettings.model_fields), "policy.kind=reviser"
        if self.model != SCRATCH or self.has_menu:
            yield "policy.size", list(Size.model_fields), "a writer or a guesser with policy.model=scratch"
        if self.has_menu and not self.lora:
            yield "warm_start", ["source", "spans"], "a causal LM to train, which a scorer has only with policy.lora"

    def check_trl_keys(self, keys: Sequence[str]) -> None:
        """Refuse keys of `grpo` that only TRL's trainer reads, where the kind's name shows that it isn't used."""
        if keys and self.has_menu:
            raise ValueError(f"A scorer's GRPO has no grpo.{keys[0]}. Leave it out.")

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_kind(cls, data: Any) -> object:
        if _kind_of(data) == SCORER:
            return data | {"model": data.get("model") or SCRATCH, "kind": SCORER}
        if _kind_of(data) == COMPOSER and not data.get("start"):
            return _COMPOSER_LIMITS | data
        return data

    @model_validator(mode="before")
    @classmethod
    def _refuse_no_guesses(cls, data: Any) -> object:
        if not isinstance(data, dict) or data.get("guesses") != 0:
            return data
        if _kind_of(data) == SCORER:
            raise ValueError("guesses must be above 0. For a scorer that makes none, leave out `guesses` and `model`.")
        raise ValueError(
            "guesses must be above 0. For a policy that makes none, write `kind: writer` in place of `guesses: 0`."
        )

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.kind in (WRITER, GUESSER):
            self.require_model()
        if self.lora and self.model == SCRATCH and not self.start:
            raise ValueError("LoRA adapts a pretrained model. Name one in policy.model, or set policy.lora=null.")
        if self.scorer.model_dump() != ScorerSettings().model_dump() and not self.has_menu:
            raise ValueError("Only a scorer reads policy.scorer. Set policy.kind=scorer, or leave it out.")
        if self.kind == GUESSER and self.grid > 1:
            raise ValueError("A guesser's positions are exact. Leave policy.grid out, or use policy.kind=writer.")
        if self.size.window:
            raise ValueError("Only a backbone takes size.window. Leave it out of the policy's size.")
        return self

    def require_model(self) -> None:
        """Refuse a section that names neither a causal LM nor a saved policy."""
        if "model" not in self.model_fields_set and not self.start:
            raise InputError("Missing key 'policy.model'. Name a causal LM's hub id or folder, or scratch.")


def _kind_of(section: object) -> object:
    """Return the kind that an unchecked `policy` section names. With no kind, model or start it is a scorer."""
    if not isinstance(section, dict):
        return None
    return section.get("kind") if any(map(section.get, ("kind", "model", "start"))) else SCORER


def grpo_defaults(section: object) -> dict[str, Any]:
    """Return the defaults for `grpo` that a `policy` section brings. The section is a dict, and may be unchecked."""
    return dict(_GRPO_DEFAULTS.get(str(_kind_of(section)), {}))


def keys_in_use(section: Mapping[str, Any]) -> dict[str, Any]:
    """Return a resolved `policy` section without the keys that its kind ignores, for a report to show."""
    kind, has_model = section.get("kind"), section.get("model") != SCRATCH
    is_used = {
        "scorer": kind == SCORER,
        "composer": kind == COMPOSER,
        "reviser": kind == REVISER,
        "size": kind not in (SCORER, COMPOSER, REVISER) and not has_model,
        "guesses": kind == GUESSER or (kind == SCORER and has_model),
    }
    return {key: value for key, value in section.items() if is_used.get(key, True)}


def plain_words(kind: str, model: str) -> str:
    """Return a sentence or two that tell a report's reader what a built-in kind does. Other kinds get no text."""
    origin = "a language model trained from scratch" if model == SCRATCH else f"the language model {model}"
    sentences = {
        WRITER: f"Here it writes each anchor and its position as text. It is {origin}.",
        GUESSER: f"Here it guesses the missing text, and the anchor is cut from that guess. It is {origin}.",
        SCORER: "Here it scores a menu of candidate anchors, and picks one.",
        COMPOSER: "Here it places what each task requires one anchor after another, and chooses their order and gaps.",
        REVISER: "Here it is shown a draft, and chooses which spans stay pinned. The backbone writes the gaps again.",
    }
    return sentences.get(kind, "")
