# Purpose: Train a reviser to repair DiffuCoder 7B's own drafts on MBPP.
# Command: train
# Hardware: 1 to 8 GPUs, 40 GB
# Time: not run
#
# The settings are untuned, since this recipe has not been run on the real weights.
extends: small_code_24gb
backbone: {model: apple/DiffuCoder-7B-cpGRPO}
decoding: {temperature: 0.4, top_p: 0.95}
