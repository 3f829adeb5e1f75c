"""Steer frozen diffusion language models with learned anchors."""

import lazy_loader

from anchordlm.utils import limit_cpu_kernels, stop_unasked_requests

stop_unasked_requests()
limit_cpu_kernels()

# __init__.pyi lists the public names. Each is imported on first use, so that `--help` doesn't wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
