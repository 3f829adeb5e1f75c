def rectangle_area(width, height):
    """The area of a rectangle."""
    return width * height


def rectangle_perimeter(width, height):
    """The perimeter of a rectangle."""
    return 2 * (width + height)


def triangle_area(base, height):
    """The area of a triangle."""
    return base * height / 2


def cube_volume(side):
    """The volume of a cube."""
    return side**3


def diameter(radius):
    """The diameter of a circle."""
    return 2 * radius


def third_angle(a, b):
    """The third angle of a triangle, in degrees."""
    return 180 - a - b
