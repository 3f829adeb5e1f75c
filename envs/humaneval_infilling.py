from anchordlm.envs.humaneval import humaneval_infilling as humaneval_infilling  # noqa  # MOVED
