# Purpose: Train a scorer from tests alone to help ModernBERT-base fill a line of code of known length.
# Command: train
# Hardware: 1 CPU core
# Time: about 3 hours
#
# The line comes from an MBPP solution. The scorer chooses whether to pin a span of one of frozen SmolLM2's guesses.
# MBPP is downloaded from the hub. To use a copy on disk, add env.data=path/to/mbpp.jsonl.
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
  overlap: drop  # drops the one training line that is also a test line
  tasks: 500
  fixed_tasks: 60
logging:
  every: 25
