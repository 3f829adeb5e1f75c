# The whole loop on generated tasks, with no download: train a tiny backbone, freeze it, train a policy over it.
seed: 0
env:
  name: generated
backbone:
  model: scratch
  size: {layers: 2, width: 96, heads: 4}
  batch_size: 64
finetune:  # AnCoder
  objective: anchored
  denoiser_layers: 1
  steps: 1500
  batch_size: 32
  optimizer: muon
  learning_rate: 5e-3
  save_every: 200
decoding:
  length: 44
  steps: 5
policy:
  model: scratch
  size: {layers: 2, width: 64, heads: 4}
  max_tokens: 12
warm_start:
  steps: 800
  batch_size: 32
  optimizer: muon
  learning_rate: 1e-2
  save_every: 200
grpo:
  steps: 100
  batch_size: 64
  group_size: 8
  learning_rate: 5e-4
  save_every: 25
rewards:
  - {name: success, weight: 1.0}
  - {name: syntax, weight: 0.1}
logging:
  every: 25
