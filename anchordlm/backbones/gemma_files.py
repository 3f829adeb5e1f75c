from anchordlm.backbones.gemma import new_config as new_config  # noqa  # MOVED
