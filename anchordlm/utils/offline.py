from anchordlm.utils import stop_unasked_requests as stop_unasked_requests  # noqa  # MOVED
