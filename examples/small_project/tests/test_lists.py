from helpers import lists


def test_first():
    assert lists.first([4, 5]) == 4
    assert lists.first("xy") == "x"


def test_last():
    assert lists.last([4, 5, 6]) == 6
    assert lists.last("xy") == "y"


def test_backwards():
    assert lists.backwards([1, 3, 2]) == [2, 3, 1]


def test_is_empty():
    assert lists.is_empty([]) is True
    assert lists.is_empty([0]) is False


def test_rest():
    assert lists.rest([1, 2, 3]) == [2, 3]


def test_take():
    assert lists.take([1, 2, 3], 2) == [1, 2]
    assert lists.take([1], 0) == []
