seed: 0
seeds: null
device: cpu
cache: null
env:
  name: prosqa
  data: /tmp/stored/v10/data/logic
  train: 4
  hops: 2
  distractors: 0
backbone:
  model: scratch
  size:
    layers: 1
    width: 8
    heads: 2
    vocabulary: 300
    window: null
  dtype: float32
  batch_size: null
  family: null
  adapter: null
  chat: null
  quantize: null
  compile: auto
  cuda_graphs: auto
finetune: null
reinforce: null
acot:
  steps: 8
  batch_size: 2
  accumulation: 1
  optimizer: adamw
  learning_rate: 0.03
  warmup_share: 0.05
  save_every: 50
  methods:
  - acot
  slots: 2
  growth_share: 0.6
  drop_steps: false
  short_first_share: 0
anchortree:
  decay: 0.5
alongside: null
measures: null
decoding:
  length: 8
  steps: null
  block: null
  order: confidence
  schedule: even
  temperature: 0.0
  top_p: 1.0
  tempered: false
  suppress_end: null
  eos_penalty: 0.0
  snap: 0
  threshold: null
  cache: null
  trim: false
  remask: null
  remask_rate: null
  loop_start: 0.55
  loop_end: 0.05
  loop_visible: 0.9
  edit_threshold: null
  edit_steps: 16
  resize: null
  entropy_bound: null
  final_temperature: null
  stop_entropy: null
  stable_steps: null
templates: {}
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
  search_tasks: 1000
  search_spans: 8
  source: references
  draft_steps: null
  draft_tasks: 1000
  draft_samples: 4
  draft_temperature: 0.7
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
  validate_every: 50
  validation_tasks: 200
  vllm: null
rewards:
- name: success
  weight: 1.0
  options: {}
  label: null
evaluation:
  split: test
  tasks: null
  fixed_candidates: 16
  fixed_tasks: 100
  overlap: refuse
  arms:
  - none
  - none_tuned
  - none_full
  - warm_start
  - fixed
  - random_position
  - policy
  - oracle
  env: null
logging:
  every: 10
  report_to: []
