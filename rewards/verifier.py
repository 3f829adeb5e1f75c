from anchordlm.rewards.execution import Verifier as Verifier  # noqa  # MOVED
