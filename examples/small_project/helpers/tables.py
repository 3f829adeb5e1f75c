def keys(table):
    """The keys, as a list."""
    return list(table)


def has_key(table, key):
    """Whether the table has the key."""
    return key in table


def sum_values(table):
    """The sum of its values."""
    return sum(table.values())


def get_or_zero(table, key):
    """The value of the key, or 0."""
    return table.get(key, 0)


def pair_up(keys, values):
    """A dict of the keys and the values."""
    return dict(zip(keys, values, strict=True))


def size(table):
    """The number of keys."""
    return len(table)
