# Purpose: Train a writer to steer LLaDA-1.5 on GSM8K.
# Command: train
# Hardware: 1 to 8 GPUs, 40 GB
# Time: not run
#
# The settings are untuned, since this recipe has not been run on the real weights.
extends: llada15_writer
env: {name: gsm8k}
policy: {model: Qwen/Qwen2.5-0.5B-Instruct, bar_answer: true}
