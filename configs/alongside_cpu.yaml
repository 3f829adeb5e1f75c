# A tiny backbone and policy, trained in turns: in each round the policy trains over the frozen
# backbone, and then the backbone takes AnCoder updates on the rollouts that succeeded. One denoising step and
# short anchors make the tasks hard for a policy alone.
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
  validate_every: 0  # each round is measured anyway, and its last policy goes on
  steps: 32
  batch_size: 64
  group_size: 8
  learning_rate: 1e-3
  save_every: 10
evaluation:
  arms: [none_tuned, policy]
