from anchordlm.rewards.programs import NO_ANSWER as NO_ANSWER  # noqa  # MOVED
from anchordlm.rewards.programs import do_nothing as do_nothing  # noqa  # MOVED
