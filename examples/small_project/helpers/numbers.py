def is_even(number):
    """Whether the number is even."""
    return number % 2 == 0


def square(number):
    """The number times itself."""
    return number * number


def half(number):
    """Half of the number."""
    return number / 2


def last_digit(number):
    """The last digit of a positive number."""
    return number % 10


def distance(a, b):
    """The absolute difference of a and b."""
    return abs(a - b)


def is_negative(number):
    """Whether the number is below zero."""
    return number < 0
