"""A reward is a plain function that returns a number. Higher is better. A recipe names it as FILE.py:FUNCTION."""


def backbone_share(task, anchors, text):
    """The share of the answer that the backbone wrote, so that the policy gains by pinning less."""
    pinned = sum(len(anchor.text) for anchor in anchors)
    return max(0.0, 1 - pinned / len(text)) if text else 0.0
