from anchordlm.report.formatting import number  # noqa  # MOVED
from anchordlm.report.formatting import points  # noqa  # MOVED
from anchordlm.report.formatting import reward_text  # noqa  # MOVED
