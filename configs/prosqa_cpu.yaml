# Purpose: Train a small causal LM from scratch to solve ProsQA with a plain chain of thought.
# Command: train-backbone
# Hardware: 1 CPU core
# Time: 14 minutes
#
# Add env.data=FOLDER, a folder with ProsQA's validation and test files.
# The training tasks are generated to match those files, and the easy ones come first.
extends: prontoqa_cpu
env:
  name: prosqa
  like_data: true
  train: 32000
  easy_share: 0.6
acot:
  short_first_share: 0.6
  drop_steps: true
  steps: 2000
decoding:
  length: 64
rewards:
  - {name: success, weight: 1.0}
  - {name: "anchordlm.envs.logic:right_or_guess", weight: 0}
