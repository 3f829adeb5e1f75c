# DiffuCoder on MBPP, for 1 to 8 GPUs of 40 GB or more.
# The settings are a starting point: it has not been run on the real weights.
extends: small_code_24gb
backbone: {model: apple/DiffuCoder-7B-cpGRPO}
decoding: {temperature: 0.4, top_p: 0.95}
