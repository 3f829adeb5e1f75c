from anchordlm.denoising.first_passes import TokenLogProbs as Look  # noqa  # MOVED
from anchordlm.denoising.first_passes import token_log_probs as first_look  # noqa  # MOVED
