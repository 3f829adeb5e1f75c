env:
  name: math
  data: tasks.jsonl
  test_share: 0.2
  validation_share: 0.1
backbone:
  model: scratch
  size: {layers: 2, width: 64, heads: 4}
finetune: {steps: 1200, batch_size: 32, optimizer: muon, learning_rate: 1e-2}
decoding:
  length: 28
  steps: 2
policy:
  kind: writer
  model: scratch
  size: {layers: 2, width: 64, heads: 4}
  max_tokens: 8
  bar_answer: true
warm_start: {steps: 500, batch_size: 32, optimizer: muon, learning_rate: 1e-2}
grpo: {steps: 40, batch_size: 64, group_size: 8, learning_rate: 5e-4, validate_every: 20}
rewards:
  - {name: success, weight: 1.0}
  - {name: rewards.py:right_sums, weight: 0.1}
evaluation:
  arms: [none, none_tuned, fixed, policy]
logging: {every: 100}
