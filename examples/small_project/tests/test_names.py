from helpers import names


def test_whisper():
    assert names.whisper("AdA") == "ada"


def test_initial():
    assert names.initial("eve") == "E"


def test_snake_case():
    assert names.snake_case("a b c") == "a_b_c"


def test_is_private():
    assert names.is_private("_a") is True
    assert names.is_private("a_") is False


def test_longest():
    assert names.longest(["z", "abc", "ab"]) == "abc"


def test_is_number():
    assert names.is_number("12") is True
    assert names.is_number("1a") is False
