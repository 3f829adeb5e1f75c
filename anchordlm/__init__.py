"""Steer frozen diffusion language models with learned anchors."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from anchordlm.canvas import Anchor, Hole, Rollout
from anchordlm.cases import Cases
from anchordlm.constraints import Constraint
from anchordlm.errors import AnchorError, InputError
from anchordlm.offline import stop_unasked_requests
from anchordlm.task import Splits, Task

if TYPE_CHECKING:
    from anchordlm.backbones.backbone import Backbone
    from anchordlm.backbones.family import Family
    from anchordlm.backbones.loading import load_backbone
    from anchordlm.comparing.job import compare
    from anchordlm.denoising.decoding import Decoding
    from anchordlm.denoising.sampler import denoise
    from anchordlm.jobs import train, train_backbone
    from anchordlm.plugins import load_env
    from anchordlm.policy.policy import Policy, load_policy
    from anchordlm.recipes.loading import load_comparison, load_recipe

stop_unasked_requests()

__all__ = [
    "Anchor",
    "AnchorError",
    "Backbone",
    "Cases",
    "Constraint",
    "Decoding",
    "Family",
    "Hole",
    "InputError",
    "Policy",
    "Rollout",
    "Splits",
    "Task",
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
    "Backbone": "backbones.backbone",
    "Decoding": "denoising.decoding",
    "Family": "backbones.family",
    "Policy": "policy.policy",
    "compare": "comparing.job",
    "denoise": "denoising.sampler",
    "load_backbone": "backbones.loading",
    "load_comparison": "recipes.loading",
    "load_env": "plugins",
    "load_policy": "policy.policy",
    "load_recipe": "recipes.loading",
    "train": "jobs",
    "train_backbone": "jobs",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'anchordlm' has no attribute {name!r}")
    return getattr(import_module(f"anchordlm.{_LAZY[name]}"), name)
