from anchordlm.report.summary import reward_changes as reward_changes  # noqa  # MOVED
