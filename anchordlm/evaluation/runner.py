from anchordlm.evaluation.records import ArmRunner as ArmRunner  # noqa  # MOVED
