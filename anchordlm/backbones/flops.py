from anchordlm.backbones.cost import Cost as Cost  # noqa  # MOVED
