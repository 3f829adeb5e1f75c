from anchordlm.policy.card import TrainingTasks as TrainingTasks  # MOVED
