from anchordlm.envs.user_tasks import code as code  # noqa  # MOVED
