from anchordlm.core.task import Constraint as Constraint  # noqa  # MOVED
from anchordlm.core.task import PYTHON_KINDS as PYTHON_KINDS  # noqa  # MOVED
