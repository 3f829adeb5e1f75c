"""Small Python tasks with constraints, made on the spot.

A task asks for a function that keeps some items of a list, changes each, and gathers them. It has many right answers,
which differ in layout and in names, so a model that sets many tokens at once tends to mix two of them.
"""

import operator
import random
from collections.abc import Callable
from dataclasses import replace
from itertools import product
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from anchordlm import Constraint, InputError, Splits, Task
from anchordlm.rewards.trees import holds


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


def generated(
    test: Annotated[int, Field(gt=0)] = 500,
    validation: Annotated[int, Field(gt=0)] = 200,
    train: Annotated[int, Field(gt=0)] | None = None,
    fenced: bool = False,
) -> Splits:
    """The options count functions, and `train` takes the rest by default. No function is in two splits.

    The tasks are the same whatever the run's seed. With `fenced`, each answer is a sentence and then a fence.
    """
    functions = list(product(FAMILIES, CONDITIONS, CHANGES))
    random.Random(0).shuffle(functions)
    held_out = test + validation
    if held_out + (train or 1) > len(functions):
        raise InputError(f"The generator has {len(functions)} functions in all. Ask for fewer in env.")
    fitting = {name: _fitting(family) for name, family in FAMILIES.items()}

    def tasks(start: int, end: int | None, each: int) -> list[Task]:
        return [
            _as_a_chat_model_writes(task) if fenced else task
            for name, keep, change in functions[start:end]
            for task in _tasks(name, keep, change, fitting[name], each)
        ]

    training = tasks(held_out, train and held_out + train, _TRAINING_CONSTRAINTS)
    return Splits(training, tasks(test, held_out, 1), tasks(0, test, 1))


def _as_a_chat_model_writes(task: Task) -> Task:
    rng = random.Random(task.task_id)
    reference, *alternatives = (f"{rng.choice(OPENINGS)}\n```python\n{code}\n```" for code in task.solutions)
    return replace(task, reference=reference, alternatives=tuple(alternatives))


def _write(body: str, keep: Part, change: Part, x: str, xs: str, out: str) -> str:
    code = body.format(keep=keep.code.format(x=x), change=change.code.format(x=x), x=x, xs=xs, out=out)
    return f"def f({xs}):\n    " + code.replace("\n", "\n    ")


def _fitting(family: Family) -> dict[Constraint, list[tuple[str, str, str, str]]]:
    """For each constraint, the bodies and names that meet it. Conditions and changes don't bear on that."""
    forms = list(product(family.bodies, ITEMS, LISTS, RESULTS))
    sources = [_write(body, CONDITIONS[0], CHANGES[0], *names) for body, *names in forms]
    return {
        constraint: [form for form, source in zip(forms, sources, strict=True) if holds(constraint, source)]
        for constraint in CONSTRAINTS
    }


def _tasks(
    name: str, keep: Part, change: Part, fitting: dict[Constraint, list[tuple[str, str, str, str]]], count: int
) -> list[Task]:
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
