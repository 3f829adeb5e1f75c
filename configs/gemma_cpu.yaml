# The quickstart on a tiny DiffusionGemma: train it from scratch with its own objective, freeze it, and train a policy.
extends: quickstart
backbone:
  family: diffusion_gemma
  size: {layers: 3, window: null}
finetune:
  objective: uniform_diffusion
  denoiser_layers: 0
  steps: 1500
  batch_size: 32
  save_every: 250
decoding:
  steps: 3
grpo:
  validate_every: 35
