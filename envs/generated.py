"""Generate small Python tasks with constraints.

A task asks for a function that keeps some items of a list, changes each, and gathers them. It has many right answers,
which differ in layout and in names, so a model that sets many tokens at once tends to mix two of them.
"""

import operator
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from anchordlm.core.task import Constraint, Splits, Task
from anchordlm.envs import Count
from anchordlm.rewards.constraint_checks import code_meets
from anchordlm.utils.errors import InputError

Form = tuple[str, str, str, str]  # a body, and the names in it of an item, the list and the result
_OPERATORS = {
    "above": (">", operator.gt),
    "below": ("<", operator.lt),
    "except": ("!=", operator.ne),
    "plus": ("+", operator.add),
    "minus": ("-", operator.sub),
    "times": ("*", operator.mul),
}


class Part(NamedTuple):
    """A condition on an item, such as "above 3", or a change to it, such as "times 2"."""

    word: str
    number: int

    def __str__(self) -> str:
        return f"{self.word} {self.number}"

    def code(self, item: str) -> str:
        return f"{item} {_OPERATORS[self.word][0]} {self.number}"

    def apply(self, item: int) -> int:
        return _OPERATORS[self.word][1](item, self.number)


def _loops(start: str, *updates: str) -> list[str]:
    """Return a body for each kind of loop and each way to update the result, whose first value is `start`."""
    heads = ["for {x} in {xs}:", "while {xs}:\n    {x} = {xs}.pop(0)", "while {xs}:\n    {x}, *{xs} = {xs}"]
    loops = (f"{head}\n    if {{keep}}:\n        {update}" for head in heads for update in updates)
    return [f"{{out}} = {start}\n{loop}\nreturn {{out}}" for loop in loops]


_EACH = "{change} for {x} in {xs} if {keep}"
CONDITIONS = [Part(word, number) for word in ("above", "below", "except") for number in range(10)]
CHANGES = [Part(word, number) for word in ("plus", "minus", "times") for number in range(2, 10)]
# The ways to gather the items: what each computes, and the bodies of functions that do it.
GATHER: dict[str, Callable[[list[int]], Any]] = {
    "list": list,
    "set": set,
    "sum": sum,
    "last": lambda items: items[-1] if items else None,
}
BODIES = {
    "list": [
        f"return [{_EACH}]",
        f"return list({_EACH})",
        f"{{out}} = [{_EACH}]\nreturn {{out}}",
        *_loops("[]", "{out}.append({change})", "{out} += [{change}]"),
    ],
    "set": [
        f"return {{{{{_EACH}}}}}",
        f"return set({_EACH})",
        f"{{out}} = [{_EACH}]\nreturn set({{out}})",
        *_loops("set()", "{out}.add({change})", "{out} |= {{{change}}}"),
    ],
    "sum": [
        f"return sum({_EACH})",
        f"{{out}} = sum({_EACH})\nreturn {{out}}",
        f"{{out}} = [{_EACH}]\nreturn sum({{out}})",
        *_loops("0", "{out} += {change}", "{out} = {out} + ({change})"),
    ],
    "last": [
        f"return [None, *({_EACH})][-1]",
        f"{{out}} = [{_EACH}]\nreturn {{out}}[-1] if {{out}} else None",
        *_loops("None", "{out} = {change}"),
    ],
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
    test: Count = 500,
    validation: Count = 200,
    train: Count | None = None,
    fenced: bool = False,
    examples: Annotated[int, Field(ge=0, le=100)] = 0,
) -> Splits:
    """Small Python functions from our own generator, such as "f: sum of numbers above 3, each times 2".

    Each task has tests, one constraint such as "Use a while loop", and up to eight right answers. There are 2,880
    functions, and none is in two splits. Each training function appears in two tasks, with different constraints.
    `cpu_seconds` is 0.05.

    Args:
        test: The number of test functions.
        validation: The number of validation functions.
        train: The number of training functions. The default is all the rest.
        fenced: Write each answer as a chat model would: a sentence, then a code fence.
        examples: The number of example asserts in each task. A reviser may run these, unlike the tests.
    """
    functions = list(product(GATHER, CONDITIONS, CHANGES))
    random.Random(0).shuffle(functions)
    held_out = test + validation
    if held_out + (train or 1) > len(functions):
        raise InputError(f"The generator has {len(functions)} functions in all. Ask for fewer in env.")
    fitting = {name: _forms_by_constraint(bodies) for name, bodies in BODIES.items()}

    def tasks(start: int, end: int | None, each: int) -> list[Task]:
        return [
            _fenced(task) if fenced else task
            for name, keep, change in functions[start:end]
            for task in _tasks(name, keep, change, fitting[name], each, examples)
        ]

    training = tasks(held_out, train and held_out + train, _TRAINING_CONSTRAINTS)
    return Splits(training, tasks(test, held_out, 1), tasks(0, test, 1))


def _fenced(task: Task) -> Task:
    rng = random.Random(task.task_id)
    reference, *alternatives = (f"{rng.choice(OPENINGS)}\n```python\n{code}\n```" for code in task.solutions)
    return replace(task, reference=reference, alternatives=tuple(alternatives))


def _write(body: str, keep: Part, change: Part, x: str, xs: str, out: str) -> str:
    code = body.format(keep=keep.code(x), change=change.code(x), x=x, xs=xs, out=out)
    return f"def f({xs}):\n    " + code.replace("\n", "\n    ")


def _forms_by_constraint(bodies: list[str]) -> dict[Constraint, list[Form]]:
    """Return the forms that meet each constraint, which doesn't depend on the condition or the change."""
    forms = list(product(bodies, ITEMS, LISTS, RESULTS))
    sources = [_write(body, CONDITIONS[0], CHANGES[0], *names) for body, *names in forms]
    return {
        constraint: [form for form, source in zip(forms, sources, strict=True) if code_meets(constraint, source)]
        for constraint in CONSTRAINTS
    }


def _tasks(
    name: str, keep: Part, change: Part, fitting: dict[Constraint, list[Form]], count: int, examples: int
) -> Iterator[Task]:
    function_id = f"{name}/{keep}/{change}".replace(" ", "-")
    rng, edge = random.Random(function_id), keep.number
    near_edge = [[edge - 1, edge + 1, edge], [edge + 3, edge - 3] * 2, [edge]]
    inputs = [rng.sample(range(-2, 12), 14), *near_edge, [97, -53], []]
    hidden, fresh = len(inputs), random.Random(f"{function_id} examples")
    while len(inputs) < hidden + examples:  # each has the condition's edge, and items on both sides of it
        items = fresh.sample(
            [edge, edge - fresh.randint(1, 3), edge + fresh.randint(1, 3), *fresh.sample(range(-2, 12), 2)], 5
        )
        if items not in inputs:
            inputs.append(items)
    asserts = tuple(
        f"assert f({items}) == {GATHER[name]([change.apply(item) for item in items if keep.apply(item)])}"
        for items in inputs
    )
    for constraint in rng.sample(CONSTRAINTS, count):
        forms = rng.sample(fitting[constraint], _SOLUTIONS)
        reference, *alternatives = dict.fromkeys(_write(body, keep, change, *names) for body, *names in forms)
        yield Task(
            task_id=f"{function_id}/{str(constraint).replace(' ', '-')}",
            prompt=f"f: {name} of numbers {keep}, each {change}",
            tests=asserts[:hidden],
            examples=asserts[hidden:],
            reference=reference,
            alternatives=tuple(alternatives),
            constraints=(constraint,),
            cpu_seconds=0.05,
        )
