# GRPO from tests alone, on real weights and 2 CPU cores. Frozen ModernBERT-base fills one line of an MBPP solution,
# and isn't told its length. A scorer chooses the length, and whether to pin a span that frozen SmolLM2 suggests.
# MBPP comes from the hub; for a copy on disk, add env.data=path/to/mbpp.jsonl.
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
