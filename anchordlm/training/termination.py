from anchordlm.training.checkpoints import Termination as Termination  # MOVED
