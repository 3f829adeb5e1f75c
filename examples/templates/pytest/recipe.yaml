env:
  name: python_project
  data: .
  exclude: [rewards.py]
  unit: line
  length: unknown
  test_share: 0.3
  validation_share: 0.3
backbone:
  model: answerdotai/ModernBERT-base
decoding:
  length: 12
  steps: 4
policy:
  kind: scorer
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  scorer: {menu: [lengths, guesses], states: false}
grpo: {steps: 20, batch_size: 64, scale_rewards: none, validate_every: 10}
rewards:
  - {name: success, weight: 1.0}
  - {name: rewards.py:backbone_share, weight: 0.1}
evaluation:
  arms: [none, untrained, guess_alone, policy]
