# The whole loop on generated tasks, with no download: train a tiny backbone, freeze it, train a policy over it.
seed: 0
env:
  name: generated
backbone:
  model: scratch
  size: {layers: 2, width: 64, heads: 4, window: 2}
  batch_size: 64
finetune:  # AnCoder, whose loss stresses a program's key tokens; nothing is pinned in this stage
  objective: anchored
  denoiser_layers: 1
  steps: 800
  batch_size: 32
  optimizer: muon
  learning_rate: 1.5e-2
  embedding_rate: 3e-3  # at a higher rate, the backbone may never learn to copy its prompt's numbers
  save_every: 200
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
  steps: 500
  batch_size: 32
  optimizer: muon
  learning_rate: 2e-2
  save_every: 250
grpo:
  validate_every: 12
  steps: 60
  batch_size: 48
  group_size: 4
  temperature: 0.7
  optimizer: muon
  learning_rate: 3e-3
  save_every: 30
rewards:
  - {name: success, weight: 1.0}
  - {name: syntax, weight: 0.1}
logging:
  every: 35
