from anchordlm.training.rows import unlabelled as unlabelled  # noqa  # MOVED
