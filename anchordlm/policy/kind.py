from anchordlm.policy.kinds import PolicyKind as PolicyKind  # MOVED
from anchordlm.policy.kinds import Writer as Writer  # MOVED
