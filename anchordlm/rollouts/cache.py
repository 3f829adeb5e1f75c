from anchordlm.rollouts.record_files import Record as Record  # noqa  # MOVED
from anchordlm.rollouts.record_files import Work as Work  # noqa  # MOVED
from anchordlm.rollouts.record_files import fill_records as fill  # noqa  # MOVED
