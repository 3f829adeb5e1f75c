"""Say briefly how a test failed. The answer is asked nothing, so describing a failure can't change it."""

import re
import reprlib
from collections.abc import Mapping
from traceback import walk_tb
from typing import Any

SHOWN = 300  # characters of an error


class _Brief(reprlib.Repr):
    def repr_Remote(self, value: Any, level: int) -> str:
        return f"<a {value._base.__name__}>" if value._base else "<an object>"


def brief(value: Any) -> str:
    try:
        return _Brief().repr(value)
    except ValueError:  # an integer with too many digits to print
        return "a huge number"


def failed_statement(error: BaseException, sources: Mapping[str, str], last_result: tuple[Any, ...]) -> str | None:
    """The line of the tests that raised it and, for an assert, the value that it tested."""
    places = [(frame, line) for frame, line in walk_tb(error.__traceback__) if frame.f_code.co_filename in sources]
    if not places:
        return None
    frame, number = places[-1]
    statement = ""
    for line in sources[frame.f_code.co_filename].split("\n")[number - 1 :]:
        statement += line.strip() + " "
        if len(statement) > SHOWN or sum(map(statement.count, "([{")) <= sum(map(statement.count, ")]}")):
            break
    statement = statement.strip()[:SHOWN]
    if not (isinstance(error, AssertionError) and statement.startswith("assert")):
        return statement
    names = frame.f_globals | frame.f_locals
    variables = [name for name in re.findall(r"(?<![\w.'\"])[A-Za-z_]\w*+(?!\()", statement) if name in names]
    values = [f"{name} = {brief(names[name])}" for name in list(dict.fromkeys(variables))[:3]]
    if last_result and (re.search(r"\w\(", statement) or not values):
        values.insert(0, f"got {brief(last_result[0])}")
    return f"{statement} ({', '.join(values)})" if values else statement
