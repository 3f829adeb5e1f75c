from anchordlm.envs.humaneval import humaneval_plus as humaneval_plus  # noqa  # MOVED
from anchordlm.envs.mbpp import mbpp_plus as mbpp_plus  # noqa  # MOVED
