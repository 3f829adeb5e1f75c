from anchordlm.denoising.masked import MaskedSampler as MaskedSampler  # noqa  # MOVED
