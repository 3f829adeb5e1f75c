from helpers import numbers


def test_is_even():
    assert numbers.is_even(4) is True
    assert numbers.is_even(7) is False


def test_square():
    assert numbers.square(3) == 9
    assert numbers.square(-4) == 16


def test_half():
    assert numbers.half(5) == 2.5
    assert numbers.half(8) == 4


def test_last_digit():
    assert numbers.last_digit(127) == 7
    assert numbers.last_digit(40) == 0


def test_distance():
    assert numbers.distance(2, 9) == 7
    assert numbers.distance(9, 4) == 5


def test_is_negative():
    assert numbers.is_negative(-1) is True
    assert numbers.is_negative(0) is False
