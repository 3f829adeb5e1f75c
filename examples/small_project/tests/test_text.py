from helpers import text


def test_shout():
    assert text.shout("ab") == "AB"


def test_words():
    assert text.words("a  b") == ["a", "b"]


def test_count_words():
    assert text.count_words("a bc d") == 3
    assert text.count_words("") == 0


def test_trim():
    assert text.trim(" a b ") == "a b"


def test_is_palindrome():
    assert text.is_palindrome("aba") is True
    assert text.is_palindrome("ab") is False


def test_join_words():
    assert text.join_words(["a", "b"]) == "a b"
