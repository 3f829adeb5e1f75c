def largest(xs):
    """
    >>> largest([3, 1, 2])
    3
    """
    return max(xs)
