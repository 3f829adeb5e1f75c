"""Steer frozen diffusion language models with learned anchors."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from anchordlm.core.canvas import Anchor, Hole, Rollout
from anchordlm.core.cases import Cases
from anchordlm.core.constraints import Constraint
from anchordlm.core.task import Splits, Task
from anchordlm.utils.errors import AnchorError, InputError
from anchordlm.utils.offline import stop_unasked_requests

if TYPE_CHECKING:
    from anchordlm.backbones.backbone import Backbone
    from anchordlm.backbones.family import Family
    from anchordlm.backbones.loading import load_backbone
    from anchordlm.core.decoding import Decoding
    from anchordlm.denoising.sampler import denoise
    from anchordlm.envs.loading import load_env
    from anchordlm.evaluation.arm import Arm
    from anchordlm.policy.kind import PolicyKind
    from anchordlm.policy.policy import Policy, load_policy
    from anchordlm.policy.view import Candidate, PromptView
    from anchordlm.recipes.loading import load_comparison, load_recipe
    from anchordlm.recipes.schema import Recipe
    from anchordlm.training.anchor_reward import AnchorReward, anchor_dataset
    from anchordlm.workflows.compare import compare
    from anchordlm.workflows.train import train, train_backbone

stop_unasked_requests()

__all__ = [
    "Anchor",
    "AnchorError",
    "AnchorReward",
    "Arm",
    "Backbone",
    "Candidate",
    "Cases",
    "Constraint",
    "Decoding",
    "Family",
    "Hole",
    "InputError",
    "Policy",
    "PolicyKind",
    "PromptView",
    "Recipe",
    "Rollout",
    "Splits",
    "Task",
    "anchor_dataset",
    "compare",
    "denoise",
    "load_backbone",
    "load_comparison",
    "load_env",
    "load_policy",
    "load_recipe",
    "train",
    "train_backbone",
]

# Imported on first use, so that `import anchordlm` and `--help` don't wait for torch.
_LAZY = {
    "AnchorReward": "training.anchor_reward",
    "Arm": "evaluation.arm",
    "Backbone": "backbones.backbone",
    "Candidate": "policy.view",
    "Decoding": "core.decoding",
    "Family": "backbones.family",
    "Policy": "policy.policy",
    "PolicyKind": "policy.kind",
    "PromptView": "policy.view",
    "Recipe": "recipes.schema",
    "anchor_dataset": "training.anchor_reward",
    "compare": "workflows.compare",
    "denoise": "denoising.sampler",
    "load_backbone": "backbones.loading",
    "load_comparison": "recipes.loading",
    "load_env": "envs.loading",
    "load_policy": "policy.policy",
    "load_recipe": "recipes.loading",
    "train": "workflows.train",
    "train_backbone": "workflows.train",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'anchordlm' has no attribute {name!r}")
    return getattr(import_module(f"anchordlm.{_LAZY[name]}"), name)
