from anchordlm.denoising.first_passes import above_trend as above_trend  # noqa  # MOVED
from anchordlm.denoising.first_passes import confidence_key as confidence_key  # noqa  # MOVED
from anchordlm.denoising.first_passes import first_pass_flops as look_flops  # noqa  # MOVED
