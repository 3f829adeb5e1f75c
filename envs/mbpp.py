from anchordlm.envs.code_benchmarks import mbpp as mbpp  # MOVED
from anchordlm.envs.code_benchmarks import mbpp_plus as mbpp_plus  # MOVED
