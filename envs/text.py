from anchordlm.envs.user_tasks import text as text  # noqa  # MOVED
from anchordlm.envs.user_tasks import read_prompts as read_prompts  # noqa  # MOVED
