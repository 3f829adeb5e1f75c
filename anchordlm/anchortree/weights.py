from anchordlm.anchortree import in_context as in_context  # noqa  # MOVED
from anchordlm.anchortree import token_weights as token_weights  # noqa  # MOVED
from anchordlm.anchortree import weight as weight  # noqa  # MOVED
from anchordlm.anchortree.syntax import ANCHOR_KINDS as ANCHORS  # noqa  # MOVED
