from anchordlm.rewards.verifiers import Harness as Harness  # noqa  # MOVED
from anchordlm.rewards.verifiers import is_patch_task as is_patch  # noqa  # MOVED
from anchordlm.rewards.verifiers import extract_patch as patch_in  # noqa  # MOVED
from anchordlm.rewards.verifiers import with_prediction as submitted  # noqa  # MOVED
