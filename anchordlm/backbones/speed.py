from anchordlm.backbones.loading import compile_layers as compile_layers  # noqa  # MOVED
