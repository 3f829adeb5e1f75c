def to_seconds(minutes):
    """Minutes as seconds."""
    return minutes * 60


def to_hours(days):
    """Days as hours."""
    return days * 24


def to_metres(kilometres):
    """Kilometres as metres."""
    return kilometres * 1000


def to_fahrenheit(celsius):
    """Degrees Celsius as Fahrenheit."""
    return celsius * 9 / 5 + 32


def to_percent(share):
    """A share of 1 as a percentage."""
    return share * 100


def speed(distance, time):
    """The distance for each unit of time."""
    return distance / time
