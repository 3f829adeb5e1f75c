"""A reward is a plain function that returns a number. Higher is better. A recipe names it as FILE.py:FUNCTION."""

from difflib import SequenceMatcher


def small_change(task, anchors, text):
    """How like the faulty draft the new text is, from 0 to 1, so that the smaller of two repairs earns more."""
    return SequenceMatcher(None, task.draft, text, autojunk=False).ratio()
