"""Text from users and models stays text, wherever it is shown."""

import re

# Control characters but tab and newline, marks that reorder text, lone surrogates, and what XML forbids.
_UNSHOWABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_LONG_MESSAGE = 3000  # characters; none of our own wording is this long
_KEPT = 350  # characters at each end


def visible(text: str) -> str:
    """With each character that can't be shown written as its escape, such as \\x1b."""
    return _UNSHOWABLE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def shortened(message: str) -> str:
    """Cut the middle out of a message that quotes a huge value. Its start names the place, and its end the fix."""
    if len(message) <= _LONG_MESSAGE:
        return message
    return f"{message[:_KEPT]} [... {len(message) - 2 * _KEPT:,} more characters ...] {message[-_KEPT:]}"
