from functools import partial

from anchordlm import Cases, Constraint, Hole, Splits, Task


def letters(task, anchors, text):
    return len(set(text)) / 10 + len(anchors)


def holds(letter, task, text):
    return letter in text


def words():
    """Tasks that a backbone with random weights often passes."""
    names = ["ten", "seven", "eleven", "three", "twelve", "nine", "one", "five"]
    tasks = [
        Task(name, f"Spell {name}.", reference=name, language="text", verifier=partial(holds, "e")) for name in names
    ]
    return Splits(tasks[:4], tasks[4:6], tasks[6:])


def mixed():
    """A task for each kind of value that a task can hold."""
    rule, cases = Constraint.parse("avoid call sorted"), Cases.of([[(1, 2)], [{3}]], [2, 1], function="f")
    tasks = [
        Task("cases", "Write f.", cases=cases, constraints=(rule,), stop=("\n\n",)),
        Task("hole", "x = <hole>", ("assert x == 1",), "1", hole=Hole("x = ", "", (1, 4)), problem="x"),
        Task("answer", "What is 2 + 2?", answer="4", metadata={"tags": {"a", "b"}, "more": {"level": 1.5, "of": None}}),
    ]
    return Splits([], [], tasks)
