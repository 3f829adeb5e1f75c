from anchordlm.anchortree import ANCHOR_KINDS as ANCHOR_KINDS  # MOVED
from anchordlm.anchortree import MARKDOWN as MARKDOWN  # MOVED
from anchordlm.anchortree import MAX_CHARACTERS as MAX_CHARACTERS  # MOVED
from anchordlm.anchortree import SUFFIXES as SUFFIXES  # MOVED
from anchordlm.anchortree import check_language as check_language  # MOVED
from anchordlm.anchortree import leaves as leaves  # MOVED
from anchordlm.anchortree import parse as parse  # MOVED
