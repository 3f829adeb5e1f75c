from helpers import stats


def test_mean():
    assert stats.mean([1, 2, 6]) == 3
    assert stats.mean([1, 2]) == 1.5


def test_spread():
    assert stats.spread([4, 9, 2]) == 7


def test_largest():
    assert stats.largest([4, 9, 2]) == 9


def test_total():
    assert stats.total([4, 9, 2]) == 15


def test_ascending():
    assert stats.ascending([4, 9, 2]) == [2, 4, 9]


def test_count_distinct():
    assert stats.count_distinct([1, 1, 5]) == 2
