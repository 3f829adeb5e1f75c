# GRPO from tests alone teaches a reviser to repair programs, on real weights and 2 CPU cores. Frozen ModernBERT-large
# writes the gaps, and frozen SmolLM2 reads the edits. The faults are planted in MBPP's solutions.
# MBPP comes from the hub; for a copy on disk, add env.data=path/to/mbpp.jsonl.
seed: 0
env:
  name: repair
  source: mbpp
  faults_per_problem: 3
  validation: 150
  test: 500
backbone:
  model: answerdotai/ModernBERT-large
decoding:
  tries: 1
policy:
  kind: reviser
  model: HuggingFaceTB/SmolLM2-360M-Instruct
  reviser:
    hidden: 8
grpo:
  steps: 300
  batch_size: 1024
  group_size: 32
  beta: 0.2  # with no KL penalty it soon stops exploring, and does worse on kinds of fault that it never saw
  validate_every: 100
evaluation:
  arms: [mutations, untrained, warm_start, policy]
  fixed_tasks: 150
