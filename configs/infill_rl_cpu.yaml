# Purpose: Train a scorer from tests alone to help ModernBERT-base fill a line of code of unknown length.
# Command: train
# Hardware: 1 CPU core
# Time: 45 minutes
#
# The line comes from an MBPP solution. The scorer chooses its length, and whether to pin a span that frozen SmolLM2
# suggests. The time is for a CPU with bfloat16. In float32 it is about 4 hours.
# MBPP is downloaded from the hub. To use a copy on disk, add env.data=path/to/mbpp.jsonl.
extends: mbpp_infill_cpu
env:
  length: unknown
  max_program_chars: 160
  holes_per_problem: 3
decoding:
  length: 16
policy:
  scorer:
    menu: [lengths, guesses]
evaluation:
  arms: [fixed_length, true_length, untrained, warm_start, guess_alone, policy]
  fixed_tasks: 120
