from anchordlm.evaluation.metrics import KS  # noqa  # MOVED
from anchordlm.evaluation.metrics import ar_ness  # noqa  # MOVED
from anchordlm.evaluation.metrics import mean_ar_ness  # noqa  # MOVED
