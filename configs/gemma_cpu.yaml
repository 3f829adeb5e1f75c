# Purpose: Run the quickstart with a tiny DiffusionGemma, whose noise is random tokens and not masks.
# Command: train
# Hardware: 1 CPU core
# Time: 14 minutes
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
