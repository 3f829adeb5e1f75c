from anchordlm.rewards.replies import without_end_tokens as without_end_tokens  # noqa  # MOVED
from anchordlm.rewards.replies import without_thinking as without_thinking  # noqa  # MOVED
