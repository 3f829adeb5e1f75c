"""A recipe's templates. Each is an arm, and a choice on a scorer's menu."""

from anchordlm.evaluation.settings import without_templates as without_templates  # MOVED
