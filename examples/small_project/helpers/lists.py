def first(items):
    """The first item."""
    return items[0]


def last(items):
    """The last item."""
    return items[-1]


def backwards(items):
    """The items in reverse order."""
    return items[::-1]


def is_empty(items):
    """Whether there are no items."""
    return len(items) == 0


def rest(items):
    """All items but the first."""
    return items[1:]


def take(items, count):
    """The first count items."""
    return items[:count]
