from anchordlm.denoising.sampler import RolloutCache as Memo  # noqa  # MOVED
from anchordlm.denoising.sampler import sampler_code as sampler_code  # noqa  # MOVED
