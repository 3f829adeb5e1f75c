# Purpose: Train a reviser to improve a tiny backbone's own drafts, with no download.
# Command: train
# Hardware: 1 CPU core
# Time: 4 minutes
#
# The backbone is the quickstart's. The policy sees no reference, and may run no test.
seed: 0
env:
  name: generated
backbone:
  model: scratch
  size: {layers: 2, width: 64, heads: 4, window: 2}
  batch_size: 64
finetune:
  objective: anchored
  denoiser_layers: 1
  steps: 900
  batch_size: 48
  optimizer: muon
  learning_rate: 1e-2
  save_every: 100
decoding:
  length: 44
  steps: 6
  schedule: adaptive
  order: uncertain_anchors
  threshold: 0.95
  tries: 4
policy:
  kind: reviser
  reviser:
    menu: [tails]
grpo:
  steps: 60
  validate_every: 15
