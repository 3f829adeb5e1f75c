# The quickstart with the references hidden from the policy: its warm start takes spans from the backbone's own rollouts
# that pass. For a backbone that opens with a sentence and a fence, add env.fenced=true decoding.length=64.
extends: quickstart
finetune:
  steps: 900
  batch_size: 48
  learning_rate: 1e-2
  embedding_rate: null
  save_every: 100
warm_start:
  source: rollouts
  draft_steps: 64
  steps: 900
  learning_rate: 1e-2
  save_every: 100
grpo:
  validate_every: 35
  steps: 140
  batch_size: 64
  optimizer: adamw
  learning_rate: 1e-3
  save_every: 35
evaluation:
  arms: [none_tuned, best_of_n, none_full, warm_start, fixed, shuffled, random_position, in_prompt, policy, oracle]
