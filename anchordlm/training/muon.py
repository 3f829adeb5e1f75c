"""Muon (Jordan et al., 2024) on hidden weight matrices and AdamW on the rest, as one optimizer.

torch.optim.Muon won't do here: it takes matrices only, and always works in bfloat16, which many CPUs only emulate.
"""

from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.9
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # of the Newton-Schulz polynomial


class Muon(torch.optim.AdamW):
    def __init__(self, model: Any, lr: float, betas: tuple[float, float]) -> None:
        head = model.get_output_embeddings()
        matrices = [
            module.weight for module in model.modules() if isinstance(module, torch.nn.Linear) and module is not head
        ]
        matrices = [matrix for matrix in matrices if matrix.requires_grad]
        hidden = set(matrices)
        others = [parameter for parameter in model.parameters() if parameter not in hidden]
        super().__init__([{"params": matrices}, {"params": others}], lr=lr, betas=betas, weight_decay=0.0)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        group = self.param_groups[0]
        for weight in group["params"]:
            if weight.grad is not None:
                if not (state := self.state[weight]):
                    state.update(momentum=torch.zeros_like(weight), step=torch.tensor(0.0))  # AdamW loads a step
                momentum = state["momentum"].lerp_(weight.grad, 1 - _MOMENTUM)
                # The scale gives an update the size of AdamW's (Liu et al., 2025), so one rate serves both.
                scale = 0.2 * max(weight.shape) ** 0.5
                weight.sub_(orthogonalise(weight.grad.lerp(momentum, _MOMENTUM)), alpha=group["lr"] * scale)
                weight.grad = None  # so that AdamW passes over it
        return super().step(closure)


def orthogonalise(matrix: Tensor) -> Tensor:
    """The matrix with the same singular vectors, and singular values near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    a, b, c = _COEFFICIENTS
    matrix = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = a * matrix + (b * gram + c * gram @ gram) @ matrix
    return matrix
