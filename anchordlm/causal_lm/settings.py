from anchordlm.causal_lm.baseline import Endpoint as Endpoint  # MOVED
