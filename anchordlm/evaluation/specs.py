from anchordlm.evaluation.tasks import EnvSpec as EnvSpec  # noqa  # MOVED
from anchordlm.evaluation.tasks import sample as sample  # noqa  # MOVED
