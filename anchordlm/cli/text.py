from anchordlm.cli.output import plain  # noqa  # MOVED
