from helpers import shapes


def test_rectangle_area():
    assert shapes.rectangle_area(3, 4) == 12


def test_rectangle_perimeter():
    assert shapes.rectangle_perimeter(3, 4) == 14


def test_triangle_area():
    assert shapes.triangle_area(3, 5) == 7.5


def test_cube_volume():
    assert shapes.cube_volume(2) == 8
    assert shapes.cube_volume(3) == 27


def test_diameter():
    assert shapes.diameter(3) == 6


def test_third_angle():
    assert shapes.third_angle(90, 30) == 60
