"""Strict settings, with errors that name the key and the fix."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from inspect import Parameter
from typing import Any, ClassVar, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic.fields import FieldInfo

from anchordlm.utils.errors import InputError, suggest

Model = TypeVar("Model", bound=BaseModel)
_USUAL_WORDS = ("off", "none", "on")  # these may stand for a setting's null, empty or default value
# Keys that take other words for that purpose. `none` is the name of an arm, and may be a label.
_WORDS_BY_KEY = {"label": (), **dict.fromkeys(["arms", "tasks", "languages", "levels"], ("all",))}


class Settings(BaseModel):
    """Immutable settings that refuse unknown keys and values of the wrong type."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)
    reads_words: ClassVar[bool] = True  # false for data, where "none" is text like any other

    @model_validator(mode="before")
    @classmethod
    def _read_words(cls, given: Any) -> Any:
        """Read `off` or `none` as null or an empty list, `all` as no limit, and `on` as a section's defaults."""
        if not (cls.reads_words and isinstance(given, dict)):
            return given
        return {key: _read_word(value, key, cls.model_fields.get(key)) for key, value in given.items()}


def _read_word(value: Any, key: str, field: FieldInfo | None) -> Any:
    """Return the value that a word stands for. A value that the field takes as it is stays unchanged."""
    word = value.lower() if isinstance(value, str) else None
    if isinstance(value, bool):  # YAML reads on and off as booleans
        word = "on" if value else "off"
    if field is None or field.is_required() or word not in _WORDS_BY_KEY.get(key, _USUAL_WORDS):
        return value
    types, default = (field.annotation, *get_args(field.annotation)), field.get_default(call_default_factory=True)
    if Any in types or (isinstance(value, bool) and bool in types) or any(word in get_args(each) for each in types):
        return value
    if word == "on":
        return default if isinstance(default, Settings) else value
    if word == "all":
        return None if default is None else value
    if type(None) in types:
        return None
    return default if default in ([], {}, ()) else value


def validate(schema: type[Model], data: Mapping[str, Any], prefix: str = "") -> Model:
    """Build `schema` from `data`, or raise an InputError with a line for each fault."""
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        raise InputError("\n".join(_explain(schema, fault, prefix) for fault in error.errors())) from None


def find_faults(schema: type[BaseModel], data: Mapping[str, Any]) -> list[tuple[tuple[str | int, ...], InputError]]:
    """Return each fault that `validate` would raise, with the path of keys that leads to it."""
    try:
        schema.model_validate(data)
    except ValidationError as error:
        return [(fault["loc"], InputError(_explain(schema, fault, ""))) for fault in error.errors()]
    return []


def as_fields(parameters: Iterable[Parameter]) -> dict[str, Any]:
    """Turn a function's parameters into fields for pydantic's `create_model`, to check options against them."""
    return {
        parameter.name: (
            Any if parameter.annotation is parameter.empty else parameter.annotation,
            ... if parameter.default is parameter.empty else parameter.default,
        )
        for parameter in parameters
        if parameter.kind is not parameter.VAR_KEYWORD
    }


def as_overrides(changes: Mapping[str, Any]) -> str:
    """Write changes to a recipe as `key=value` pairs."""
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
    """Return the settings class of the section at a path of keys."""
    for name in path:
        if isinstance(name, str):
            annotation = schema.model_fields[name].annotation
            options = (annotation, *get_args(annotation))
            schema = next(option for option in options if isinstance(option, type) and issubclass(option, BaseModel))
    return schema
