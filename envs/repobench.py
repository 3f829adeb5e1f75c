from anchordlm.envs.repositories import repobench as repobench  # noqa  # MOVED
