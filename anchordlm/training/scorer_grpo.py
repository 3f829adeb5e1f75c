from anchordlm.training.policy_trainer import FITTED_TASKS as FITTED_TASKS  # MOVED
