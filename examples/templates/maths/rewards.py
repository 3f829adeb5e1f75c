"""A reward is a plain function that returns a number. Higher is better. A recipe names it as FILE.py:FUNCTION."""

import re


def right_sums(task, anchors, text):
    """The share of the sums in the working, such as 3 + 4 = 7, that are right. A reply with no sums gets 0."""
    sums = re.findall(r"(\d+) ([-+]) (\d+) = (\d+)", text)
    right = [int(first) + int(sign + second) == int(result) for first, sign, second, result in sums]
    return sum(right) / len(right) if right else 0.0
