"""Strict settings, with errors that name the key and the fix."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from inspect import Parameter
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from anchordlm.utils.errors import InputError, suggest

Model = TypeVar("Model", bound=BaseModel)


class Settings(BaseModel):
    """Immutable settings that refuse unknown keys and values of the wrong type."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


def validate(schema: type[Model], data: Mapping[str, Any], prefix: str = "") -> Model:
    """Build `schema` from `data`, or raise an InputError with a line for each fault."""
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        raise InputError("\n".join(_explain(schema, fault, prefix) for fault in error.errors())) from None


def as_fields(parameters: Iterable[Parameter]) -> dict[str, Any]:
    """A function's parameters for pydantic's `create_model`, so that options can be checked against them."""
    return {
        parameter.name: (
            Any if parameter.annotation is parameter.empty else parameter.annotation,
            ... if parameter.default is parameter.empty else parameter.default,
        )
        for parameter in parameters
        if parameter.kind is not parameter.VAR_KEYWORD
    }


def as_overrides(changes: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={'null' if value is None else value}" for key, value in changes.items())


def _explain(schema: type[BaseModel], fault: Mapping[str, Any], prefix: str) -> str:
    path = fault["loc"]
    key = prefix + ".".join(map(str, path))
    match fault["type"]:
        case "extra_forbidden":
            return f"Unknown key '{key}'. {suggest(str(path[-1]), _section(schema, path[:-1]).model_fields)}"
        case "missing":
            close = get_close_matches(str(path[-1]), list(map(str, fault["input"])), n=1, cutoff=0.75)
            return f"Missing key '{key}'." + (f" Did you mean it by '{close[0]}'?" if close else "")
        case "value_error":
            message = str(fault["ctx"]["error"])
            return f"{key}: {message}" if key and f"'{key}." not in message else message
        case "model_type":
            keys = ", ".join(_section(schema, path).model_fields)
            return f"{key}: expected a section with keys ({keys}), not {fault['input']!r:.80}."
        case _:
            return f"{key}: {fault['msg'].replace('Input should', 'should')}, not {fault['input']!r:.80}."


def _section(schema: type[BaseModel], path: tuple[str | int, ...]) -> type[BaseModel]:
    for name in path:
        if isinstance(name, str):
            annotation = schema.model_fields[name].annotation
            options = (annotation, *get_args(annotation))
            schema = next(option for option in options if isinstance(option, type) and issubclass(option, BaseModel))
    return schema
