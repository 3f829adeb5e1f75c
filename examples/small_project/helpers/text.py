def shout(text):
    """The text in upper case."""
    return text.upper()


def words(text):
    """The words of the text."""
    return text.split()


def count_words(text):
    """The number of words."""
    return len(text.split())


def trim(text):
    """The text without white space around it."""
    return text.strip()


def is_palindrome(text):
    """Whether it reads the same backwards."""
    return text == text[::-1]


def join_words(words):
    """The words, joined by spaces."""
    return " ".join(words)
