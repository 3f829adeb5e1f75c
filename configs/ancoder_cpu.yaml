# Purpose: Train a tiny AnCoder backbone from scratch on generated programs.
# Command: train-backbone
# Hardware: 1 CPU core
# Time: 4 minutes
#
# The model has two stages, and AnchorTree weights each token by its place in the syntax tree. The first stage also
# learns to predict those weights, so that the sampler can fill the heaviest tokens first.
env:
  name: generated
backbone:
  model: scratch
  size: {layers: 2, width: 64, heads: 4, window: 2}
finetune:
  objective: anchored
  labels: anchortree
  anchor_weight: 0.3
  ramp_share: 0.1
  predict_weights: true
  denoiser_layers: 1
  steps: 3000
  batch_size: 32
  optimizer: muon
  learning_rate: 7e-3
  save_every: 500
decoding:
  length: 44
  steps: 5
measures:
  draws: 16
logging:
  every: 100
