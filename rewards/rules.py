from anchordlm.rewards.constraint_checks import length_in as count  # noqa  # MOVED
from anchordlm.rewards.constraint_checks import has_phrase as has_phrase  # noqa  # MOVED
from anchordlm.rewards.constraint_checks import meets_constraint as meets  # noqa  # MOVED
