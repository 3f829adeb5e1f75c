"""Generate small Python tasks with constraints.

A task asks for a function that keeps some items of a list, changes each, and gathers them. It has many right answers,
which differ in layout and in names, so a model that sets many tokens at once tends to mix two of them.
"""

import operator
import random
from collections.abc import Callable
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from anchordlm.core.task import Constraint, Splits, Task
from anchordlm.envs import Count
from anchordlm.rewards.constraint_checks import code_meets
from anchordlm.utils.errors import InputError

Form = tuple[str, str, str, str]  # a body, and the names in it of an item, the list and the result


class Part(NamedTuple):
    """A condition or a change: its words, its code for an item `{x}`, and what it computes."""

    words: str
    code: str
    apply: Callable[[int], Any]
    number: int


class Family(NamedTuple):
    """A way to gather the items, and the bodies that do it."""

    words: str
    gather: Callable[[list[int]], Any]
    bodies: list[str]


def _parts(words: str, symbol: str, function: Callable[[int, int], Any], numbers: range) -> list[Part]:
    def part(number: int) -> Part:
        return Part(f"{words} {number}", f"{{x}} {symbol} {number}", lambda item: function(item, number), number)

    return [part(number) for number in numbers]


def _loops(start: str, updates: list[str], result: str = "{out}") -> list[str]:
    heads = ["for {x} in {xs}:", "while {xs}:\n    {x} = {xs}.pop(0)", "while {xs}:\n    {x}, *{xs} = {xs}"]
    return [
        f"{start}{head}\n    if {{keep}}:\n        {update}\nreturn {result}" for head in heads for update in updates
    ]


_EACH = "{change} for {x} in {xs} if {keep}"
CONDITIONS = [
    *_parts("above", ">", operator.gt, range(10)),
    *_parts("below", "<", operator.lt, range(10)),
    *_parts("except", "!=", operator.ne, range(10)),
]
CHANGES = [
    *_parts("plus", "+", operator.add, range(2, 10)),
    *_parts("minus", "-", operator.sub, range(2, 10)),
    *_parts("times", "*", operator.mul, range(2, 10)),
]
FAMILIES = {
    "list": Family(
        "list",
        list,
        [
            f"return [{_EACH}]",
            f"return list({_EACH})",
            f"{{out}} = [{_EACH}]\nreturn {{out}}",
            *_loops("{out} = []\n", ["{out}.append({change})", "{out} += [{change}]"]),
        ],
    ),
    "set": Family(
        "set",
        set,
        [
            f"return {{{{{_EACH}}}}}",
            f"return set({_EACH})",
            f"{{out}} = [{_EACH}]\nreturn set({{out}})",
            *_loops("{out} = set()\n", ["{out}.add({change})", "{out} |= {{{change}}}"]),
        ],
    ),
    "sum": Family(
        "sum",
        sum,
        [
            f"return sum({_EACH})",
            f"{{out}} = sum({_EACH})\nreturn {{out}}",
            f"{{out}} = [{_EACH}]\nreturn sum({{out}})",
            *_loops("{out} = 0\n", ["{out} += {change}", "{out} = {out} + ({change})"]),
        ],
    ),
    "last": Family(
        "last",
        lambda items: items[-1] if items else None,
        [
            f"return [None, *({_EACH})][-1]",
            f"{{out}} = [{_EACH}]\nreturn {{out}}[-1] if {{out}} else None",
            *_loops("{out} = None\n", ["{out} = {change}"]),
        ],
    ),
}
ITEMS, LISTS, RESULTS = ("x", "v", "n"), ("xs", "nums", "items"), ("out", "acc", "res")
CONSTRAINTS = [
    *(Constraint(rule, "construct", name) for rule in ("use", "avoid") for name in ("for", "while", "comprehension")),
    Constraint("use", "call", "pop"),
    Constraint("avoid", "call", "pop"),
    *(Constraint("use", "name", name) for name in RESULTS),
]
OPENINGS = (
    "Sure.",
    "Here it is:",
    "Here is the function:",
    "Sure, this function does that.",
    "Here is a function that does what you ask:",
    "Of course! Here is a short function that does what you ask for:",
)
_SOLUTIONS = 8  # kept for each task
_TRAINING_CONSTRAINTS = 2  # tasks made from each training function; a held-out function makes one


def generated(test: Count = 500, validation: Count = 200, train: Count | None = None, fenced: bool = False) -> Splits:
    """Generate the tasks. The options count functions, and `train` takes the rest by default.

    No function is in two splits, and the run's seed changes nothing. With `fenced`, each answer is a sentence and then
    a fenced block, as a chat model would write it.
    """
    functions = list(product(FAMILIES, CONDITIONS, CHANGES))
    random.Random(0).shuffle(functions)
    held_out = test + validation
    if held_out + (train or 1) > len(functions):
        raise InputError(f"The generator has {len(functions)} functions in all. Ask for fewer in env.")
    fitting = {name: _forms_by_constraint(family) for name, family in FAMILIES.items()}

    def tasks(start: int, end: int | None, each: int) -> list[Task]:
        return [
            _fenced(task) if fenced else task
            for name, keep, change in functions[start:end]
            for task in _tasks(name, keep, change, fitting[name], each)
        ]

    training = tasks(held_out, train and held_out + train, _TRAINING_CONSTRAINTS)
    return Splits(training, tasks(test, held_out, 1), tasks(0, test, 1))


def _fenced(task: Task) -> Task:
    rng = random.Random(task.task_id)
    reference, *alternatives = (f"{rng.choice(OPENINGS)}\n```python\n{code}\n```" for code in task.solutions)
    return replace(task, reference=reference, alternatives=tuple(alternatives))


def _write(body: str, keep: Part, change: Part, x: str, xs: str, out: str) -> str:
    code = body.format(keep=keep.code.format(x=x), change=change.code.format(x=x), x=x, xs=xs, out=out)
    return f"def f({xs}):\n    " + code.replace("\n", "\n    ")


def _forms_by_constraint(family: Family) -> dict[Constraint, list[Form]]:
    """Return the forms that meet each constraint, which doesn't depend on the condition or the change."""
    forms = list(product(family.bodies, ITEMS, LISTS, RESULTS))
    sources = [_write(body, CONDITIONS[0], CHANGES[0], *names) for body, *names in forms]
    return {
        constraint: [form for form, source in zip(forms, sources, strict=True) if code_meets(constraint, source)]
        for constraint in CONSTRAINTS
    }


def _tasks(name: str, keep: Part, change: Part, fitting: dict[Constraint, list[Form]], count: int) -> list[Task]:
    function_id = f"{name}/{keep.words}/{change.words}".replace(" ", "-")
    family, rng = FAMILIES[name], random.Random(function_id)
    edge = keep.number
    inputs = [
        rng.sample(range(-2, 12), 14),
        [edge - 1, edge + 1, edge],
        [edge + 3, edge - 3] * 2,
        [edge],
        [97, -53],
        [],
    ]
    tests = tuple(
        f"assert f({items}) == {family.gather([change.apply(item) for item in items if keep.apply(item)])}"
        for items in inputs
    )
    tasks = []
    for constraint in rng.sample(CONSTRAINTS, count):
        forms = rng.sample(fitting[constraint], _SOLUTIONS)
        reference, *alternatives = dict.fromkeys(_write(body, keep, change, *names) for body, *names in forms)
        tasks.append(
            Task(
                task_id=f"{function_id}/{str(constraint).replace(' ', '-')}",
                prompt=f"f: {family.words} of numbers {keep.words}, each {change.words}",
                tests=tests,
                reference=reference,
                alternatives=tuple(alternatives),
                constraints=(constraint,),
                cpu_seconds=0.05,
            )
        )
    return tasks
