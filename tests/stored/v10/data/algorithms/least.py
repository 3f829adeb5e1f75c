def least(xs):
    """
    >>> least([3, 1, 2])
    1
    """
    return min(xs)
