from anchordlm.envs.humaneval import humaneval_x as humaneval_x  # noqa  # MOVED
