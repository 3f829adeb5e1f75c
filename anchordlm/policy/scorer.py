"""The small network that scores a menu, and the fixed rules that it starts from."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedConfig

from anchordlm.policy.features import FEATURES, LENGTHS
from anchordlm.policy.lint import FAULTS
from anchordlm.policy.menu import Menu
from anchordlm.policy.settings import ScorerSettings
from anchordlm.utils.errors import InputError

WEIGHTS = "scorer.safetensors"
# Each rule takes the choice with the highest sum of these features, so weighted.
_PLAIN_RULES: dict[str, dict[str, float]] = {
    "above_trend": {"above_trend": 1, "anchored": -1},
    "calibrated": {"empty_confidence": 1, "anchored": -1},  # less the usual confidence at that length
    "confidence": {"confidence": 1},
    "anchored_confidence": {"confidence": 1, "anchored": 1},
    "source": {"source_log_prob": 1},
    "source_and_backbone": {"source_log_prob": 1, "surprise": -0.5, "has_source_log_prob": 10},
    "source_and_trend": {"source_log_prob": 1, "above_trend": 5},
}
# Each also has a form that puts drafts with faults last. The penalties are in standard deviations of its scores.
_PENALTIES = dict.fromkeys(FAULTS, 3.0) | {"syntax_error": 6.0}
RULES = (*_PLAIN_RULES, *(f"{name}_linted" for name in _PLAIN_RULES))
_SHARPNESS = 2.0  # the standard deviation, within a menu, of the logits that a new scorer's rule gives


class Scorer(nn.Module):
    """A choice's logit is a fixed rule's, plus what is learned from its features. The latter starts at 0."""

    rule_names = RULES
    rules: Tensor  # [rule, feature]
    start: Tensor  # the index of the rule that it starts from
    scales: Tensor  # of each input, how much it differs within a menu

    def __init__(self, features: int, inputs: int, hidden: int) -> None:
        super().__init__()
        self.register_buffer("rules", torch.zeros(len(RULES), features))
        self.register_buffer("start", torch.tensor(0))
        self.register_buffer("scales", torch.ones(inputs))
        self.linear = nn.Parameter(torch.zeros(inputs))
        self.hidden = nn.Linear(inputs, hidden) if hidden else None
        self.output = nn.Parameter(torch.zeros(hidden)) if hidden else None

    @classmethod
    def fit(cls, menus: Sequence[Menu], settings: ScorerSettings) -> Self:
        """A new scorer, scaled to these menus. It sees no reward."""
        features, states = menus[0].features.shape[1], menus[0].states.shape[1] * settings.states
        scorer = cls(features, features + states, settings.hidden)
        inputs = torch.cat([scorer._inputs(menu) for menu in menus])
        spread = inputs.square().mean(0).sqrt()
        scorer.scales = spread.where(spread > 1e-6, 1.0)
        scorer.scales[features:] *= states**0.5  # so that the many states weigh together what one feature does
        scorer.rules = _fitted_rules(torch.cat([menu.features for menu in menus]), inputs[:, :features])
        return scorer

    def forward(self, menus: Sequence[Menu]) -> list[Tensor]:
        """Each menu's logits."""
        inputs = torch.cat([self._inputs(menu) for menu in menus])
        scaled = inputs / self.scales
        logits = inputs[:, : self.rules.shape[1]] @ self.rules[self.start] + scaled @ self.linear
        if self.hidden is not None and self.output is not None:
            logits = logits + nn.functional.gelu(self.hidden(scaled)) @ self.output
        return list(logits.split([len(menu.choices) for menu in menus]))

    def rule_logits(self, menu: Menu, rule: str | None = None) -> Tensor:
        """By default, of the rule that it starts from."""
        weights = self.rules[self.start if rule is None else RULES.index(rule)]
        return self._inputs(menu)[:, : len(weights)] @ weights

    @property
    def width(self) -> int:
        """Of the backbone whose hidden states it reads. 0 if it reads none."""
        return (len(self.scales) - self.rules.shape[1]) // 2

    def check_width(self, width: int) -> None:
        if self.width not in (0, width):
            raise InputError(
                f"This scorer reads the states of a backbone that is {self.width} wide, and this one is "
                f"{width} wide. To steer other backbones, train it with policy.scorer.states=false."
            )

    def _inputs(self, menu: Menu) -> Tensor:
        """Less their mean over the menu, since only differences between its choices matter."""
        self.check_width(menu.states.shape[1] // 2)
        inputs = torch.cat([menu.features, menu.states.float()], 1) if self.width else menu.features
        return (inputs - inputs.mean(0)).to(self.scales.device)

    def save(self, folder: Path) -> None:
        save_file(self.state_dict(), folder / WEIGHTS)

    @classmethod
    def load(cls, folder: Path) -> Self:
        weights = load_file(folder / WEIGHTS)
        scorer = cls(weights["rules"].shape[1], len(weights["scales"]), len(weights.get("output", ())))
        scorer.load_state_dict(weights)
        return scorer


def check_width(policy: Path, backbone: PreTrainedConfig) -> None:
    """Before a backbone's weights load, that any scorer in the policy's folder can steer it."""
    if (policy / WEIGHTS).exists():
        Scorer.load(policy).check_width(backbone.get_text_config().hidden_size)


def _fitted_rules(features: Tensor, centred: Tensor) -> Tensor:
    """[rule, feature]. Both arguments are [choice, feature], and `centred` is less each menu's mean."""

    def vector(weights: Mapping[str, float]) -> Tensor:
        return torch.tensor([weights.get(name, 0.0) for name in FEATURES] + [0.0] * (features.shape[1] - len(FEATURES)))

    def standardised(rules: Tensor) -> Tensor:
        return rules / (centred @ rules.T).square().mean(0).sqrt().clamp(min=1e-3)[:, None]

    rules = torch.stack(list(map(vector, _PLAIN_RULES.values())))
    lengths = slice(len(FEATURES) - LENGTHS, len(FEATURES))
    confidence = features[:, FEATURES.index("empty_confidence")]
    usual = confidence @ features[:, lengths] / features[:, lengths].sum(0)
    rules[RULES.index("calibrated"), lengths] = -usual.nan_to_num(confidence.mean().item())
    return _SHARPNESS * standardised(torch.cat([rules, standardised(rules) - vector(_PENALTIES)]))
