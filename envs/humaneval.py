from anchordlm.envs.code_benchmarks import humaneval as humaneval  # MOVED
from anchordlm.envs.code_benchmarks import humaneval_infilling as humaneval_infilling  # MOVED
from anchordlm.envs.code_benchmarks import humaneval_plus as humaneval_plus  # MOVED
from anchordlm.envs.code_benchmarks import humaneval_x as humaneval_x  # MOVED
