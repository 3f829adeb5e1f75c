# One line of this folder's code is hidden. A small policy learns to choose its length and to pin a few of its tokens,
# called an anchor. A frozen model writes the rest, and the project's own tests judge the result, in a sandbox.
# First run `anchordlm check` on this file. It counts the tasks, and estimates the time, which grows with their number.

# The tasks. Each line of a function that has a test becomes one. Your files are never changed.
env:
  name: python_project
  data: .  # the project's folder, relative to this file
  exclude: [rewards.py]  # add folders or patterns, such as scripts or "*_old.py", to train on a part of the project
  unit: line
  length: unknown  # the models aren't told how long the line is
  test_share: 0.3  # held out for the final table
  validation_share: 0.3  # held out to choose the best checkpoint

# The frozen model. This one suits a CPU. It can fill a line, but it can't write a whole function.
backbone:
  model: answerdotai/ModernBERT-base
decoding:
  length: 12  # the most tokens in a line; raise it if your lines are longer
  steps: 4  # denoising steps; more give better code, and take longer

# The model that is trained. A scorer is a small network that picks a length and an anchor from a menu.
policy:
  kind: scorer
  model: HuggingFaceTB/SmolLM2-135M-Instruct  # stays frozen; its guesses at the line fill the menu
  scorer: {menu: [lengths, guesses], states: false}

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
#   backbone.model=GSAI-ML/LLaDA-1.5 policy.model=Qwen/Qwen2.5-Coder-0.5B-Instruct decoding.length=24 grpo.steps=200
