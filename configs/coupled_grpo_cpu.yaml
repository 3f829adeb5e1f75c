# Purpose: Train a tiny backbone, and then improve it with coupled-GRPO on its own rollouts.
# Command: train-backbone
# Hardware: 1 CPU core
# Time: 8 minutes
seed: 0
env:
  name: generated
backbone:
  model: scratch
  size: {layers: 2, width: 96, heads: 4}
  batch_size: 64
finetune:
  objective: anchored
  denoiser_layers: 1
  steps: 1500
  batch_size: 32
  optimizer: muon
  learning_rate: 5e-3
  save_every: 200
reinforce:
  steps: 100
  batch_size: 64
  group_size: 8
  iterations: 1
  learning_rate: 1.5e-4
  beta: 0  # no KL penalty, since at this learning rate its estimate spikes and swamps the gradient
  rollout_steps: 11  # at 5 steps only one sample in a hundred succeeds, which is too few to learn from
decoding:
  length: 44
  steps: 5
rewards:
  - {name: success, weight: 1.0}
  - {name: syntax, weight: 0.1}
measures: {}
logging:
  every: 10
