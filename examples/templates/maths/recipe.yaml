# A small policy learns to pin a part of a problem's working, called an anchor, and a frozen model writes the rest.
# No diffusion model that suits a CPU can do maths, so this recipe first trains a tiny one on these word problems.
# That model can learn only problems as simple as these. For your own, use a real one, as the last comment shows.

# The tasks. Each line of tasks.jsonl has a "prompt", its final "answer", and a worked solution as its "reference".
env:
  name: math
  data: tasks.jsonl
  test_share: 0.15  # held out for the final table
  validation_share: 0.1  # held out to choose the best checkpoint

# The backbone. `finetune` trains it on the references, and then it is frozen.
backbone:
  model: scratch
  size: {layers: 3, width: 64, heads: 4, window: 2}
finetune: {steps: 1600, batch_size: 32, optimizer: muon, learning_rate: 1e-2}
decoding:
  length: 28  # the most tokens in a reply
  steps: 1  # denoising steps; change this first: with 3, this backbone needs no anchor

# The model that is trained. A writer is a language model that writes an anchor and its position.
policy:
  kind: writer
  model: scratch
  size: {layers: 2, width: 64, heads: 4}
  max_tokens: 8  # in an anchor
  bar_answer: true  # an anchor may not hold the final answer

# The policy's training has two stages. The warm start imitates the spans of the references that help the most.
warm_start: {steps: 700, batch_size: 32, optimizer: muon, learning_rate: 1e-2}
# GRPO, a kind of reinforcement learning, then raises the reward.
grpo: {steps: 75, batch_size: 64, group_size: 8, learning_rate: 5e-4, validate_every: 25}
rewards:  # the policy is trained on their weighted sum
  - {name: success, weight: 1.0}  # 1 if the final answer is right
  - {name: rewards.py:right_sums, weight: 0.1}

# The rows of the final table: no anchor, no anchor with the policy's compute spent on better decoding,
# the best single anchor for all tasks, and the trained policy.
evaluation:
  arms: [none, none_tuned, fixed, policy]

# For a real diffusion LM on a GPU of 40 GB, replace this file with the next two lines. Its settings are untuned.
#   extends: llada15_math
#   env: {name: math, data: tasks.jsonl}
