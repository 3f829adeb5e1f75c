# The quickstart on a tiny DiffusionGemma: train it from scratch with its own objective, freeze it, and train a policy.
seed: 0
env:
  name: generated
backbone:
  model: scratch
  family: diffusion_gemma
  size: {layers: 3, width: 64, heads: 4}
  batch_size: 64
finetune:
  steps: 1500
  batch_size: 32
  optimizer: muon
  learning_rate: 1e-2
  save_every: 250
decoding:
  length: 44
  steps: 3
policy:
  model: scratch
  size: {layers: 2, width: 64, heads: 4}
  max_tokens: 12
warm_start:
  search_tasks: 600
  no_anchor_share: 0.01
  steps: 900
  batch_size: 32
  optimizer: muon
  learning_rate: 1e-2
  save_every: 100
grpo:
  validate_every: 35
  steps: 70
  batch_size: 64
  group_size: 4
  temperature: 0.7
  learning_rate: 1e-3
  save_every: 35
rewards:
  - {name: success, weight: 1.0}
  - {name: syntax, weight: 0.1}
logging:
  every: 35
