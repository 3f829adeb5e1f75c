def ordered(xs):
    """
    >>> ordered([3, 1, 2])
    [1, 2, 3]
    """
    return sorted(xs)
