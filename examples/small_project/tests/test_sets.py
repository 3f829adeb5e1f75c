from helpers import sets


def test_union():
    assert sets.union({1}, {2}) == {1, 2}


def test_common():
    assert sets.common({1, 2}, {2, 3}) == {2}


def test_only_first():
    assert sets.only_first({1, 2}, {2, 3}) == {1}


def test_is_subset():
    assert sets.is_subset({1}, {1}) is True
    assert sets.is_subset({1}, {1, 2}) is True
    assert sets.is_subset({3}, {1}) is False


def test_unique():
    assert sets.unique([1, 1, 2]) == {1, 2}


def test_smallest():
    assert sets.smallest({5, 3, 8}) == 3
