from anchordlm.rollouts.record_files import Record as Record  # noqa  # MOVED
