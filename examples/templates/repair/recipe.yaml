# A Python function has a fault. A small policy learns which parts of it to keep, and a frozen model writes the gaps.
# The policy may run the function's first test. All its tests judge the result, in a sandbox.
# First put your own functions in tasks.jsonl.

# The tasks. Each line of tasks.jsonl has a "prompt", a list of "tests" and a right solution as its "reference".
# If you have faulty programs of your own, give each line a "draft" too, and "examples": the tests that the policy may
# run. Then delete the four keys below that plant faults.
env:
  name: repair
  data: tasks.jsonl
  test_share: 0.4  # held out for the final table
  validation_share: 0.2  # held out to choose the best checkpoint
  # These plant faults in the references, and say how many.
  source: code
  faults_per_problem: 3
  validation: 24
  test: 48

# The frozen model. This one suits a CPU. answerdotai/ModernBERT-large is the next size up.
backbone:
  model: answerdotai/ModernBERT-base
decoding:
  tries: 1  # how many edits the policy may try; more tries repair more

# The model that is trained. A reviser is a small network that picks an edit from a menu.
policy:
  kind: reviser
  reviser: {hidden: 8}

# The reviser starts from the best of a few fixed rules. GRPO, a kind of reinforcement learning, then raises the reward.
grpo: {steps: 40, batch_size: 256, beta: 0.2, scale_rewards: none, validate_every: 20}
rewards:  # the policy is trained on their weighted sum
  - {name: success, weight: 1.0}  # 1 if the tests pass
  - {name: rewards.py:small_change, weight: 0.1}

# The rows of the final table: the faulty draft, small edits made with no model, the best fixed rule, and the policy.
evaluation:
  arms: [none, mutations, untrained, policy]

# For a real diffusion LM on a GPU of 40 GB, add these untuned settings to the command, with a new --out folder:
#   backbone.model=GSAI-ML/LLaDA-1.5 policy.model=Qwen/Qwen2.5-Coder-0.5B-Instruct grpo.steps=300
