def mean(values):
    """The mean of the values."""
    return sum(values) / len(values)


def spread(values):
    """The largest value less the smallest."""
    return max(values) - min(values)


def largest(values):
    """The largest value."""
    return max(values)


def total(values):
    """The sum of the values."""
    return sum(values)


def ascending(values):
    """The values, sorted."""
    return sorted(values)


def count_distinct(values):
    """The number of different values."""
    return len(set(values))
