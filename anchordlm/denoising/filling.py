from anchordlm.denoising.masked_sampler import MaskedSampler as Filling  # noqa  # MOVED
