# Purpose: Run the quickstart with the reference solutions hidden from the policy.
# Command: train
# Hardware: 1 CPU core
# Time: 7 minutes
#
# The warm start takes its spans from those of the backbone's own rollouts that pass their tests.
# To try a backbone that opens with a sentence and a code fence, add env.fenced=true decoding.length=64.
extends: quickstart
warm_start:
  source: rollouts
  draft_steps: 64
grpo:
  validate_every: 35
  steps: 140
evaluation:
  arms: [none_tuned, best_of_n, none_full, warm_start, fixed, shuffled, random_position, in_prompt, policy, oracle]
