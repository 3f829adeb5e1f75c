# Purpose: Train a writer to steer Dream-Coder 7B on GSM8K.
# Command: train
# Hardware: 1 to 8 GPUs, 40 GB
# Time: not run
#
# The settings are untuned, since this recipe has not been run on the real weights.
extends: diffucoder_math
backbone: {model: Dream-org/Dream-Coder-v0-Instruct-7B}
decoding: {temperature: 0.1}
