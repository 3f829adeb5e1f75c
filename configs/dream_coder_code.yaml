# Purpose: Train a reviser to repair Dream-Coder 7B's own drafts on MBPP.
# Command: train
# Hardware: 1 to 8 GPUs, 40 GB
# Time: not run
#
# The settings are untuned, since this recipe has not been run on the real weights.
extends: diffucoder_code
backbone: {model: Dream-org/Dream-Coder-v0-Instruct-7B}
decoding: {temperature: 0.1}
