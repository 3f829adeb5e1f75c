# A reviser mends a 0.5B backbone's own drafts on MBPP, for one card of 24 GB. It may run the test in the prompt.
# The settings are a starting point: it has not been run on the real weights.
device: cuda
env: {name: mbpp, examples: true}
backbone: {model: dllm-hub/Qwen2.5-Coder-0.5B-Instruct-diffusion-mdlm-v0.1}
decoding: {length: 256, steps: 64, tries: 4}
policy:
  kind: reviser
  model: Qwen/Qwen2.5-Coder-0.5B-Instruct
  reviser: {menu: [deletions, words, lengths, lines, tails]}
grpo: {steps: 300, batch_size: 128, save_every: 10}
