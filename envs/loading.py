"""Build an environment's tasks from its name and options."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pydantic import ConfigDict, Field, create_model

from anchordlm.core.task import Splits
from anchordlm.envs.derived_constraints import ConstraintSettings, derive_constraints
from anchordlm.utils.errors import InputError, refuse_near_misses
from anchordlm.utils.plugins import find_function
from anchordlm.utils.validation import Settings, as_fields, validate


class EnvSettings(Settings):
    """The environment, which supplies the training, validation and test tasks.

    Every key besides those listed here is one of the environment's options, as in `env: {name: text, data:
    prompts.jsonl}`.
    """

    model_config = ConfigDict(extra="allow")
    name: str
    """A built-in environment, an installed entry point, or your own as `file.py:function`."""


class _CommonOptions(Settings):
    """Options that every environment takes. The limits and stop strings replace the tasks' own."""

    cpu_seconds: float | None = Field(default=None, gt=0, le=3600)
    memory_mb: int | None = Field(default=None, ge=64)
    stop: list[str] | str | None = None
    constraints: ConstraintSettings | None = None


def load_env(name: str, **options: Any) -> Splits:
    """Build an environment's tasks.

    Args:
        name: A built-in environment, an entry point, or your own as `file.py:function`.
        **options: Its options, which are checked against its signature.

    Returns:
        `Splits`, with the `train`, `validation` and `test` tasks.

    Examples:
        >>> tasks = load_env("text", data="prompts.jsonl").train
    """
    build, checked, limits = check_options(name, options)
    constraint_settings = limits.pop("constraints", None)
    splits = build(**checked)
    if not isinstance(splits, Splits):
        raise InputError(f"The env '{name}' returned a {type(splits).__name__}. Return an anchordlm.Splits.")
    if limits:
        splits = Splits(*([replace(task, **limits) for task in tasks] for tasks in vars(splits).values()))
    return derive_constraints(splits, constraint_settings) if constraint_settings else splits


def check_options(name: str, options: dict[str, Any]) -> tuple[Callable[..., Any], dict[str, Any], dict[str, Any]]:
    """Check an env's options without reading data. Return its function, its own options, and the common ones."""
    build = find_function("env", name)
    parameters = inspect.signature(build, eval_str=True).parameters.values()
    fields, takes_any = as_fields(parameters), any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)

    class Base(_CommonOptions):
        model_config = ConfigDict(extra="allow" if takes_any else "forbid", arbitrary_types_allowed=True)

    if takes_any:
        refuse_near_misses(options, [*fields, *_CommonOptions.model_fields], "env.")
    checked = dict(validate(create_model("Options", __base__=Base, **fields), options, "env."))
    common = {key: checked.pop(key) for key in _CommonOptions.model_fields if key not in fields}
    return build, checked, {key: value for key, value in common.items() if value}
