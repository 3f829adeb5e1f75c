# The quickstart with the references hidden from the policy: its warm start takes spans from the backbone's own rollouts
# that pass. For a backbone that opens with a sentence and a fence, add env.fenced=true decoding.length=64.
extends: quickstart
warm_start:
  source: rollouts
  draft_steps: 64
grpo:
  validate_every: 35
  steps: 140
evaluation:
  arms: [none_tuned, best_of_n, none_full, warm_start, fixed, shuffled, random_position, in_prompt, policy, oracle]
