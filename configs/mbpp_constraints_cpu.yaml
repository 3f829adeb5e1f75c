# Purpose: Train a guesser to help ModernBERT-base fill a line of code that must meet a constraint.
# Command: train
# Hardware: 1 CPU core
# Time: 15 minutes
#
# This is mbpp_guesser_cpu with a constraint on each hidden line, such as "Call sorted." Every arm's prompt states it.
# Only test tasks get constraints on names, so the policy never trains on that kind.
# MBPP is downloaded from the hub. To use a copy on disk, add env.data=path/to/mbpp.jsonl.
seed: 0
env:
  name: infill
  source: mbpp
  max_program_chars: 250
  line_constraints: {kinds: [call, construct], held_out: [name]}
backbone:
  model: answerdotai/ModernBERT-base
decoding:
  steps: 4
policy:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16, alpha: 32}
warm_start:
  steps: 60
  batch_size: 4
  learning_rate: 5e-4
  save_every: 20
grpo:
  steps: 0
evaluation:
  overlap: drop
  arms: [none_tuned, policy]
  tasks: 200
logging:
  every: 20
