from anchordlm.policy.menu import FEATURES as FEATURES  # MOVED
