from anchordlm.plan.identity import names_of as names_of  # noqa  # MOVED
from typing import Any

from anchordlm.plan.identity import by_role_and_name
from anchordlm.policy.loading import policy_plugins
from anchordlm.policy.settings import PolicySettings, ScorerSettings


def policy_code(kind: Any, menu: Any) -> Any:  # TEMPORARY: use by_role_and_name(policy_plugins(card))
    scorer = ScorerSettings(menu=menu) if menu else ScorerSettings()
    return by_role_and_name(policy_plugins(PolicySettings.model_construct(kind=kind, scorer=scorer)))
