from typing import Any


def estimate_memory(plan: Any, splits: Any) -> Any:  # TEMPORARY: use Plan.memory
    return plan.memory()
