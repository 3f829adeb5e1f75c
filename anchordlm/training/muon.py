"""Muon (Jordan et al., 2024) on hidden weight matrices and AdamW on the rest, as one optimizer.

torch.optim.Muon won't do here: it takes matrices only, and always works in bfloat16, which many CPUs only emulate.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from anchordlm import migrations

_MOMENTUM = 0.9
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # of the Newton-Schulz polynomial


class Muon(torch.optim.AdamW):
    def __init__(self, model: Any, lr: float, betas: tuple[float, float]) -> None:
        self._model = model
        super().__init__(self._groups(model.modules()), lr=lr, betas=betas, weight_decay=0.0)

    def _groups(self, layers: Iterable[torch.nn.Module]) -> list[dict[str, Any]]:
        """Return two groups: these layers' trained hidden matrices, or stacks of them, and all other weights."""
        tables = [module for module in self._model.modules() if isinstance(module, torch.nn.Embedding)]
        outer = {table.weight for table in (*tables, self._model.get_output_embeddings()) if table is not None}
        weights = dict.fromkeys(weight for layer in layers for weight in layer.parameters(recurse=False))
        hidden = {
            weight: None for weight in weights if weight.ndim > 1 and weight.requires_grad and weight not in outer
        }
        return [{"params": list(hidden)}, {"params": [each for each in self._model.parameters() if each not in hidden]}]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore a checkpoint, and keep each weight with the method that the checkpoint used for it."""
        saved, present = len(state_dict["param_groups"][0]["params"]), len(self.param_groups[0]["params"])
        layers = migrations.muon_layers(self._model, saved, present)
        for group, as_saved in zip(self.param_groups, self._groups(layers), strict=True):
            group.update(as_saved)
        super().load_state_dict(state_dict)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        group = self.param_groups[0]
        for weight in group["params"]:
            if weight.grad is not None:
                state = self.state[weight]
                if not state:
                    state.update(momentum=torch.zeros_like(weight), step=torch.tensor(0.0))  # AdamW expects a step
                momentum = state["momentum"].lerp_(weight.grad, 1 - _MOMENTUM)
                # The scale gives an update the size of AdamW's (Liu et al., 2025), so one rate serves both.
                scale = 0.2 * max(weight.shape[-2:]) ** 0.5
                weight.sub_(orthogonalise(weight.grad.lerp(momentum, _MOMENTUM)), alpha=group["lr"] * scale)
                weight.grad = None  # so that AdamW skips it
        return super().step(closure)


def orthogonalise(matrix: Tensor) -> Tensor:
    """Return a matrix with the same singular vectors, and singular values near 1."""
    if matrix.shape[-2] > matrix.shape[-1]:
        return orthogonalise(matrix.mT).mT
    a, b, c = _COEFFICIENTS
    matrix = matrix / matrix.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = matrix @ matrix.mT
        matrix = a * matrix + (b * gram + c * gram @ gram) @ matrix
    return matrix
