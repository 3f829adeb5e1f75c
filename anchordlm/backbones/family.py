from anchordlm.backbones.families import Family as Family  # noqa  # MOVED
