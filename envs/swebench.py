from anchordlm.envs.repositories import swebench as swebench  # noqa  # MOVED
