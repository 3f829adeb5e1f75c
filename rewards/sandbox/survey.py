from anchordlm.rewards.sandbox.protocol import Findings as Findings  # noqa  # MOVED
