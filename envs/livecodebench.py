from anchordlm.envs.code_benchmarks import livecodebench as livecodebench  # MOVED
