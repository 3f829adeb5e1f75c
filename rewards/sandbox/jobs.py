from anchordlm.rewards.sandbox.protocol import Job as Job  # noqa  # MOVED
from anchordlm.rewards.sandbox.protocol import Statements as Statements  # noqa  # MOVED
from anchordlm.rewards.sandbox.protocol import Status as Status  # noqa  # MOVED
from anchordlm.rewards.sandbox.protocol import is_doctest as is_doctest  # noqa  # MOVED
