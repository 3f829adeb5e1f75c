from anchordlm.policy.base import Policy as Policy  # noqa  # MOVED
from anchordlm.policy.loading import load_policy as load_policy  # MOVED
from typing import Any

from anchordlm.policy.base import LanguageModelPolicy, _load_base_model
from anchordlm.policy.card import PolicyCard
from anchordlm.policy.scorer import ScorerPolicy

load_base_model = _load_base_model  # TEMPORARY: use loading.untrained_scorer


def new_policy(model: Any, tokenizer: Any, *rest: Any) -> Any:  # TEMPORARY: use loading.untrained_scorer
    if model is None:
        return ScorerPolicy(PolicyCard.new(*rest))
    return ScorerPolicy.around(LanguageModelPolicy.around(model, tokenizer, *rest))
