from anchordlm.core.task import Cases as Cases  # noqa  # MOVED
