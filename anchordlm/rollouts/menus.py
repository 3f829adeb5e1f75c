from anchordlm.policy.scorer import menu_code as menu_code  # noqa  # MOVED
from typing import Any


def saved_menus(engine: Any, policy: Any, tasks: Any) -> Any:  # TEMPORARY: use policy.cached_menus(engine.context, ...)
    return policy.cached_menus(engine.context, tasks)


def proposer_for(engine: Any, policy: Any, tasks: Any) -> Any:  # TEMPORARY: use policy.proposer(engine.context, tasks)
    return policy.proposer(engine.context, tasks)
