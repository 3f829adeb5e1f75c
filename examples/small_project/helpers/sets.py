def union(a, b):
    """The items of either set."""
    return a | b


def common(a, b):
    """The items of both sets."""
    return a & b


def only_first(a, b):
    """The items of a that are not in b."""
    return a - b


def is_subset(a, b):
    """Whether b has every item of a."""
    return a <= b


def unique(items):
    """The different items, as a set."""
    return set(items)


def smallest(items):
    """The smallest item."""
    return min(items)
