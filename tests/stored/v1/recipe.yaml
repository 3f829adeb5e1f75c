seed: 0
device: auto
env:
  name: generated
  train: 3
  validation: 2
  test: 2
backbone:
  model: scratch
  size:
    layers: 1
    width: 16
    heads: 2
    vocabulary: 1024
  dtype: auto
  batch_size: 64
finetune:
  steps: 20
  batch_size: 32
  accumulation: 1
  optimizer: muon
  learning_rate: 0.005
  warmup_share: 0.05
  save_every: 200
  objective: masked_diffusion
decoding:
  length: 44
  steps: 4
  block: null
  order: confidence
  schedule: even
  temperature: 0.0
  snap: 0
policy:
  max_anchors: 1
  max_tokens: 2
  model: scratch
  size:
    layers: 1
    width: 16
    heads: 2
    vocabulary: 1024
  lora: null
warm_start:
  steps: 150
  batch_size: 16
  accumulation: 1
  optimizer: muon
  learning_rate: 0.03
  warmup_share: 0.05
  save_every: 200
  no_anchor_share: 0.05
grpo:
  steps: 2
  batch_size: 8
  accumulation: 1
  optimizer: adamw
  learning_rate: 0.0005
  warmup_share: 0.05
  save_every: 25
  group_size: 8
  temperature: 1.0
  beta: 0.0
  scale_rewards: group
  invalid_penalty: 0.5
rewards:
- name: success
  weight: 1.0
- name: syntax
  weight: 0.1
evaluation:
  arms:
  - none
  - none_full
  - warm_start
  - fixed
  - random_position
  - policy
  - oracle
  split: test
  tasks: null
  fixed_candidates: 2
  fixed_tasks: 100
logging:
  every: 25
  report_to: []
