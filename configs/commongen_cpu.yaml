# Several anchors, on real weights and one CPU core. Frozen ModernBERT-base writes a sentence around three to five
# words, and a composer chooses their order, forms and gaps, and the sentence's length. No reward reads a reference.
# CommonGen comes from the hub; for a copy on disk, add env.data=path/to/folder.
seed: 0
env:
  name: commongen
  train: 160  # few, so that later epochs and other seeds find most passes cached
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
