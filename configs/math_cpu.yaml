# Purpose: Train a tiny backbone and a writer on generated word problems, with no download.
# Command: train
# Hardware: 1 CPU core
# Time: 8 minutes
#
# An anchor may not hold the final answer, so the backbone still has to write it.
seed: 0
env:
  name: word_problems
backbone:
  model: scratch
  size: {layers: 3, width: 96, heads: 4}
  batch_size: 64
finetune:
  steps: 2500
  batch_size: 32
  optimizer: muon
  learning_rate: 1e-2
  save_every: 200
decoding:
  length: 36
  steps: 3
policy:
  model: scratch
  size: {layers: 2, width: 64, heads: 4}
  max_tokens: 12
  bar_answer: true
warm_start:
  steps: 800
  batch_size: 32
  optimizer: muon
  learning_rate: 1e-2
  save_every: 200
grpo:
  validate_every: 1000  # more than grpo.steps, so it validates only at the start and the end
  steps: 100
  batch_size: 64
  group_size: 8
  learning_rate: 5e-4
  save_every: 25
logging:
  every: 25
