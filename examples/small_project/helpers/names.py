def whisper(name):
    """The name in lower case."""
    return name.lower()


def initial(name):
    """Its first letter, in upper case."""
    return name[0].upper()


def snake_case(name):
    """With underscores for spaces."""
    return name.replace(" ", "_")


def is_private(name):
    """Whether it starts with an underscore."""
    return name.startswith("_")


def longest(names):
    """The longest name."""
    return max(names, key=len)


def is_number(name):
    """Whether it has only digits."""
    return name.isdigit()
