from anchordlm.envs.repositories import repoqa as repoqa  # noqa  # MOVED
