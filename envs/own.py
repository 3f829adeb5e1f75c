from anchordlm.envs.user_data import UserRecord as OwnRecord  # noqa  # MOVED
from anchordlm.envs.user_data import RowNumber as RowNumber  # noqa  # MOVED
