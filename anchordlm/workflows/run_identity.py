from anchordlm.plan.identity import family_code as family_code  # noqa  # MOVED
from anchordlm.store import versions as versions  # noqa  # MOVED
