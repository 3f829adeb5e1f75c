from anchordlm.rewards.sandbox.protocol import NotPlain as NotPlain  # noqa  # MOVED
from anchordlm.rewards.sandbox.protocol import loads as loads  # noqa  # MOVED
