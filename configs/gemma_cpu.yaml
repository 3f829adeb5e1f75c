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
  learning_rate: 1e-2
  embedding_rate: null
  save_every: 250
decoding:
  steps: 3
warm_start:
  steps: 900
  learning_rate: 1e-2
  save_every: 100
grpo:
  validate_every: 35
  steps: 70
  batch_size: 64
  optimizer: adamw
  learning_rate: 1e-3
  save_every: 35
