from anchordlm.rewards.grader import holds_answer as holds_answer  # noqa  # MOVED
