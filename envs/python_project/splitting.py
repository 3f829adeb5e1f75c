"""Deal a project's tasks out to the splits, near their shares, so that no prompt shows another split's answer."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from anchordlm import Splits, Task
from anchordlm.envs.own import deal
from anchordlm.utils.seeds import derive_seed

_TOLERANCE = 0.25  # of a split's size
_FEW = 2  # tasks; a split that is off by no more is near its size, however small it is
Shares = tuple[float, float, float]  # of train, validation and test


def split(
    tasks: list[Task], shown: Mapping[str, Collection[str]], test_share: float, validation_share: float
) -> Splits:
    """Keep files whole if that comes near the shares, and else the functions that show one another.

    `shown` has, for each task's `problem`, the problems whose code is in its prompt.
    """
    shares = (1 - test_share - validation_share, validation_share, test_share)
    by_hash = deal(tasks, test_share, validation_share, lambda task: task.metadata["file"])
    if _is_near(by_hash, shares):
        return by_hash
    by_size = _packed(_grouped(tasks, {task.problem: task.metadata["file"] for task in tasks}), shares)
    if _is_near(by_size, shares):
        return by_size
    return _packed(_grouped(tasks, _components({task.problem for task in tasks}, shown)), shares)


def _is_near(splits: Splits, shares: Shares) -> bool:
    total, parts = len(splits.all), (splits.train, splits.validation, splits.test)
    return all(
        abs(len(part) - share * total) <= max(_TOLERANCE * share * total, _FEW)
        for part, share in zip(parts, shares, strict=True)
    )


def _grouped(tasks: Iterable[Task], group_of: Mapping[str, str]) -> list[list[Task]]:
    """The largest group comes first. Among equal ones, a hash decides."""
    groups = defaultdict(list)
    for task in tasks:
        groups[group_of[task.problem]].append(task)
    return [groups[name] for name in sorted(groups, key=lambda name: (-len(groups[name]), derive_seed(name)))]


def _components(problems: set[str], shown: Mapping[str, Collection[str]]) -> dict[str, str]:
    """Name each problem by the first of those that it is linked to, through prompts that show one another."""
    linked = {problem: {problem} for problem in problems}
    for problem in problems:
        merged = linked[problem].union(*(linked[other] for other in problems.intersection(shown[problem])))
        linked.update(dict.fromkeys(merged, merged))
    return {problem: min(members) for problem, members in linked.items()}


def _packed(groups: list[list[Task]], shares: Shares) -> Splits:
    """Each group goes to the split that lacks the most tasks. The last ones go to any that is empty, test first."""
    total = sum(map(len, groups))
    parts: list[list[Task]] = [[], [], []]
    wanted = [index for index in (2, 1, 0) if shares[index] > 0]
    for number, group in enumerate(groups):
        left, empty = len(groups) - number, [index for index in wanted if not parts[index]]
        candidates = empty[:left] if len(empty) >= left else wanted
        parts[max(candidates, key=lambda index: shares[index] * total - len(parts[index]))] += group
    train, validation, test = (sorted(part, key=lambda task: task.task_id) for part in parts)
    return Splits(train, validation, test)
