seed: 0
device: cpu
env:
  name: generated
  train: 3
  validation: 4
  test: 6
backbone:
  model: scratch
  size:
    layers: 1
    width: 16
    heads: 2
    vocabulary: 300
  dtype: auto
  batch_size: null
  family: null
  adapter: null
  chat: null
  quantize: null
  compile: false
  cuda_graphs: false
finetune:
  steps: 20
  batch_size: 4
  accumulation: 1
  optimizer: muon
  learning_rate: 0.005
  warmup_share: 0.05
  save_every: 200
  objective: anchored
  labels: anchortree
  anchor_weight: 0.03
  rare_count: 5
  denoiser_layers: 1
  data: null
  lora: null
  anneal_share: 0.1
  precision: auto
  activation_checkpointing: false
  fsdp: false
anchortree:
  decay: 0.5
alongside: null
measures:
  rows: 500
  draws: 16
  samples: 1
  texts: 0
  judge: openai-community/gpt2-large
  mauve: false
decoding:
  length: 96
  steps: 2
  block: null
  order: confidence
  schedule: even
  temperature: 0.0
  top_p: 1.0
  tempered: false
  suppress_end: null
  snap: 0
  threshold: null
  cache: null
  trim: false
  remask: null
  remask_rate: null
  loop_start: 0.55
  loop_end: 0.05
  loop_visible: 0.9
policy: null
warm_start:
  steps: 200
  batch_size: 16
  accumulation: 1
  optimizer: adamw
  learning_rate: 0.0001
  warmup_share: 0.05
  save_every: 50
  no_anchor_share: 0.05
  spans: uniform
grpo:
  steps: 200
  batch_size: 32
  accumulation: 1
  optimizer: adamw
  learning_rate: 2.0e-05
  warmup_share: 0.05
  save_every: 50
  group_size: 8
  temperature: 1.0
  beta: 0.0
  scale_rewards: group
  invalid_penalty: 0.5
  vllm: null
rewards:
- name: success
  weight: 1.0
evaluation:
  split: test
  tasks: null
  fixed_candidates: 16
  fixed_tasks: 100
  arms:
  - none
  - none_full
  - warm_start
  - fixed
  - random_position
  - policy
  - oracle
  env: null
  overlap: refuse
logging:
  every: 100
  report_to: []
