from anchordlm.plan.reward_checks import Audit as Audit  # noqa  # MOVED
from anchordlm.plan.reward_checks import audit as audit  # noqa  # MOVED
from anchordlm.plan.reward_checks import check_signal as check_signal  # noqa  # MOVED
