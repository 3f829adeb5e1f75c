# Purpose: Train a reviser to repair LLaDA-1.5's own drafts on MBPP.
# Command: train
# Hardware: 1 to 8 GPUs, 40 GB
# Time: not run
#
# The settings are untuned, since this recipe has not been run on the real weights.
extends: small_code_24gb
backbone: {model: GSAI-ML/LLaDA-1.5}
decoding: {block: 32, suppress_end: last}
