"""What identifies a run: its recipe, tasks, models and plug-in code. Nothing in it changes when a project moves."""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, ClassVar, Self

from anchordlm.backbones.settings import SCRATCH, BackboneSettings
from anchordlm.backbones.spec import BackboneSpec
from anchordlm.core.fingerprint import fingerprint
from anchordlm.core.task import Splits, Task
from anchordlm.policy.loading import Plugin, policy_plugins
from anchordlm.recipes.schema import Recipe
from anchordlm.training.settings import ORACLE
from anchordlm.utils.digests import digest, is_ours
from anchordlm.utils.hub import hub_revision, in_hub_cache, model_digests, weights_digest
from anchordlm.utils.plugins import code_of, find_function
from anchordlm.utils.validation import Settings

Code = dict[str, str]  # digests of plug-ins by their role and name, such as "reward mine.py:letters"
GRADING_ROLES = ("reward", "verifier")
BACKBONE_ROLES = ("labeller", "estimator", "family")

# Keys that may change between a run and its resumption. The tasks themselves are compared, so their source may move.
_FREE_KEYS = (
    "device",
    "cache",
    "backbone.batch_size",
    "backbone.compile",
    "backbone.cuda_graphs",
    "evaluation.overlap",
)
_FREE_ENDINGS = (
    "env.data",
    ".data.train",
    ".data.validation",
    ".data.test",
    ".activation_checkpointing",
    "env.name",
    "env.source",
    ".every",
    ".report_to",
    ".save_every",
    ".accumulation",
    "vllm.url",
    ".memory_share",
)
_MODEL_KEYS = ("backbone.model", "backbone.adapter", "reinforce.anchors", "policy.model", "policy.start")
_PLUGIN_KEYS = ("backbone.family", "finetune.labels", "policy.kind", "reinforce.estimator")


class RunIdentity(Settings):
    reads_words: ClassVar[bool] = False

    recipe: Recipe
    tasks: list[str]  # the fingerprint of each split, without verifiers
    verifiers: str  # the fingerprint of the tasks that the user's own verifiers grade
    data: str | None  # the digest of `finetune.data`
    model_folders: dict[str, str]  # by recipe key, the digest of a local model's weights
    revisions: dict[str, str]  # by recipe key, a hub model's commit
    training_code: Code
    evaluation_code: Code  # what the evaluation's rollouts depend on

    @classmethod
    def of(cls, recipe: Recipe, splits: Splits, data: str | None) -> Self:
        models = _models(recipe)
        revisions = {key: _revision(name) for key, name in models.items()}
        each_split = (splits.train, splits.validation, splits.test)
        return cls(
            recipe=recipe,
            tasks=[fingerprint(tasks, with_verifiers=False, with_imports=False) for tasks in each_split],
            verifiers=fingerprint(_with_own_verifiers(splits), with_imports=False),
            data=data,
            model_folders={key: weights_digest(Path(name)) for key, name in models.items() if Path(name).is_dir()},
            revisions={key: revision for key, revision in revisions.items() if revision},
            training_code=by_role_and_name(_training_plugins(recipe, splits)),
            evaluation_code=by_role_and_name(_evaluation_plugins(recipe)),
        )

    def settings(self) -> dict[str, Any]:
        """Return the recipe by dotted key, with a model's weights or a file's name in the place of each path."""
        recipe = self.recipe
        keys = _flatten(recipe.model_dump())
        keys |= {key: Path(keys[key]).name for key in _PLUGIN_KEYS if keys.get(key)}
        keys |= {key: f"a folder with weights {weights}" for key, weights in self.model_folders.items()}
        keys |= {key: cached[0] for key, name in _models(recipe).items() if (cached := in_hub_cache(name))}
        keys["rewards"] = self.rewards
        keys["evaluation.arms"] = [Path(arm).name for arm in recipe.evaluation.arms]
        if recipe.policy:
            keys["policy.scorer.menu"] = [(Path(source.name).name, source.options) for source in recipe.policy.sources]
        return keys

    @property
    def rewards(self) -> list[tuple[Any, ...]]:
        """Each reward's name and weight, with its label and options if it has them."""
        return [
            (Path(reward.name).name, reward.weight, *filter(None, [reward.label, _without_paths(reward.options)]))
            for reward in self.recipe.rewards
        ]

    @property
    def rewards_digest(self) -> str:
        code = [value for key, value in self.training_code.items() if role_of(key) == "reward"]
        return digest([self.rewards, code])

    def changed_settings(self, stored: "RunIdentity", may_change: Collection[str] = ()) -> list[str]:
        """Describe each key that makes this another run than the stored one."""
        there, here = stored.settings(), self.settings()
        free = [*_FREE_KEYS, *may_change]
        if there["grpo.validate_every"] and here["grpo.validate_every"]:  # the interval changes no step of training
            free.append("grpo.validate_every")
        return [
            f"{key} is {there.get(key)!r} there and {here.get(key)!r} here"
            for key in there | here
            if there.get(key) != here.get(key) and key not in free and not key.endswith(_FREE_ENDINGS)
        ]

    def has_other_rewards(self, stored: "RunIdentity") -> bool:
        """Return whether the stored run was trained with other rewards, or other code for them or for a verifier."""
        return self.rewards != stored.rewards or bool(edited(stored.training_code, self.training_code, GRADING_ROLES))


def edited(before: Code, now: Code, roles: Collection[str] | None = None) -> list[str]:
    """Return the keys of the plug-ins whose code has changed, among those with one of these roles."""
    keys = [key for key in now if before.get(key, now[key]) != now[key]]
    return keys if roles is None else [key for key in keys if role_of(key) in roles]


def role_of(key: str) -> str:
    return key.partition(" ")[0]


def names_of(keys: Iterable[str]) -> list[str]:
    """Return the names of the functions and classes that keys of `Code` stand for."""
    return list(dict.fromkeys(key.partition(" ")[2].rpartition(":")[2] for key in keys))


def by_role_and_name(plugins: Iterable[Plugin]) -> Code:
    code: Code = {}
    for plugin in plugins:
        key = f"{plugin.role} {Path(plugin.name).name}"
        code[key] = digest([code.get(key), plugin.digest])
    return code


def family_code(family: str | None) -> list[str]:
    """Return the digest of a user's own family of backbones, or nothing for a built-in one."""
    return [code_of(family)] if family and ":" in family else []


def cache_name(settings: BackboneSettings, spec: BackboneSpec) -> str:
    """Name the folder, in a recipe's `cache`, that holds all that this backbone has made."""
    weights, template = model_digests(settings.model, settings.adapter), spec.codec.tokenizer.chat_template
    return digest([weights, spec.traits, template, settings.quantize, family_code(settings.family)])


def _training_plugins(recipe: Recipe, splits: Splits) -> Iterator[Plugin]:
    for reward in recipe.rewards:
        if not is_ours(find_function("reward", reward.name)):
            yield Plugin("reward", reward.name, code_of(reward.name))
    names = [
        ("family", recipe.backbone.family),
        ("labeller", recipe.finetune.labels_in_use if recipe.finetune else None),
        ("estimator", recipe.reinforce.estimator if recipe.reinforce else None),
    ]
    if recipe.policy:  # by their code alone, since the recipe holds a source's options
        names += [(plugin.role, plugin.name) for plugin in policy_plugins(recipe.policy)]
    yield from (Plugin(role, name, code_of(name)) for role, name in names if name and ":" in name)
    if tasks := _with_own_verifiers(splits):
        yield Plugin("verifier", "verifier", fingerprint(tasks))


def _evaluation_plugins(recipe: Recipe) -> Iterator[Plugin]:
    if recipe.policy:
        yield from (Plugin("arm", arm, code_of(arm)) for arm in recipe.evaluation.arms if ":" in arm)
        yield from policy_plugins(recipe.policy)


def _with_own_verifiers(splits: Splits) -> list[Task]:
    """Return the tasks that a user's verifier grades. Ours are left out, so that an upgrade makes no other run."""
    return [task for task in splits.all if task.verifier and not is_ours(task.verifier)]


def _models(recipe: Recipe) -> dict[str, str]:
    """Return every hub id or folder that the recipe names as a model, by its key."""
    keys = _flatten(recipe.model_dump())
    return {key: keys[key] for key in _MODEL_KEYS if keys.get(key) not in (None, SCRATCH, ORACLE)}


def _revision(model: str) -> str | None:
    cached = in_hub_cache(model)
    return cached[1] if cached else hub_revision(model)


def _without_paths(options: dict[str, Any]) -> dict[str, Any]:
    """Replace each path among a reward's options with its file's name."""
    return {
        key: Path(value).name if isinstance(value, str) and value.startswith(("/", "./", "../")) else value
        for key, value in options.items()
    }


def _flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in settings.items():
        flat.update(_flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value})
    return flat
