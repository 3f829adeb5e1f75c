seed: 0
seeds: null
device: cpu
cache: null
env:
  name: /tmp/stored/v10/mine.py:words
backbone:
  model: tiny/backbone
  size:
    layers: 2
    width: 64
    heads: 4
    vocabulary: 1024
    window: null
  dtype: float32
  batch_size: null
  family: null
  adapter: null
  chat: null
  quantize: null
  compile: auto
  cuda_graphs: auto
finetune:
  steps: 3
  batch_size: 4
  accumulation: 1
  optimizer: adamw
  learning_rate: 0.01
  warmup_share: 0.05
  save_every: 50
  lora:
    rank: 2
    alpha: 32
  precision: auto
  activation_checkpointing: false
  objective: masked_diffusion
  labels: anchortree
  anchor_weight: 0.03
  ramp_share: 0.0
  predict_weights: false
  rare_count: 5
  denoiser_layers: 0
  coupling: hidden
  group_by_length: false
  data: null
  anneal_share: 0.1
  fsdp: false
reinforce: null
acot: null
anchortree:
  decay: 0.5
alongside: null
measures: null
decoding:
  length: 8
  steps: 2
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
policy:
  max_anchors: 1
  max_tokens: 2
  bar_answer: false
  kind: null
  guesses: 0
  model: tiny/policy
  start: null
  scorer:
    menu:
    - name: lengths
      options: {}
    - name: guesses
      options: {}
    - name: constraints
      options: {}
    - name: tokens
      options: {}
    states: true
    hidden: 0
  size:
    layers: 2
    width: 64
    heads: 4
    vocabulary: 1024
    window: null
  lora:
    rank: 2
    alpha: 32
warm_start:
  steps: 300
  batch_size: 8
  accumulation: 1
  optimizer: adamw
  learning_rate: 0.01
  warmup_share: 0.05
  save_every: 1000
  no_anchor_share: 0.0
  spans: uniform
  search_tasks: 0
  search_spans: 8
  source: references
  draft_steps: null
  draft_tasks: 1000
  draft_samples: 4
  draft_temperature: 0.7
grpo:
  steps: 2
  batch_size: 4
  accumulation: 1
  optimizer: adamw
  learning_rate: 0.001
  warmup_share: 0.05
  save_every: 50
  group_size: 2
  temperature: 1.0
  beta: 0.0
  scale_rewards: group
  invalid_penalty: 0.5
  validate_every: 0
  validation_tasks: 200
  vllm: null
rewards:
- name: success
  weight: 1.0
  options: {}
  label: null
- name: /tmp/stored/v10/mine.py:letters
  weight: 0.5
  options: {}
  label: null
evaluation:
  split: test
  tasks: null
  fixed_candidates: 16
  fixed_tasks: 100
  overlap: refuse
  arms:
  - policy
  env: null
logging:
  every: 1000
  report_to: []
