from anchordlm.rewards.constraint_checks import code_features as features  # noqa  # MOVED
from anchordlm.rewards.constraint_checks import code_meets as holds  # noqa  # MOVED
