"""A policy: a causal LM that writes anchors, or a scorer that chooses among candidates."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors.torch import save as serialise
from transformers import AutoTokenizer
from transformers.pytorch_utils import Conv1D

from anchordlm.backbones.backbone import Backbone
from anchordlm.backbones.settings import SCRATCH
from anchordlm.causal_lm.loading import (
    causal_lm_dtype,
    count_positions_after_padding,
    describe_causal_lm,
    load_causal_lm,
    unwrapped,
    without_sampling_settings,
)
from anchordlm.core.canvas import Anchor, Prompt, ProposedAnchors
from anchordlm.core.decoding import Decoding
from anchordlm.core.limits import AnchorLimits
from anchordlm.core.task import Task
from anchordlm.denoising.memo import Memo
from anchordlm.policy.beam_search import Guesses
from anchordlm.policy.card import PolicyCard, backbone_fields, load_kind, local_weights, portable, read_policy_card
from anchordlm.policy.format import Proposal, is_barred
from anchordlm.policy.guesser import Guesser
from anchordlm.policy.kind import PolicyKind
from anchordlm.policy.locating import find_policy
from anchordlm.policy.menu import Menu, build_menu
from anchordlm.policy.scorer import Scorer
from anchordlm.policy.settings import SCORER, PolicySettings
from anchordlm.policy.sources import load_source, source_identity
from anchordlm.policy.training_tasks import TrainingTasks
from anchordlm.policy.view import PromptView
from anchordlm.utils.devices import pick_device
from anchordlm.utils.digests import digest
from anchordlm.utils.errors import InputError
from anchordlm.utils.hub import hub_revision, model_digest
from anchordlm.utils.plugins import lasting_name_of
from anchordlm.utils.storage import CARD, atomic, write_versioned
from anchordlm.utils.validation import validate

_BATCH_SIZE = 16  # prompts that a causal LM reads at once
_BACKBONE_OPTION = "load_policy's `backbone=` (in a command, --backbone)"


@dataclass(repr=False, eq=False)
class Policy:
    """What proposes anchors. Get one from `load_policy` or `Policy.from_model`."""

    model: Any  # a causal LM, or a PeftModel around one; for a scorer it only guesses, and may be None
    tokenizer: Any
    card: PolicyCard
    scorer: Scorer | None = None
    training_tasks: TrainingTasks = field(default_factory=TrainingTasks)
    _checked: WeakSet[Backbone] = field(default_factory=WeakSet, init=False)  # the backbones that `propose` has seen

    @classmethod
    def from_model(
        cls,
        model: Any,
        backbone: Backbone,
        decoding: Decoding | None = None,
        *,
        tokenizer: Any = None,
        **settings: Any,
    ) -> "Policy":
        """Make a policy of a causal LM, to train in a script of your own.

        Args:
            model: A hub id, a folder, or a loaded causal LM, which may be a `PeftModel`. A loaded one is used as it is,
                except that its publisher's sampling settings are dropped, and that it counts positions from a row's
                first real token. If it has an adapter, or gets one by `lora`, its other weights must be those that its
                hub id or folder holds.
            backbone: The frozen backbone that the policy is to steer.
            decoding: How the backbone denoises. What is left out takes the backbone's recommended value.
            tokenizer: By default the model's own.
            **settings: Keys of a recipe's `policy` section: `kind`, `lora`, `max_anchors`, `max_tokens`, `bar_answer`
                and `guesses`. The kind is `writer`, unless another is named or there are `guesses`.

        Returns:
            A `Policy`. Give its `model` and `tokenizer` to TRL's trainers, and then `save` it.

        Example:
            >>> backbone = load_backbone("answerdotai/ModernBERT-base")
            >>> policy = Policy.from_model("openai-community/gpt2", backbone, Decoding(length=8), lora={"rank": 8})
        """
        if not isinstance(backbone, Backbone):
            raise InputError("The second argument is the backbone, from load_backbone. A tokenizer goes by keyword.")
        if not isinstance(decoding, Decoding | None):
            raise InputError(f"decoding must be a Decoding, such as Decoding(length=8), not {decoding!r:.80}.")
        is_loaded = not isinstance(model, str | Path)
        name = portable(model.name_or_path if is_loaded else str(model)) or SCRATCH
        if isinstance(kind := settings.get("kind"), type):
            settings["kind"] = lasting_name_of(kind)
        elif isinstance(kind, str) and ".py:" in kind:
            settings["kind"] = str(Path(kind).resolve())
        if kind == SCORER:
            raise InputError("TRL's trainers can't train a scorer. Use `train`, with policy.kind=scorer in the recipe.")
        guesses = {} if kind == "guesser" else {"guesses": 0}
        checked = validate(PolicySettings, {"model": name, **guesses, **settings})
        load_kind(checked)
        if name == SCRATCH and not (is_loaded and tokenizer):
            raise InputError("A model with no hub id or folder must be given loaded, with its `tokenizer`.")
        if is_loaded:
            tokenizer = tokenizer or describe_causal_lm(name)[0]
            without_sampling_settings(unwrapped(model))
        else:
            model, its_own = load_base_model(checked, backbone.device)
            tokenizer = tokenizer or its_own
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        count_positions_after_padding(model)
        return new_policy(model, tokenizer, checked, backbone, (decoding or Decoding()).over(backbone.decoding))

    def __repr__(self) -> str:
        return f"Policy({self.card!r})"

    @property
    def backbone(self) -> str:
        """The hub id or folder of the backbone that it was trained for."""
        return self.card.backbone

    @property
    def backbone_options(self) -> dict[str, Any]:
        """Keywords for `load_backbone` that it was trained with, such as an adapter or a hub model's revision."""
        revision = self.card.backbone_revision
        return self.card.backbone_options | ({"revision": revision} if revision else {})

    @property
    def decoding(self) -> Decoding:
        """The settings that it was trained for."""
        return self.card.decoding

    @cached_property
    def kind(self) -> PolicyKind:
        """What it reads, and how what it writes becomes anchors."""
        return self.card.load_kind()

    def propose(
        self, backbone: Backbone, prompts: Sequence[Prompt | Task], decoding: Decoding | None = None
    ) -> list[list[Anchor]]:
        """Propose anchors, greedily.

        Args:
            backbone: The backbone that they are for.
            prompts: Strings, chats, `Hole`s or `Task`s, as for `denoise`.
            decoding: By default the policy's own.

        Raises:
            InputError: If it is the policy's own backbone, but retrained since or at another revision.

        Returns:
            The `anchors` for `denoise`: a list for each prompt, which is empty where the proposal was invalid.
            At a hole of unknown length the list also has the `length` that the policy chose, and `denoise` uses it.
        """
        if backbone not in self._checked and self.card.is_for(backbone.name):
            self.card.check_backbone(
                _BACKBONE_OPTION, loads_its_revision=backbone.revision == self.card.backbone_revision
            )
            self._checked.add(backbone)
        proposals = self.proposals(backbone, prompts, decoding)
        return [ProposedAnchors(proposal.anchors, proposal.length) for proposal in proposals]

    @torch.no_grad()
    def proposals(
        self,
        backbone: Backbone,
        prompts: Sequence[Prompt | Task],
        decoding: Decoding | None = None,
        batch_size: int = _BATCH_SIZE,
        limits: AnchorLimits | None = None,
    ) -> list[Proposal]:
        """What the policy writes for each prompt, and how that reads within `limits` or its own. Nothing is sampled."""
        length, limits = (decoding or self.decoding).over(self.decoding).length, limits or self.card.limits
        if self.scorer:
            return [self.choose(menu) for menu in self.menus(backbone, prompts, decoding, limits)]
        return self.kind.propose(self.model.eval(), self.tokenizer, backbone, prompts, length, limits, batch_size)

    def menus(
        self,
        backbone: Backbone,
        prompts: Sequence[Prompt | Task],
        decoding: Decoding | None = None,
        limits: AnchorLimits | None = None,
        memo: Memo | None = None,
    ) -> Iterator[Menu]:
        """A scorer's menu for each prompt."""
        assert self.card.scorer is not None
        decoding, limits = (decoding or self.decoding).over(self.decoding), limits or self.card.limits
        sources = list(map(load_source, self.card.scorer.menu))
        guesses = self._guesses(backbone, prompts, decoding.length)
        for row, (given, shown) in enumerate(zip(prompts, backbone.codec.prompts(prompts), strict=True)):
            task = given if isinstance(given, Task) else None
            constraints = task.constraints if task else ()
            view = PromptView(backbone, shown, constraints, decoding, limits, guesses.get(row), memo)
            with torch.no_grad():
                menu = build_menu(view, sources, partial(is_barred, task, limits=limits) if task else lambda _: False)
            yield menu

    def choose(self, menu: Menu, rule: str | None = None) -> Proposal:
        """A scorer's best choice, or that of one of its fixed rules."""
        assert self.scorer is not None
        return menu.choices[int((self.scorer.rule_logits(menu, rule) if rule else self.scorer([menu])[0]).argmax())]

    @cached_property
    def menu_identity(self) -> str:
        """Of all in it that a scorer's menus depend on."""
        assert self.card.scorer is not None
        sources = list(map(source_identity, self.card.scorer.menu))
        card = self.card
        guesser = self.model and (model_digest(card.base_model), card.base_revision, self.model.dtype, card.guesses)
        adapter = [serialise(get_peft_model_state_dict(self.model))] if self.card.lora else []
        return digest([sources, guesser, *adapter])

    def _guesses(self, backbone: Backbone, prompts: Sequence[Prompt | Task], length: int) -> dict[int, Guesses]:
        if not (self.model and self.card.guesses):
            return {}
        assert isinstance(self.kind, Guesser)
        return self.kind.search(self.model.eval(), self.tokenizer, backbone, prompts, length, _BATCH_SIZE)

    def save(self, folder: str | Path) -> None:
        """Write the policy to a new or empty folder, for `load_policy`, `compare` and `generate`.

        A policy that was made with LoRA stores only its adapter. An adapter that came later is merged into a copy of
        the weights, since those may have been trained too. With several processes, call it on one.
        """
        if Path(folder).is_file() or any(Path(folder).glob("*")):
            raise InputError(f"{folder} isn't an empty folder. Save the policy to a new one.")
        folder = Path(folder).resolve()  # it may be a link to an empty folder
        if self.scorer:
            with atomic(folder) as unfinished:
                unfinished.mkdir()
                self.complete(unfinished)
            return
        has_adapter = isinstance(self.model, PeftModel)
        if not has_adapter and any(isinstance(layer, BaseTunerLayer) for layer in self.model.modules()):
            raise InputError("A trainer has added an adapter to the model. Set policy.model = trainer.model, and save.")
        is_lora = has_adapter and self.card.lora and self.card.base_model != SCRATCH
        model = deepcopy(self.model).merge_and_unload() if has_adapter and not is_lora else self.model
        with atomic(folder) as unfinished:
            model.save_pretrained(unfinished, **({"selected_adapters": ["default"]} if is_lora else {}))
            self.tokenizer.save_pretrained(unfinished)
            self.training_tasks.save(unfinished)
            write_versioned(unfinished / CARD, "policy", self.card.model_dump() | {"lora": is_lora})

    def complete(self, checkpoint: Path) -> None:
        """Add to one of Trainer's checkpoints what it lacks to load as a policy.

        A scorer's causal LM is stored only if it has an adapter, and is otherwise loaded by its name.
        """
        if self.scorer:
            self.scorer.save(checkpoint)
            for part in (self.model, self.tokenizer) if self.card.lora else ():
                part.save_pretrained(checkpoint)
        self.training_tasks.save(checkpoint)
        write_versioned(checkpoint / CARD, "policy", self.card.model_dump())


def new_policy(model: Any, tokenizer: Any, settings: PolicySettings, backbone: Backbone, decoding: Decoding) -> Policy:
    """`model` is `settings.model`, loaded. It gets its LoRA adapter here."""
    if lora := settings.lora:
        config = LoraConfig(task_type="CAUSAL_LM", r=lora.rank, lora_alpha=lora.alpha, target_modules="all-linear")
        config.fan_in_fan_out = any(isinstance(module, Conv1D) for module in model.modules())  # as GPT-2's layers are
        model = get_peft_model(model, config)
    card = PolicyCard(
        base_model=settings.model,
        base_revision=None if settings.model == SCRATCH else hub_revision(settings.model),
        base_weights=local_weights(settings.model),
        lora=isinstance(model, PeftModel),
        decoding=decoding,
        limits=settings.limits,
        guesses=settings.guesses,
        policy_kind=settings.kind,
        scorer=settings.scorer if settings.is_scorer else None,
        **backbone_fields(backbone),
    )
    if tokenizer:
        tokenizer.padding_side = "left"
    return Policy(model, tokenizer, card, training_tasks=TrainingTasks.load(Path(settings.model)))


def load_base_model(settings: PolicySettings, device: torch.device) -> tuple[Any, Any]:
    """With its tokenizer. Weights that are trained stay in float32, and frozen ones take the device's dtype."""
    tokenizer = describe_causal_lm(settings.model)[0]
    is_frozen = settings.lora or settings.is_scorer
    dtype = causal_lm_dtype(settings.model, device, training=True) if is_frozen else torch.float32
    return load_causal_lm(settings.model, device, dtype), tokenizer


def load_policy(
    folder: str | Path,
    device: str | torch.device | None = None,
    *,
    trainable: bool = False,
    backbone: str | Path | Backbone | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Policy:
    """Load a saved policy. With LoRA, its base model is loaded too, at the revision that it was trained from.

    Args:
        folder: What `Policy.save` or `anchordlm export` wrote, a finished run's folder, or a hub id.
        device: By default a GPU, if there is one.
        trainable: Whether a LoRA adapter is to be trained further.
        backbone: The hub id or folder to give as the policy's `backbone`, in place of one that has moved. Without
            it, a backbone that has been retrained in place is refused.
        revision: A branch, tag or commit of the hub id.
        trust_remote_code: Whether a policy from the hub may run its own kind, source of candidates or family.

    Example:
        >>> policy = load_policy("runs/quickstart")
        >>> anchors = policy.propose(load_backbone(policy.backbone), ["f: sum of numbers above 3, each times 2"])
    """
    folder, device = find_policy(folder, revision, trust_remote_code), pick_device(device)
    card = read_policy_card(folder)
    card.check_base_model()
    if backbone is None:
        card.check_backbone(_BACKBONE_OPTION, loads_its_revision=True)  # `backbone_options` holds it
    else:
        name = backbone.name if isinstance(backbone, Backbone) else str(backbone)
        card = card.model_copy(update={"backbone": portable(name), "backbone_revision": None, "backbone_weights": {}})
    scorer = Scorer.load(folder) if card.scorer else None
    policy = partial(Policy, card=card, scorer=scorer, training_tasks=TrainingTasks.load(folder))
    if scorer and card.base_model == SCRATCH:
        return policy(None, None)
    model: Any
    if card.lora or scorer:
        dtype = causal_lm_dtype(card.base_model, device, revision=card.base_revision, training=True)  # as it learned
        model = load_causal_lm(card.base_model, device, dtype, card.base_revision)
    else:
        model = load_causal_lm(str(folder), device, torch.float32)
    if card.lora:
        model = PeftModel.from_pretrained(model, folder, is_trainable=trainable, torch_device=str(device))
    elif scorer:
        return policy(model, describe_causal_lm(card.base_model, revision=card.base_revision)[0])
    return policy(model, AutoTokenizer.from_pretrained(folder, padding_side="left"))
