"""Find the class that a policy's kind names, settle a recipe's policy settings, and load a saved policy."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig

from anchordlm.backbones.backbone import Backbone
from anchordlm.backbones.settings import SCRATCH
from anchordlm.core.anchor_settings import AnchorLimits, Template
from anchordlm.core.decoding import Decoding
from anchordlm.core.task import Splits, Task
from anchordlm.policy.base import BACKBONE_OPTION, LanguageModelPolicy, Policy, PromptCheck
from anchordlm.policy.candidates import source_identity
from anchordlm.policy.card import PolicyCard, TrainingTasks, portable, read_policy_card
from anchordlm.policy.choices import ChoicePolicy, SamplingPolicy
from anchordlm.policy.composer import ComposerPolicy
from anchordlm.policy.reviser.policy import ReviserPolicy
from anchordlm.policy.scorer import ScorerPolicy, with_templates
from anchordlm.policy.settings import COMPOSER, DEFAULT_GUESSES, REVISER, SCORER, PolicySettings
from anchordlm.utils.devices import pick_device
from anchordlm.utils.errors import InputError, UnreachableError
from anchordlm.utils.hub import HubBusyError, ModelFiles, explain_load_errors, may_be_hub_id
from anchordlm.utils.plugins import code_of, find_class, import_object
from anchordlm.utils.storage import CARD
from anchordlm.utils.validation import validate

_SAMPLING_POLICIES: dict[str | None, type[Policy]] = {
    SCORER: ScorerPolicy,
    COMPOSER: ComposerPolicy,
    REVISER: ReviserPolicy,
}


def policy_class(kind: str | None) -> type[Policy]:
    """Return the class of the policies of a kind. A user's kind is a subclass of `Policy`, or else a `PolicyKind`."""
    if kind in _SAMPLING_POLICIES:
        return _SAMPLING_POLICIES[kind]
    if kind and kind.rpartition(":")[0]:
        plugin = import_object(kind)
        if isinstance(plugin, type) and issubclass(plugin, Policy):
            base: Any = ChoicePolicy if issubclass(plugin, ChoicePolicy) else SamplingPolicy
            return find_class(kind, {}, base, "policy.kind")
    return LanguageModelPolicy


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

    A local policy runs any code that its anchordlm.json names, so load only folders that you trust.

    Args:
        folder: A policy's folder, a finished run's folder or a hub id.
        device: By default a GPU, if there is one.
        trainable: Whether a LoRA adapter will be trained further.
        backbone: A hub id or folder to replace the policy's `backbone`. Give it if that has moved or been retrained.
        revision: A branch, tag or commit of the hub id.
        trust_remote_code: Whether a policy from the hub may run Python code that comes with it, such as a custom kind.

    Returns:
        A `Policy`, with the `backbone`, `backbone_options` and `decoding` that it was trained for.

    Examples:
        >>> policy = load_policy("runs/quickstart")
        >>> anchors = policy.propose(load_backbone(policy.backbone), ["f: sum of numbers above 3, each times 2"])
    """
    folder, device = find_policy(folder, revision, trust_remote_code), pick_device(device)
    card = read_policy_card(folder)
    card.check_base_model()
    if backbone is None:
        card.check_backbone(BACKBONE_OPTION, loads_its_revision=True)  # `backbone_options` holds the revision
    else:
        name = backbone.name if isinstance(backbone, Backbone) else str(backbone)
        card = card.model_copy(update={"backbone": portable(name), "backbone_revision": None, "backbone_weights": {}})
    training_tasks = TrainingTasks.load(folder)
    policy = policy_class(card.kind).load(folder, card, device, trainable)
    policy.training_tasks = training_tasks
    return policy


def find_policy(name: str | Path, revision: str | None = None, trust_remote_code: bool = False) -> Path:
    """Return a saved policy's folder, given that folder, its run's folder or its hub id.

    A name such as runs/typo, whose first part is a folder here, is never asked for on the hub.
    """
    folder = Path(name).expanduser()
    if isinstance(name, str) and "/" in name and may_be_hub_id(name) and not Path(folder.parts[0]).exists():
        return _download(name, revision, trust_remote_code)
    if seeds := sorted(folder.glob("seed-*/policy")):
        raise InputError(f"{name} holds a policy for each seed. Name one, such as {seeds[0].parent}.")
    if (folder / "recipe.yaml").exists() and (folder / CARD).exists():
        return folder / "policy"
    return folder / "policy" if (folder / "policy").is_dir() else folder


def _download(name: str, revision: str | None, trust_remote_code: bool) -> Path:
    """Download a policy. Its card comes first, so that nothing large is fetched for a model that isn't a policy."""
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
    folder = Path(path).parent
    card = read_policy_card(folder)
    files.fetch_all()
    with explain_load_errors(f"the policy '{name}'"):
        bundled = [json.loads(path.read_bytes()) for path in folder.glob(f"*/{CARD}")]
        families = [model.get("base_options", {}).get("family", "") for model in bundled]
        code = [*card.plugins, *(family for family in families if ":" in family)]
    if code and not trust_remote_code:
        raise InputError(
            f"The policy '{name}' runs code of its own ({Path(code[0]).name}). Read that in {folder}. If you trust it, "
            "give that folder in place of the hub id, or pass trust_remote_code=True to load_policy."
        )
    return folder


def check_fit(folder: Path, card: PolicyCard, backbone: PreTrainedConfig) -> None:
    """Refuse a backbone that the saved policy can't steer, given that backbone's config."""
    policy_class(card.kind).check_fit(folder, backbone)


def prompt_checker(folder: Path, card: PolicyCard) -> PromptCheck:
    """Return `check(prompt, length)`, which refuses a prompt that the saved policy can't read. No weights load."""
    return policy_class(card.kind).prompt_checker(folder, card)


class Plugin(NamedTuple):
    """A piece of the user's code that a policy runs."""

    role: str  # "kind" or "source"
    name: str
    digest: str  # of its code, and of a source's options and any files that they name


def policy_plugins(policy: PolicySettings | PolicyCard) -> list[Plugin]:
    """Return the user's code that a policy runs: its kind first, and then its sources of candidates."""
    plugins = [Plugin("kind", policy.kind, code_of(policy.kind))] if policy.kind and ":" in policy.kind else []
    own_sources = [source for source in policy.sources if ":" in source.name]
    return plugins + [Plugin("source", source.name, source_identity(source)) for source in own_sources]


def resolve_settings(
    settings: PolicySettings, tasks: Sequence[Task], templates: Mapping[str, Template]
) -> PolicySettings:
    """Fill in what depends on the tasks and the templates, so that `kind` is explicit. Call `with_start` first."""
    return policy_class(settings.kind).resolve(settings, tasks, templates)


def with_start(settings: PolicySettings, backbone: str) -> PolicySettings:
    """Fill in what a saved policy to start from decides: the kind, the model, the menu and any unstated limits.

    `backbone` is the recipe's `backbone.model`. Settings that name no saved policy are returned as they are.
    """
    name = settings.start or _policy_named_as_model(settings.model)
    if not name:
        return settings
    folder = find_policy(name)
    card = read_policy_card(folder)
    card.check_base_model()
    if card.is_for(backbone):
        card.check_backbone(f"--backbone in `anchordlm export {name}`, and start from that export")
    if settings.kind and Path(settings.kind).name != Path(card.kind).name:
        raise InputError(
            f"policy.kind is {settings.kind}, but the policy in {name} is a {card.kind}. Leave policy.kind out."
        )
    is_whole_model = not card.needs_base_model and (folder / "config.json").exists()
    section: dict[str, Any] = {
        **card.limits.model_dump(),
        **settings.model_dump(include=set(AnchorLimits.model_fields), exclude_unset=True),
        "start": str(folder) if Path(name).exists() else name,
        "kind": card.kind,
        "model": str(folder) if is_whole_model else card.base_model,
        "guesses": card.guesses or DEFAULT_GUESSES,
    }
    section |= {key: value for key, value in card.model_dump(include={SCORER, COMPOSER, REVISER}).items() if value}
    if card.lora:
        adapter = json.loads((folder / "adapter_config.json").read_bytes())
        section["lora"] = {"rank": adapter["r"], "alpha": adapter["lora_alpha"]}
    saved = validate(PolicySettings, section, "policy.")
    if key := _contradicted_key(settings, saved):
        raise InputError(f"policy.{key} differs from that of the policy in {name}, which decides it. Leave it out.")
    return saved


def _contradicted_key(stated: PolicySettings, saved: PolicySettings) -> str | None:
    """Return a key that the recipe states with another value than the saved policy has, if there is one."""

    def menu(policy: PolicySettings) -> list[str]:  # a recipe's templates join it by themselves
        return [Path(source.name).name for source in policy.scorer.menu if source.name != "templates"]

    scorer_keys = stated.scorer.model_fields_set if saved.has_menu else set()
    reviser = stated.reviser.model_dump(exclude_unset=True)
    differences = {
        "lora": stated.lora and stated.lora.model_dump() != (saved.lora and saved.lora.model_dump()),
        "guesses": "guesses" in stated.model_fields_set and saved.beam_width not in (0, stated.guesses),
        "composer": "composer" in stated.model_fields_set
        and stated.composer not in (PolicySettings().composer, saved.composer),
        **{f"reviser.{key}": value != getattr(saved.reviser, key) for key, value in reviser.items() if value},
        "scorer.menu": "menu" in scorer_keys and menu(stated) != menu(saved),
        **{
            f"scorer.{key}": key in scorer_keys and getattr(stated.scorer, key) != getattr(saved.scorer, key)
            for key in ("lengths", "states", "hidden")
        },
    }
    return next((key for key, differs in differences.items() if differs), None)


def _policy_named_as_model(name: str) -> str | None:
    """Return `policy.model` if it names a run, or a saved policy that doesn't load as a plain causal LM."""
    if name == SCRATCH:
        return None
    with suppress(InputError):  # the checks of a model will say what is wrong with it
        files = ModelFiles.open(name)
        if not files.find("config.json") and files.find(CARD):
            return name
    return None


def without_learned(settings: PolicySettings, splits: Splits, held_out: str, overlap: str) -> Splits:
    """Apply `evaluation.overlap` to the held-out tasks that the start, or the model, has already learned from."""
    name = settings.start or settings.model
    learned = TrainingTasks.load(find_policy(name) if settings.start else Path(name))
    return splits.without(held_out, learned.left_out(splits, held_out, overlap, name, "this recipe"))


def untrained_scorer(
    settings: PolicySettings, templates: Mapping[str, Template], backbone: Backbone, decoding: Decoding
) -> ScorerPolicy:
    """Return a scorer with no network, to build menus for any resolved settings.

    A scorer's settings give its own menus. Others give the default menus, with the guesses of a pretrained guesser.
    """
    if not settings.has_menu:
        section = {"kind": SCORER, "guesses": settings.guesses, **settings.limits.model_dump()}
        section["model"] = settings.model if settings.beam_width else SCRATCH
        settings = with_templates(validate(PolicySettings, section), templates)
    return ScorerPolicy.new(settings.model_copy(update={"lora": None}), backbone, decoding)
