# A 0.5B backbone on MBPP, for one card of 24 GB.
# The settings are a starting point: it has not been run on the real weights.
device: cuda
env: {name: mbpp}
backbone: {model: dllm-hub/Qwen2.5-Coder-0.5B-Instruct-diffusion-mdlm-v0.1}
decoding: {length: 256, steps: 64, snap: 2}
policy: {model: Qwen/Qwen2.5-Coder-0.5B-Instruct, lora: {rank: 16}}
warm_start: {source: rollouts, draft_steps: 256, steps: 300, batch_size: 16, accumulation: 8, learning_rate: 2e-4}
grpo: {steps: 300, batch_size: 64, accumulation: 16, save_every: 10}
