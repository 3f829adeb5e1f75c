# Frozen ModernBERT-base fills one line of an MBPP solution, and is told its length. A scorer chooses whether to pin a
# span of one of frozen SmolLM2's guesses. MBPP comes from the hub; for a copy on disk, add env.data=mbpp.jsonl.
seed: 0
env:
  name: infill
  source: mbpp
  max_program_chars: 250
  holes_per_problem: 2
backbone:
  model: answerdotai/ModernBERT-base
decoding:
  steps: 4
policy:
  kind: scorer
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  scorer:
    menu: [guesses]
grpo:
  steps: 200
  batch_size: 256
  group_size: 8
  learning_rate: 3e-2
rewards:
  - {name: tests, weight: 1.0}
evaluation:
  arms: [none_tuned, untrained, warm_start, guess_alone, policy]
  overlap: drop  # one training line is also a test line
  tasks: 500
  fixed_tasks: 60
logging:
  every: 25
