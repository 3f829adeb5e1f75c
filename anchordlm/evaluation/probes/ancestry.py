from anchordlm.evaluation.ancestry import find_targets as find_targets  # noqa  # MOVED
from anchordlm.evaluation.ancestry import plot as plot  # noqa  # MOVED
from anchordlm.evaluation.ancestry import probe as probe  # noqa  # MOVED
