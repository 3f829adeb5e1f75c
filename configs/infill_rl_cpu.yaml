# GRPO from tests alone, on real weights and 2 CPU cores. Frozen ModernBERT-base fills one line of an MBPP solution,
# and isn't told its length. A scorer chooses the length, and whether to pin a span that frozen SmolLM2 suggests.
# MBPP comes from the hub; for a copy on disk, add env.data=path/to/mbpp.jsonl.
seed: 0
env:
  name: infill
  source: mbpp
  length: unknown
  max_program_chars: 160
  holes_per_problem: 3
backbone:
  model: answerdotai/ModernBERT-base
decoding:
  length: 16
  steps: 4
policy:
  kind: scorer
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  scorer:
    menu: [lengths, guesses]
grpo:
  steps: 200
  batch_size: 256
  group_size: 8
  learning_rate: 3e-2
rewards:
  - {name: tests, weight: 1.0}
evaluation:
  arms: [fixed_length, true_length, untrained, warm_start, guess_alone, policy]
  overlap: drop
  tasks: 500
  fixed_tasks: 120
logging:
  every: 25
