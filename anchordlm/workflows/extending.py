from anchordlm.store import keep_earlier as keep_earlier  # noqa  # MOVED
from anchordlm.store import free_names as unused_names  # noqa  # MOVED

RESULTS = ("results.json", "rollouts.jsonl")  # TEMPORARY: use store.RESULTS and store.ROLLOUTS
