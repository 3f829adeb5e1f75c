# Purpose: Train SmolLM2 as a guesser, without RL, to help ModernBERT-base fill a line of code.
# Command: train
# Hardware: 1 CPU core
# Time: over 30 minutes
#
# The line comes from an MBPP solution. Training takes 7 minutes, and evaluating the arms none and policy takes 23.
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
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16, alpha: 32}
warm_start:
  steps: 100
  batch_size: 4
  learning_rate: 5e-4
  save_every: 25
grpo:
  steps: 0  # no GRPO, since a CPU can't make enough rollouts for it to learn from here
  batch_size: 16
  accumulation: 2
  learning_rate: 1e-4
  save_every: 4
rewards:
  - {name: tests, weight: 1.0}
  - {name: syntax, weight: 0.1}
evaluation:
  arms: [none_matched, none_tuned, policy_alone, guess_alone, policy]
  overlap: drop  # drops the one training line that is also a test line
  tasks: 500
  fixed_candidates: 4
  fixed_tasks: 25
logging:
  every: 20
