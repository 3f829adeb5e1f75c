from anchordlm.evaluation.arms import Choice as Choice  # noqa  # MOVED
from anchordlm.evaluation.arms import other_decodings as other_decodings  # noqa  # MOVED
from anchordlm.evaluation.arms import with_choice as with_choice  # noqa  # MOVED
