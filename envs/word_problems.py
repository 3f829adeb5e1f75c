from anchordlm.envs.maths import word_problems as word_problems  # noqa  # MOVED
