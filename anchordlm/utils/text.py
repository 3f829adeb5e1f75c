from anchordlm.utils.logging import visible as visible  # noqa  # MOVED
