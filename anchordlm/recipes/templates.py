"""A recipe's templates. Each is an arm, and a choice on a scorer's menu."""

from typing import Any

from anchordlm.core.templates import Template
from anchordlm.policy.settings import PolicySettings, SourceSettings


def without_templates(arms: Any, templates: Any) -> Any:
    """Before a recipe is checked. A template runs whether or not it is listed among the arms."""
    is_readable = isinstance(arms, list) and isinstance(templates, dict)
    return [arm for arm in arms if arm not in list(templates)] if is_readable else arms


def with_templates(policy: PolicySettings, templates: dict[str, Template]) -> PolicySettings:
    """The menu itself holds them, so that a saved scorer needs no recipe."""
    menu = list(policy.scorer.menu)
    if not (policy.is_scorer and templates) or policy.start:  # a saved scorer keeps its menu
        return policy
    if "templates" not in (source.name for source in menu):
        menu.append(SourceSettings(name="templates"))
    index = [source.name for source in menu].index("templates")
    menu[index] = SourceSettings(name="templates", options=menu[index].options | {"anchors": [*templates.values()]})
    return policy.model_copy(update={"scorer": policy.scorer.model_copy(update={"menu": menu})})
