"""A recipe's templates. Each is an arm, and a choice on a scorer's menu."""

from typing import Any


def without_templates(arms: Any, templates: Any) -> Any:
    """Before a recipe is checked. A template runs whether or not it is listed among the arms."""
    is_readable = isinstance(arms, list) and isinstance(templates, dict)
    return [arm for arm in arms if arm not in list(templates)] if is_readable else arms


def with_templates(policy: Any, templates: Any) -> Any:  # TEMPORARY: use policy.loading.resolve_settings
    from anchordlm.policy import scorer

    return scorer.with_templates(policy, templates)
