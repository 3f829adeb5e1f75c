# Purpose: Train a writer to steer DiffuCoder 7B on GSM8K.
# Command: train
# Hardware: 1 to 8 GPUs, 40 GB
# Time: not run
#
# The settings are untuned, since this recipe has not been run on the real weights.
device: cuda
env: {name: gsm8k}
backbone: {model: apple/DiffuCoder-7B-cpGRPO}
decoding: {length: 256, steps: 64, snap: 2, temperature: 0.4, top_p: 0.95}
policy: {model: Qwen/Qwen2.5-0.5B-Instruct, lora: {rank: 16}, bar_answer: true}
warm_start: {source: rollouts, draft_steps: 256, steps: 300, batch_size: 16, accumulation: 2, learning_rate: 2e-4}
grpo: {steps: 300, batch_size: 64, accumulation: 4, save_every: 10}
