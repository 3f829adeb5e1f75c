from anchordlm.evaluation.measures import estimate_nats as estimate_nats  # noqa  # MOVED
from anchordlm.evaluation.measures import perplexity_bound as perplexity_bound  # noqa  # MOVED
