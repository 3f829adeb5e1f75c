# Purpose: Train a tiny backbone and its policy in turns.
# Command: train
# Hardware: 1 CPU core
# Time: 6 minutes
#
# In each round the policy trains over the frozen backbone. The backbone is then fine-tuned, with AnCoder's objective,
# on the rollouts that succeeded. One denoising step and short anchors make the tasks too hard for a policy alone.
extends: coupled_grpo_cpu  # for its tasks, its backbone and its rewards
reinforce: null
measures: null
alongside:
  rounds: 3
  steps: 80
  learning_rate: 3e-4
  rollout_share: 1
decoding:
  steps: 1
policy:
  model: scratch
  size: {layers: 2, width: 64, heads: 4}
  max_tokens: 3
warm_start:
  steps: 800
  search_tasks: 0
  batch_size: 32
  optimizer: muon
  learning_rate: 1e-2
  save_every: 200
grpo:
  validate_every: 0  # every round is measured anyway, and the next round starts from its last policy
  steps: 32
  batch_size: 64
  group_size: 8
  learning_rate: 1e-3
  save_every: 10
evaluation:
  arms: [none_tuned, policy]
