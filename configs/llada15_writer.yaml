# Purpose: Train a writer to steer LLaDA-1.5 on MBPP, following Qu et al. (arXiv 2610.15097).
# Command: train
# Hardware: 1 to 8 GPUs, 40 GB
# Time: not run
#
# The settings are untuned, since this recipe has not been run on the real weights.
device: cuda
env: {name: mbpp}
backbone: {model: GSAI-ML/LLaDA-1.5}
decoding: {length: 256, steps: 64, snap: 2, block: 32, suppress_end: last}
policy: {model: Qwen/Qwen2.5-Coder-0.5B-Instruct, lora: {rank: 16}}
warm_start: {source: rollouts, draft_steps: 256, steps: 300, batch_size: 16, accumulation: 2, learning_rate: 2e-4}
grpo: {steps: 300, batch_size: 64, accumulation: 4, save_every: 10}
