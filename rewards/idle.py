"""An answer that does nothing. A task that it passes has tests which check nothing."""

import builtins
import keyword
import re
import sys

from anchordlm import Task
from anchordlm.rewards.parsing import global_names, is_valid
from anchordlm.rewards.programs import program
from anchordlm.rewards.pytest_files import tested_names
from anchordlm.rewards.sandbox.jobs import is_doctest

NO_ANSWER = "I don't know."


def do_nothing(task: Task) -> str:
    """For Python, it defines all that the tests call, so that a test which checks nothing does pass."""
    if not task.is_python:
        return "" if task.is_code else NO_ANSWER
    if task.hole:
        return re.findall(r"\s*", task.reference or "")[0] + "pass"
    if task.starter:
        return task.starter + ("pass" if task.starter.endswith(" ") else "")
    used = _used((task.setup, task.harness, *task.tests))
    used |= {task.cases.function.partition("(")[0]} - {""} if task.cases else set()
    source = program(task, task.reference or "")
    defined = global_names(source).bound if is_valid(source) else set()
    names = {
        name
        for name in used
        if name not in sys.stdlib_module_names and (name in defined or not hasattr(builtins, name))
    }
    names |= used & set(re.findall(r"^def (\w+)", source, re.MULTILINE))
    return "".join(f"def {name}(*args, **kwargs):\n    pass\n" for name in sorted(names)) or "pass"


def _used(tests: tuple[str, ...]) -> set[str]:
    called = (name for test in filter(is_doctest, tests) for name in re.findall(r"(?<![\w.])([^\W\d]\w*)\(", test))
    code = "\n".join(test for test in tests if not is_doctest(test))
    return {*tested_names((code,)), *(name for name in called if not keyword.iskeyword(name))}
