def count(xs):
    """
    >>> count([3, 1, 2])
    3
    """
    return len(xs)
