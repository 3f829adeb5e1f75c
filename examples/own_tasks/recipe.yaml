# Your own tasks and your own reward. It is sized to finish in minutes on a CPU, not to learn much.
#   anchordlm train examples/own_tasks/recipe.yaml --out runs/own_tasks
env:
  name: infill # fill one line of each reference; for whole answers, put `name: code` here and drop `source`
  source: code
  data: tasks.jsonl # paths start at this file's folder
  test_share: 0.3
backbone:
  model: answerdotai/ModernBERT-base
decoding:
  steps: 4
  snap: 2
policy:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 8, alpha: 16}
  max_tokens: 3
warm_start:
  steps: 30
  batch_size: 4
  learning_rate: 2e-3
grpo:
  steps: 4
  batch_size: 8
  group_size: 4
  learning_rate: 1e-4
rewards:
  - {name: success, weight: 1.0}
  - {name: my_rewards.py:backbone_share, weight: 0.2}
evaluation:
  fixed_candidates: 4
logging:
  every: 2
