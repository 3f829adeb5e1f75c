from anchordlm.core.anchor_settings import AnchorLimits as AnchorLimits  # noqa  # MOVED
