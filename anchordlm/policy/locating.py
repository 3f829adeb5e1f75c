from anchordlm.policy.card import describe_own_backbone as describe_own_backbone  # MOVED
from anchordlm.policy.loading import find_policy as find_policy  # MOVED
