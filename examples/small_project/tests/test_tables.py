from helpers import tables


def test_keys():
    assert tables.keys({"b": 1, "a": 2}) == ["b", "a"]


def test_has_key():
    assert tables.has_key({"a": 0}, "a") is True
    assert tables.has_key({}, "a") is False


def test_sum_values():
    assert tables.sum_values({"a": 1, "b": 2}) == 3


def test_get_or_zero():
    assert tables.get_or_zero({"a": 5}, "a") == 5
    assert tables.get_or_zero({}, "a") == 0


def test_pair_up():
    assert tables.pair_up("ab", [1, 2]) == {"a": 1, "b": 2}


def test_size():
    assert tables.size({"a": 5, "b": 5}) == 2
