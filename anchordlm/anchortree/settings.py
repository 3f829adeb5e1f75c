from anchordlm.anchortree import AnchorTree as AnchorTree  # noqa  # MOVED
