from anchordlm.policy.base import Policy as Policy  # MOVED
from anchordlm.policy.loading import load_policy as load_policy  # MOVED
