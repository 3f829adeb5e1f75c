def total(xs):
    """
    >>> total([3, 1, 2])
    6
    """
    return sum(xs)
