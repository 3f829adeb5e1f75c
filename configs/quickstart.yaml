# Purpose: See the whole loop with no download: train a tiny backbone, freeze it, and train a writer to steer it.
# Command: train
# Hardware: 2 CPU cores
# Time: 2.5 minutes
#
# The tasks are small generated programs. Both models are trained from scratch.
seed: 0
env:
  name: generated
backbone:
  model: scratch
  size: {layers: 2, width: 64, heads: 4, window: 2}
  batch_size: 64
finetune:  # trains the backbone with AnCoder's loss, which stresses a program's key tokens
  objective: anchored
  denoiser_layers: 1
  steps: 900
  batch_size: 48
  optimizer: muon
  learning_rate: 1e-2
  save_every: 100
decoding:
  length: 44
  steps: 5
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
  validate_every: 14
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
