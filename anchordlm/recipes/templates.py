"""A recipe's templates. Each is an arm, and a choice on a scorer's menu."""

from typing import Any

from anchordlm.evaluation.settings import without_templates as without_templates  # noqa  # MOVED


def with_templates(policy: Any, templates: Any) -> Any:  # TEMPORARY: use policy.loading.resolve_settings
    from anchordlm.policy import scorer

    return scorer.with_templates(policy, templates)
