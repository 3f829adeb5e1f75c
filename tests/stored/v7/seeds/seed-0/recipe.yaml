seed: 0
seeds: null
device: auto
cache: null
env:
  name: infill
  source: generated
  train: 3
  validation: 2
  test: 3
  length:
  - 5
  - 9
backbone:
  model: scratch
  size:
    layers: 1
    width: 16
    heads: 2
    vocabulary: 1024
    window: null
  dtype: auto
  batch_size: 64
  family: null
  adapter: null
  chat: null
  quantize: null
  compile: false
  cuda_graphs: false
finetune:
  steps: 60
  batch_size: 32
  accumulation: 1
  optimizer: muon
  learning_rate: 0.03
  warmup_share: 0.05
  save_every: 200
  lora: null
  precision: auto
  activation_checkpointing: false
  objective: anchored
  labels: anchortree
  anchor_weight: 0.03
  rare_count: 5
  denoiser_layers: 0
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
  length: 44
  steps: 5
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
  kind: scorer
  guesses: 0
  model: scratch
  start: null
  scorer:
    menu:
    - name: lengths
      options: {}
    - name: templates
      options:
        texts:
        - '#'
        - ' for'
    states: true
    hidden: 2
  size:
    layers: 1
    width: 16
    heads: 2
    vocabulary: 1024
    window: null
  lora: null
warm_start:
  steps: 150
  batch_size: 8
  accumulation: 1
  optimizer: muon
  learning_rate: 0.03
  warmup_share: 0.05
  save_every: 200
  no_anchor_share: 0.05
  spans: uniform
  search_tasks: 0
  search_spans: 8
  source: references
  draft_steps: null
  draft_tasks: 1000
  draft_samples: 4
  draft_temperature: 0.7
grpo:
  steps: 6
  batch_size: 32
  accumulation: 1
  optimizer: adamw
  learning_rate: 0.1
  warmup_share: 0.05
  save_every: 50
  group_size: 8
  temperature: 1.0
  beta: 0.0
  scale_rewards: group
  invalid_penalty: 0.5
  validate_every: 3
  validation_tasks: 200
  vllm: null
rewards:
- name: success
  weight: 1.0
  options: {}
  label: null
- name: syntax
  weight: 0.1
  options: {}
  label: compiles
evaluation:
  split: test
  tasks: null
  fixed_candidates: 16
  fixed_tasks: 100
  overlap: keep
  arms:
  - policy
  env: null
logging:
  every: 25
  report_to: []
