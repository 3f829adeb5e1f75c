"""The interface of every policy, and the policy that is a causal LM."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property, partial, wraps
from pathlib import Path
from typing import Any, Self, TypeVar
from weakref import WeakSet, WeakValueDictionary

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers import AutoTokenizer, PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from anchordlm.backbones.backbone import Backbone
from anchordlm.backbones.codec import Codec
from anchordlm.backbones.settings import SCRATCH
from anchordlm.causal_lm.local import (
    causal_lm_dtype,
    count_positions_after_padding,
    describe_causal_lm,
    has_full_attention,
    load_causal_lm,
    unwrapped,
    without_sampling_settings,
)
from anchordlm.core.anchor_settings import AnchorLimits, Template
from anchordlm.core.canvas import Prompt, ProposedAnchors
from anchordlm.core.decoding import Decoding
from anchordlm.core.task import Task, name_task_in_errors, noise_seed
from anchordlm.denoising.sampler import RolloutCache
from anchordlm.policy.card import PolicyCard, TrainingTasks, portable
from anchordlm.policy.kinds import PolicyKind, load_kind
from anchordlm.policy.proposals import Proposal, Proposer
from anchordlm.policy.settings import COMPOSER, DEFAULT_GUESSES, GUESSER, REVISER, SCORER, WRITER, PolicySettings
from anchordlm.utils import distributed
from anchordlm.utils.digests import digest
from anchordlm.utils.errors import InputError
from anchordlm.utils.hub import read_model_files
from anchordlm.utils.logging import log
from anchordlm.utils.plugins import lasting_name_of
from anchordlm.utils.storage import atomic
from anchordlm.utils.validation import validate

PROMPTS_AT_ONCE = 16  # how many prompts a policy's causal LM reads together, and how many menus share batches
BACKBONE_OPTION = "load_policy's `backbone=` (in a command, --backbone)"
PromptCheck = Callable[[Prompt, int], object]  # given a prompt and the response's length; raises an InputError
MakeRecords = Callable[[Sequence[Task]], list[dict[str, Any]]]  # a JSON record for each task, with its `task_id`
Decode = Callable[[dict[str, Any]], Any]  # turns such a record into what the policy works with, such as a menu
Decoded = TypeVar("Decoded")
_RECORDS_AT_ONCE = 64  # that one process makes before they are decoded


def uncached(name: str, identity: str, tasks: Sequence[Task], make: MakeRecords, decode: Decode) -> list[Any]:
    """Do as `Context.cached` does, where there is no folder to save the records in."""
    size = _RECORDS_AT_ONCE * distributed.size()
    chunks = (tasks[first : first + size] for first in range(0, len(tasks), size))
    return [decode(record) for chunk in chunks for record in distributed.share_out(make, chunk)]


def decoded_once(decode: Callable[..., Decoded]) -> Callable[..., Decoded]:
    """Make a function of JSON values return the same object for equal values, for as long as anything holds it.

    So all who load a menu share one copy, and it is freed when the last of them is done.
    """
    held: WeakValueDictionary[str, Any] = WeakValueDictionary()

    @wraps(decode)
    def shared(*values: Any) -> Decoded:
        key = digest([json.dumps(values).encode()])
        held[key] = decoded = held.get(key) or decode(*values)
        return decoded

    return shared


@dataclass(frozen=True)
class Context:
    """What a policy proposes for: the backbone, how it denoises, and the limits on anchors.

    `cached(name, identity, tasks, make, decode)` returns what `decode` makes of each task's record. It calls `make`
    only for the tasks that no earlier call with the same name and identity has saved. Every process must call it.
    """

    backbone: Backbone
    decoding: Decoding
    limits: AnchorLimits
    cache: RolloutCache | None = None
    cached: Callable[[str, str, Sequence[Task], MakeRecords, Decode], list[Any]] = uncached
    seed: int = 0

    def noise(self, task: Task) -> int:
        """Return the seed of a task's noise, for a policy that denoises as it chooses."""
        return noise_seed(self.seed, task)


class Policy(ABC):
    """A model that proposes anchors for a prompt. Get one from `load_policy` or `Policy.from_model`.

    Attributes:
        model: The policy's causal LM, or a `PeftModel` around one. It is None for a policy that has none.
        tokenizer: That model's tokenizer.
        card: What the policy was trained from, and for which backbone.
        training_tasks: Hashes of the tasks that it has learned from.
    """

    model: Any = None
    tokenizer: Any = None

    def __init__(self, card: PolicyCard) -> None:
        self.card, self.training_tasks = card, TrainingTasks()
        self._checked_backbones: WeakSet[Backbone] = WeakSet()

    @staticmethod
    def from_model(
        model: Any, backbone: Backbone, decoding: Decoding | None = None, *, tokenizer: Any = None, **settings: Any
    ) -> "LanguageModelPolicy":
        """Make a policy from a causal LM, to train in your own script.

        Args:
            model: A hub id, a folder or a loaded causal LM, which may be a `PeftModel`. With an adapter, the base
                weights must be unchanged, since only the adapter is saved.
            backbone: The frozen backbone to steer.
            decoding: How the backbone denoises. Unset keys take the backbone's recommended values.
            tokenizer: By default the model's own.
            **settings: Keys of a recipe's `policy` section, such as `kind`, `lora` and `max_tokens`. The default kind
                is `writer`. Setting the key `guesses` makes it `guesser`.

        Returns:
            A `Policy`. Give its `model` and `tokenizer` to TRL's trainers, and then `save` it.

        Examples:
            >>> backbone = load_backbone("answerdotai/ModernBERT-base")
            >>> policy = Policy.from_model("openai-community/gpt2", backbone, Decoding(length=8), lora={"rank": 8})
        """
        if not isinstance(backbone, Backbone):
            raise InputError("The second argument is the backbone, from load_backbone. A tokenizer goes by keyword.")
        if not isinstance(decoding, Decoding | None):
            raise InputError(f"decoding must be a Decoding, such as Decoding(length=8), not {decoding!r:.80}.")
        is_loaded = not isinstance(model, str | Path)
        name = portable(model.name_or_path if is_loaded else str(model)) or SCRATCH
        checked = _settings_for_script(name, settings)
        if name == SCRATCH and not (is_loaded and tokenizer):
            raise InputError("A model with no hub id or folder must be given loaded, with its `tokenizer`.")
        if is_loaded:
            tokenizer = tokenizer or describe_causal_lm(name)[0]
            without_sampling_settings(unwrapped(model))
        else:
            model, its_own = _load_base_model(checked, backbone.device)
            tokenizer = tokenizer or its_own
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        count_positions_after_padding(model)
        decoding = (decoding or Decoding()).over(backbone.decoding)
        return LanguageModelPolicy.around(model, tokenizer, checked, backbone, decoding)

    @classmethod
    @abstractmethod
    def resolve(
        cls, settings: PolicySettings, tasks: Sequence[Task], templates: Mapping[str, Template]
    ) -> PolicySettings:
        """Return the settings with all that depends on the tasks and templates filled in, including `kind`."""

    @classmethod  # noqa: B027
    def check(cls, settings: PolicySettings, tasks: Sequence[Task], codec: Codec, length: int) -> None:
        """Refuse resolved settings that can't work on these tasks. No weights are loaded."""

    @classmethod  # noqa: B027
    def check_fit(cls, folder: Path, backbone: PreTrainedConfig) -> None:
        """Refuse a backbone that the saved policy can't steer, given its config. Most policies fit any backbone."""

    @classmethod
    def prompt_checker(cls, folder: Path, card: PolicyCard) -> PromptCheck:
        """Return a function that refuses a prompt which the saved policy can't read. No weights are loaded."""
        return lambda prompt, length: None

    @classmethod
    @abstractmethod
    def new(cls, settings: PolicySettings, backbone: Backbone, decoding: Decoding) -> Self:
        """Return an untrained policy. `settings` is the recipe's `policy` section, with its defaults filled in."""

    @classmethod
    @abstractmethod
    def load(cls, folder: Path, card: PolicyCard, device: torch.device, trainable: bool) -> Self:
        """Load the weights that `write_weights` wrote. Callers use `load_policy`, which reads the card."""

    @abstractmethod
    def write_weights(self, folder: Path) -> None:
        """Write the policy's weights into a folder that exists."""

    @abstractmethod
    def greedy_proposals(self, context: Context, prompts: Sequence[Prompt | Task]) -> list[Proposal]:
        """Return the policy's best proposal for each prompt, with its cost. Nothing is sampled."""

    def proposer(self, context: Context, tasks: Sequence[Task]) -> Proposer:
        """Return a function that proposes for any of these tasks, as often as it is asked.

        A policy may do work for the tasks in advance here, so every process must call this.
        """
        return lambda chunk: self.proposals(context.backbone, chunk, context.decoding, context.limits)

    def rule_proposers(self, context: Context, tasks: Sequence[Task]) -> dict[str, Proposer]:
        """Return a `proposer` for each of the policy's fixed, untrained rules, by name. Most policies have none."""
        return {}

    def __repr__(self) -> str:
        return f"Policy({self.card!r})"

    @property
    def backbone(self) -> str:
        """The hub id or folder of the backbone that the policy was trained for."""
        return self.card.backbone

    @property
    def backbone_options(self) -> dict[str, Any]:
        """The keywords for `load_backbone` that it was trained with, such as an adapter or a hub model's revision."""
        revision = self.card.backbone_revision
        return self.card.backbone_options | ({"revision": revision} if revision else {})

    @property
    def decoding(self) -> Decoding:
        """The sampler's settings that the policy was trained for."""
        return self.card.decoding

    def propose(
        self, backbone: Backbone, prompts: Sequence[Prompt | Task], decoding: Decoding | None = None
    ) -> list[ProposedAnchors]:
        """Propose anchors greedily. For a reviser, call `revise` instead.

        Args:
            backbone: The backbone to steer.
            prompts: Strings, chats, `Hole`s or `Task`s, as for `denoise`.
            decoding: By default the policy's own.

        Returns:
            The `anchors` for `denoise`, with one sequence for each prompt. It is empty if the proposal was invalid.
                Each sequence also carries any hole length that the policy chose, and `denoise` uses that length.

        Raises:
            InputError: If the policy's own backbone has been retrained, or is at another revision.
        """
        self.check_backbone(backbone)
        proposals = self.proposals(backbone, prompts, decoding)
        return [ProposedAnchors(proposal.anchors, proposal.length) for proposal in proposals]

    def check_backbone(self, backbone: Backbone) -> None:
        """Refuse the policy's own backbone if it has been retrained since, or is at another revision."""
        if backbone not in self._checked_backbones and self.card.is_for(backbone.name):
            is_its_revision = backbone.revision == self.card.backbone_revision
            self.card.check_backbone(BACKBONE_OPTION, loads_its_revision=is_its_revision)
            self._checked_backbones.add(backbone)

    @torch.no_grad()
    def proposals(
        self,
        backbone: Backbone,
        prompts: Sequence[Prompt | Task],
        decoding: Decoding | None = None,
        limits: AnchorLimits | None = None,
        seed: int = 0,
    ) -> list[Proposal]:
        """Return the best proposal for each prompt. The decoding and the limits are by default the policy's own."""
        decoding = (decoding or self.decoding).over(self.decoding)
        return self.greedy_proposals(Context(backbone, decoding, limits or self.card.limits, seed=seed), prompts)

    def save(self, folder: str | Path) -> None:
        """Write the policy to a new or empty folder. With several processes, call this in only one.

        A policy that was made with LoRA stores only its adapter. If you gave a trainer a `peft_config` instead, first
        set `policy.model = trainer.model`. That adapter is merged into the saved weights.
        """
        if Path(folder).is_file() or any(Path(folder).glob("*")):
            raise InputError(f"{folder} isn't an empty folder. Save the policy to a new one.")
        with atomic(Path(folder).resolve()) as unfinished:  # it may be a link to an empty folder
            unfinished.mkdir()
            self.write_weights(unfinished)
            self.write_records(unfinished)

    def write_records(self, folder: Path) -> None:
        """Write the card and the record of the training tasks."""
        self.training_tasks.save(folder)
        self.card.save(folder)

    def complete_checkpoint(self, checkpoint: Path) -> None:
        """Add to a Trainer checkpoint what it needs to load as a policy."""
        self.write_weights(checkpoint)
        self.write_records(checkpoint)


class LanguageModelPolicy(Policy):
    """A causal LM that writes text. Its `text_format` says what it reads, and how its text becomes anchors."""

    def __init__(self, card: PolicyCard, model: Any, tokenizer: Any) -> None:
        super().__init__(card)
        self.model, self.tokenizer = model, tokenizer

    @cached_property
    def text_format(self) -> PolicyKind:
        return load_kind(self.card.kind, self.card.limits, self.card.guesses)

    @classmethod
    def resolve(
        cls, settings: PolicySettings, tasks: Sequence[Task], templates: Mapping[str, Template]
    ) -> PolicySettings:
        """Unless a kind is named, make it a guesser wherever it can guess and there are right answers to guess at."""
        settings.require_model()
        has_answers = any(task.has_verdict or task.reference for task in tasks)
        if settings.kind == GUESSER or (settings.kind is None and has_answers and settings.grid == 1):
            reason = why_no_guesses(settings.model, tasks)
            if not reason:
                return settings.model_copy(update={"kind": GUESSER})
            if settings.kind:
                raise InputError(f"policy.kind is guesser, but {reason}. Use policy.kind=writer.")
        return settings.model_copy(update={"kind": settings.kind or WRITER, "guesses": DEFAULT_GUESSES})

    @classmethod
    def check(cls, settings: PolicySettings, tasks: Sequence[Task], codec: Codec, length: int) -> None:
        kind = text_format_of(settings)
        if settings.model == SCRATCH:  # its tokenizer is yet to be trained
            return
        tokenizer, context = describe_causal_lm(settings.model)
        for task in tasks:
            with name_task_in_errors(task):
                kind.encode(tokenizer, context, codec.prompt(task), length)

    @classmethod
    def prompt_checker(cls, folder: Path, card: PolicyCard) -> PromptCheck:
        model = card.base_model if card.needs_base_model else str(folder)
        kind = load_kind(card.kind, card.limits, card.guesses)
        return partial(kind.encode, *describe_causal_lm(model, revision=card.base_revision))

    @classmethod
    def new(cls, settings: PolicySettings, backbone: Backbone, decoding: Decoding) -> Self:
        model, tokenizer = _load_base_model(settings, backbone.device)
        return cls.around(model, tokenizer, settings, backbone, decoding)

    @classmethod
    def around(
        cls, model: Any, tokenizer: Any, settings: PolicySettings, backbone: Backbone, decoding: Decoding
    ) -> Self:
        """Return a new policy around the loaded `settings.model`, which gets any LoRA adapter here."""
        if lora := settings.lora:
            config = LoraConfig(task_type="CAUSAL_LM", r=lora.rank, lora_alpha=lora.alpha, target_modules="all-linear")
            config.fan_in_fan_out = any(isinstance(module, Conv1D) for module in model.modules())  # as in GPT-2
            model = get_peft_model(model, config)
        tokenizer.padding_side = "left"
        policy = cls(PolicyCard.new(settings, backbone, decoding, lora=isinstance(model, PeftModel)), model, tokenizer)
        policy.training_tasks = TrainingTasks.load(Path(settings.model))  # that model may itself be a saved policy
        return policy

    @classmethod
    def load(cls, folder: Path, card: PolicyCard, device: torch.device, trainable: bool) -> Self:
        if card.needs_base_model:
            dtype = causal_lm_dtype(card.base_model, device, revision=card.base_revision, training=True)
            model = load_causal_lm(card.base_model, device, dtype, card.base_revision)
        else:
            model = load_causal_lm(str(folder), device, torch.float32)
        if card.lora:
            model = PeftModel.from_pretrained(model, folder, is_trainable=trainable, torch_device=str(device))
        elif card.needs_base_model:  # the folder holds nothing of the causal LM
            return cls(card, model, describe_causal_lm(card.base_model, revision=card.base_revision)[0])
        return cls(card, model, AutoTokenizer.from_pretrained(folder, padding_side="left"))

    def greedy_proposals(self, context: Context, prompts: Sequence[Prompt | Task]) -> list[Proposal]:
        model, length, limits = self.model.eval(), context.decoding.length, context.limits
        return self.text_format.propose(
            model, self.tokenizer, context.backbone, prompts, length, limits, PROMPTS_AT_ONCE
        )

    @property
    def _saves_adapter_only(self) -> bool:
        return isinstance(self.model, PeftModel) and self.card.lora and self.card.base_model != SCRATCH

    def write_weights(self, folder: Path) -> None:
        if self._saves_adapter_only:
            self.model.save_pretrained(folder, selected_adapters=["default"])
            (folder / "README.md").unlink(missing_ok=True)  # PEFT's blank model card; `export` writes a real one
        elif isinstance(self.model, PeftModel):
            deepcopy(self.model).merge_and_unload().save_pretrained(folder)
        elif any(isinstance(layer, BaseTunerLayer) for layer in self.model.modules()):
            raise InputError("A trainer has added an adapter to the model. Set policy.model = trainer.model, and save.")
        else:
            self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def write_records(self, folder: Path) -> None:
        self.training_tasks.save(folder)
        self.card.model_copy(update={"lora": self._saves_adapter_only}).save(folder)

    def complete_checkpoint(self, checkpoint: Path) -> None:
        self.write_records(checkpoint)  # Trainer has saved the model and its tokenizer


def text_format_of(settings: PolicySettings) -> PolicyKind:
    """Return the `PolicyKind` of the causal LM in these resolved settings."""
    return load_kind(settings.resolved_kind, settings.limits, settings.beam_width)


def why_no_guesses(model: str, tasks: Sequence[Task]) -> str | None:
    """Return the reason why a causal LM can't search for guesses on these tasks, or None if it can."""
    if not all(task.hole for task in tasks):
        return "not every task is a hole"
    if model == SCRATCH:
        return None
    describe_causal_lm(model)  # refuses a model that isn't a causal LM
    if has_full_attention(read_model_files(model)[0]):
        return None
    reason = f"{model} has layers that can't search for guesses"
    log.warning("%s, so it can only write spans with positions.", reason)
    return reason


def _settings_for_script(model: str, given: Mapping[str, Any]) -> PolicySettings:
    """Check the keywords of `Policy.from_model`. There are no tasks to decide the kind, so the keywords do."""
    kind = given.get("kind") or (GUESSER if given.get("guesses") else WRITER)
    if isinstance(kind, type):
        kind = lasting_name_of(kind)
    elif isinstance(kind, str) and ".py:" in kind:
        kind = str(Path(kind).resolve())
    if kind in (SCORER, COMPOSER, REVISER):
        raise InputError(f"TRL's trainers can't train a {kind}. Use `train`, with policy.kind={kind} in the recipe.")
    settings = validate(PolicySettings, {"model": model, **given, "kind": kind})
    text_format_of(settings)
    return settings


def _load_base_model(settings: PolicySettings, device: torch.device) -> tuple[Any, Any]:
    """Load `settings.model` and its tokenizer. Trained weights are float32, and frozen ones take the device's dtype."""
    tokenizer = describe_causal_lm(settings.model)[0]
    is_frozen = settings.lora or settings.has_menu
    dtype = causal_lm_dtype(settings.model, device, training=True) if is_frozen else torch.float32
    return load_causal_lm(settings.model, device, dtype), tokenizer
