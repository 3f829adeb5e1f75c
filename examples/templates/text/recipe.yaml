env:
  name: text
  data: tasks.jsonl
  test_share: 0.3
  validation_share: 0.15
backbone:
  model: answerdotai/ModernBERT-base
decoding:
  length: 6
  steps: 2
policy:
  kind: writer
  model: distilbert/distilgpt2
  lora: {rank: 16}
  max_tokens: 3
warm_start: {steps: 60, batch_size: 8, learning_rate: 3e-3, search_tasks: 100, search_spans: 3, draft_steps: 6}
grpo: {steps: 20, batch_size: 24, group_size: 6, learning_rate: 5e-4, scale_rewards: batch, validate_every: 10, validation_tasks: 30}
rewards:
  - name: rewards.py:reward
evaluation:
  arms: [none, fixed, warm_start, policy]
  tasks: 100
  fixed_candidates: 8
  fixed_tasks: 30
logging: {every: 5}
