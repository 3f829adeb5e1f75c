# Dream-Coder on GSM8K, for 1 to 8 GPUs of 40 GB or more.
# The settings are a starting point: it has not been run on the real weights.
extends: diffucoder_math
backbone: {model: Dream-org/Dream-Coder-v0-Instruct-7B}
decoding: {temperature: 0.1}
