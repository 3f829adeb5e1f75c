# Purpose: Train a composer to place required words, so that ModernBERT-base writes a sentence around them.
# Command: train
# Hardware: 1 CPU core
# Time: 29 minutes
#
# Each task has three to five words. The composer chooses their order, their forms, the gaps between them and the
# sentence's length. No reward reads a reference.
# CommonGen is downloaded from the hub. To use a copy on disk, add env.data=path/to/folder.
seed: 0
env:
  name: commongen
  train: 160  # with few tasks, later epochs and other seeds find most passes in the cache
backbone:
  model: answerdotai/ModernBERT-base
decoding:
  steps: 3
policy:
  kind: composer
grpo:
  steps: 50
  batch_size: 48
  group_size: 6
  learning_rate: 0.15
  scale_rewards: batch
  validate_every: 50
  validation_tasks: 100
  save_every: 10
rewards:
  - {name: constraints, weight: 60}
  - {name: anchordlm.rewards.prose:fluency, options: {judge: distilbert/distilgpt2}}
evaluation:
  arms: [untrained, policy]
logging:
  every: 5
