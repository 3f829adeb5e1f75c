from anchordlm.rewards.sandbox.protocol import PYTEST_CONFIGURATION as CONFIGURATION  # noqa  # MOVED
