from anchordlm.plan.held_out import left_out_for as left_out_for  # noqa  # MOVED
from anchordlm.plan.held_out import unchecked as unchecked  # noqa  # MOVED
