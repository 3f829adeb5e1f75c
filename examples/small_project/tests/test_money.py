import pytest
from helpers import money


def test_cost():
    assert money.cost(3, 5) == 15


def test_change():
    assert money.change(10, 7) == 3


def test_can_afford():
    assert money.can_afford(5, 5) is True
    assert money.can_afford(6, 5) is True
    assert money.can_afford(4, 5) is False


def test_with_tip():
    assert money.with_tip(20, 3) == 23


def test_to_cents():
    assert money.to_cents(1.239) == 1.24


def test_each_pays():
    assert money.each_pays(9, 2) == 4.5
    with pytest.raises(ValueError, match="must pay"):
        money.each_pays(9, 0)
