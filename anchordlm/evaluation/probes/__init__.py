from anchordlm.evaluation import ancestry as ancestry  # noqa  # MOVED
