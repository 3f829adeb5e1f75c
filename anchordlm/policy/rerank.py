from anchordlm.policy.guesses import pin_best_guesses as choose  # noqa  # MOVED
