from anchordlm.evaluation.metrics import pass_at_k  # noqa  # MOVED
