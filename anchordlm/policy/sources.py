from anchordlm.policy.candidates import load_source as load_source  # MOVED
from anchordlm.policy.candidates import source_identity as source_identity  # MOVED
