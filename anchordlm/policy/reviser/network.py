"""The reviser's network, and the fixed rules that it starts from and is compared with."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from anchordlm.policy.menu import FAULTS
from anchordlm.policy.reviser.features import FEATURES
from anchordlm.policy.reviser.sources import UNWRITTEN

# These follow from an attempt's earlier choices, and come after a menu's own features.
HISTORY = ("edits_so_far", "tried_here", "before_last_edit")
INPUTS = (*FEATURES, *HISTORY)

Weights = dict[str, float]
# A rule picks the edit with the highest weighted sum of some features. All keep a sound draft and change a faulty one.
_ALWAYS = {"keeps_sound": 30.0, "keeps_faulty": -60.0, "unmet_constraints": -6.0}
_BY_MODELS: dict[str, Weights] = {
    "backbone": {"margin": 1},
    "causal_lm": {"gain": 1},
    "both": {"margin": 0.75, "gain": 1},
    "both_more_backbone": {"margin": 1.25, "gain": 1},
    "both_less_backbone": {"margin": 0.4, "gain": 1},
    "both_longer": {"margin": 0.75, "gain": 1, "added_tokens": 0.5},
    "both_shorter": {"margin": 0.75, "gain": 1, "added_tokens": -0.5},
}
FAULT_WEIGHT, TRY_WEIGHT = 6.0, 3.0  # nats, for a new fault and for a place that the try points to
_LINT = dict.fromkeys(FAULTS, -FAULT_WEIGHT)
_TRY = dict.fromkeys(("suspicion", "at_error", "named_by_error"), TRY_WEIGHT) | {"adds_expected": 2, "tried_here": -1}
_FOR_WRITTEN = {
    f"{name}{suffix}": weights | extra | {"line": -3, "tail": -3}
    for name, weights in _BY_MODELS.items()
    for suffix, extra in {"_lint_try": _LINT | _TRY, "_lint": _LINT, "_try": _TRY, "": {}}.items()
}
_NEAR_FAULT: Weights = {"covers_fault": 6, "suspicion": 3, "before_fault": -1}
_FOR_UNWRITTEN: dict[str, Weights] = {
    "line_of_fault": _NEAR_FAULT | {"begins_line": 3},
    "word_of_fault": _NEAR_FAULT,
    "lines_before_fault": _NEAR_FAULT | {"begins_line": 3, "lines_before_fault": 2},
    "before_last_step": {"covers_fault": 6, "kept_late": -6, "place": 3},
    "first_line": {"covers_fault": 6, "begins_line": 6, "place": -3, "indent": 1},
    "whole": {"covers_fault": 6, "place": -6},
}
RULES = {name: _ALWAYS | weights for name, weights in (_FOR_WRITTEN | _FOR_UNWRITTEN).items()}
_SHARPNESS = 0.4  # turns a rule's score into a new network's logit


def rules_for(sources: Sequence[str], has_causal_lm: bool) -> list[str]:
    """Return the rules that suit a menu. The first is the one to follow where there are no tasks to choose on."""
    models = ("both", "causal_lm", "backbone") if has_causal_lm else ("backbone",)
    for_written = [rule for name in models for rule in _FOR_WRITTEN if rule.startswith(name)]
    has_written, has_unwritten = set(sources) - UNWRITTEN, set(sources) & UNWRITTEN
    return [*(for_written if has_written else ()), *(_FOR_UNWRITTEN if has_unwritten else ())]


def rule_weights(rule: str) -> Tensor:
    return _SHARPNESS * torch.tensor([RULES[rule].get(name, 0.0) for name in INPUTS])


class EditRanker(nn.Module):
    """Gives each edit a logit: a fixed rule's score, plus a learned term that starts at 0."""

    rule: Tensor
    means: Tensor
    scales: Tensor

    def __init__(self, hidden: int, rule: str) -> None:
        super().__init__()
        self.register_buffer("rule", rule_weights(rule))
        self.register_buffer("means", torch.zeros(len(INPUTS)))
        self.register_buffer("scales", torch.ones(len(INPUTS)))
        self.linear = nn.Parameter(torch.zeros(len(INPUTS)))
        self.hidden = nn.Linear(len(INPUTS), hidden)
        self.output = nn.Parameter(torch.zeros(hidden))

    @torch.no_grad()
    def scale_to(self, features: Sequence[Tensor]) -> None:
        """Standardise a new network's inputs by these menus' features.

        An input that never varies there gets no weight, so that it does nothing unless training meets it.
        """
        inputs = nn.functional.pad(torch.cat(list(features)), (0, len(HISTORY)))
        spread = inputs.std(0, correction=0)
        self.means, self.scales = inputs.mean(0), spread.clamp(min=0.5)
        self.hidden.weight[:, spread == 0] = 0

    def forward(self, inputs: Tensor) -> Tensor:
        scaled = (inputs - self.means) / self.scales
        return inputs @ self.rule + scaled @ self.linear + nn.functional.gelu(self.hidden(scaled)) @ self.output
