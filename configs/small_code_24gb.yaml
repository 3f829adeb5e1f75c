# Purpose: Train a reviser to repair a 0.5B diffusion LM's own drafts on MBPP.
# Command: train
# Hardware: 1 GPU, 24 GB
# Time: not run
#
# The reviser may run the test that the prompt shows.
# The settings are untuned, since this recipe has not been run on the real weights.
device: cuda
env: {name: mbpp, examples: true}
backbone: {model: dllm-hub/Qwen2.5-Coder-0.5B-Instruct-diffusion-mdlm-v0.1}
decoding: {length: 256, steps: 64, tries: 4}
policy:
  kind: reviser
  model: Qwen/Qwen2.5-Coder-0.5B-Instruct
  reviser: {menu: [deletions, words, lengths, lines, tails]}
grpo: {steps: 300, batch_size: 128, save_every: 10}
