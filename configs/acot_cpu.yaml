# Purpose: Train GPT-2 with an anchored chain of thought, a plain one and none, and compare the three.
# Command: train-backbone
# Hardware: 1 CPU core
# Time: 26 minutes
#
# The logic tasks are generated, and are shorter than ProsQA's own. To test on ProsQA's files, add
# env.data=FOLDER env.hops=4 env.distractors=14 decoding.length=128.
seed: 0
env:
  name: prosqa
  train: 1000
  hops: 3
  distractors: 2
backbone:
  model: openai-community/gpt2
acot:
  slots: 4  # room for a name and three concepts
  steps: 100
  batch_size: 4
  learning_rate: 1e-4
  save_every: 25
decoding:
  length: 56
evaluation:
  tasks: 200
