from anchordlm.policy.proposals import Proposal as Proposal  # noqa  # MOVED
from anchordlm.policy.proposals import canvas_length as canvas_length  # MOVED
from anchordlm.policy.proposals import write_anchors as write_anchors  # MOVED
from anchordlm.policy.proposals import read_proposal as read_proposal  # MOVED
