# LLaDA-1.5 on GSM8K, for 1 to 8 GPUs of 40 GB or more.
# The settings are a starting point: it has not been run on the real weights.
extends: llada15_writer
env: {name: gsm8k}
policy: {model: Qwen/Qwen2.5-0.5B-Instruct, bar_answer: true}
