# TEMPORARY: use anchordlm.store.Store
from typing import Any

from anchordlm.store import Store


def dtype_as_begun(folder: Any, kind: str, is_float32: bool = False) -> Any:
    return Store(folder, kind).original_dtype(is_float32)


def arms_left_out(folder: Any) -> Any:
    return Store(folder, "comparison").arms_left_out


def stops_early(folder: Any, kind: str) -> bool:
    return Store(folder, kind).stop_early


def open_comparison(folder: Any, recipe: Any, first_rewards: Any) -> Any:
    return Store(folder, "comparison").open({"first_rewards": first_rewards}, recipe)


def open_pilot(folder: Any) -> Any:
    return Store(folder, "pilot").open()


def stored_card(folder: Any, kind: str) -> Any:
    return Store(folder, kind).card
