# Purpose: Train a reviser from tests alone to repair programs with ModernBERT-large.
# Command: train
# Hardware: 2 CPU cores
# Time: about 90 minutes
#
# The faults are planted in MBPP's solutions. The frozen backbone writes each edit, and frozen SmolLM2 rates it.
# A run has needed up to 13 GiB of memory.
# MBPP is downloaded from the hub. To use a copy on disk, add env.data=path/to/mbpp.jsonl.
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
  beta: 0.2  # with no KL penalty, the policy soon stops exploring, and does worse on new kinds of fault
  validate_every: 100
evaluation:
  arms: [mutations, untrained, warm_start, policy]
  fixed_tasks: 150
