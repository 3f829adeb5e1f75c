from anchordlm.denoising.batch import in_batches as in_batches  # noqa  # MOVED
