"""The records that go into the sampler."""

from anchordlm.core.canvas import Anchor, ProposedAnchors, are_anchors


def test_proposed_anchors_work_as_a_list_and_keep_their_length():
    first, second = Anchor("a", 0), Anchor("b", 3)
    anchors = ProposedAnchors((first,), 6)
    assert (anchors, repr(anchors)) == ([first], repr([first]))
    assert anchors + [second] == [first, second] == [first] + ProposedAnchors([second])  # noqa: RUF005
    anchors.append(second)
    assert (anchors, anchors[1:], anchors.length) == ([first, second], [second], 6)
    assert are_anchors(anchors) and are_anchors(anchors[:1])
