# LLaDA-1.5 on MBPP, for 1 to 8 GPUs of 40 GB or more.
# The settings are a starting point: it has not been run on the real weights.
extends: small_code_24gb
backbone: {model: GSAI-ML/LLaDA-1.5}
decoding: {block: 32, suppress_end: last}
