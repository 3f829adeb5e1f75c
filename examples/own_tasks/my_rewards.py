"""A reward is one plain function. The recipe names it as my_rewards.py:backbone_share."""


def backbone_share(task, anchors, text):
    """The share of the answer that the backbone wrote, so that the policy gains by saying less."""
    pinned = sum(len(anchor.text) for anchor in anchors)
    return max(0.0, 1 - pinned / len(text)) if text else 0.0
