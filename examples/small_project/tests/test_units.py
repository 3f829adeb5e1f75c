from helpers import units


def test_to_seconds():
    assert units.to_seconds(2) == 120


def test_to_hours():
    assert units.to_hours(2) == 48


def test_to_metres():
    assert units.to_metres(3) == 3000


def test_to_fahrenheit():
    assert units.to_fahrenheit(100) == 212
    assert units.to_fahrenheit(0) == 32


def test_to_percent():
    assert units.to_percent(0.5) == 50


def test_speed():
    assert units.speed(9, 2) == 4.5
