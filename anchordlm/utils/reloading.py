from anchordlm.utils.plugins import search_beside as search_beside  # noqa  # MOVED
from anchordlm.utils.plugins import _folders as _folders  # noqa  # MOVED
