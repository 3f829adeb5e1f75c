env:
  name: repair
  source: code
  data: tasks.jsonl
  faults_per_problem: 3
  test: 48
  test_share: 0.4
  validation: 24
  validation_share: 0.2
backbone:
  model: answerdotai/ModernBERT-base
decoding:
  tries: 1
policy:
  kind: reviser
  reviser: {hidden: 8}
grpo: {steps: 40, batch_size: 256, beta: 0.2, scale_rewards: none, validate_every: 20}
rewards:
  - {name: success, weight: 1.0}
  - {name: rewards.py:small_change, weight: 0.1}
evaluation:
  arms: [none, mutations, untrained, policy]
