# One line of a Python function is hidden. A small policy learns which few tokens of it to pin, called an anchor,
# and a frozen model writes the rest. The function's tests judge the result, in a sandbox.
# First put your own functions in tasks.jsonl.

# The tasks. Each line of tasks.jsonl has a "prompt", a list of "tests" and a right solution as its "reference".
env:
  name: infill  # makes a task of each line of a reference
  source: code
  data: tasks.jsonl
  holes_per_problem: 4  # the most lines to take from a held-out function
  test_share: 0.4  # held out for the final table
  validation_share: 0.2  # held out to choose the best checkpoint

# The frozen model. This one suits a CPU. It can fill a line, but it can't write a whole function.
backbone:
  model: answerdotai/ModernBERT-base
decoding:
  steps: 4  # denoising steps; more give better code, and take longer

# The model that is trained. A scorer is a small network that picks one anchor, or none, from a menu.
policy:
  kind: scorer
  model: HuggingFaceTB/SmolLM2-135M-Instruct  # stays frozen; its guesses at the line fill the menu
  scorer: {menu: [guesses], states: false}

# The scorer starts from the best of a few fixed rules. GRPO, a kind of reinforcement learning, then raises the reward.
# It needs hundreds of tasks to improve much on that rule. With that many, raise `steps` too.
grpo: {steps: 20, batch_size: 64, scale_rewards: none, validate_every: 10}
rewards:  # the policy is trained on their weighted sum
  - {name: success, weight: 1.0}  # 1 if the tests pass
  - {name: rewards.py:backbone_share, weight: 0.1}

# The rows of the final table: no anchor, the best fixed rule, SmolLM2's guess by itself, and the trained policy.
evaluation:
  arms: [none, untrained, guess_alone, policy]

# For a real diffusion LM on a GPU of 40 GB, add these untuned settings to the command, with a new --out folder:
#   backbone.model=GSAI-ML/LLaDA-1.5 policy.model=Qwen/Qwen2.5-Coder-0.5B-Instruct grpo.steps=200
# To have it write whole functions, start from the recipe llada15_code, which `anchordlm recipes` lists.
