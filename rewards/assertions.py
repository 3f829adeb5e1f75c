from anchordlm.rewards.pytest_files import Assertions as Assertions  # noqa  # MOVED
from anchordlm.rewards.parsing import FUNCTION_NODES as FUNCTIONS  # noqa  # MOVED
from anchordlm.rewards.pytest_files import find_assertions as assertions  # noqa  # MOVED
