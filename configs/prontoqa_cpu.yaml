# Purpose: Train a small causal LM from scratch to solve ProntoQA with a plain chain of thought.
# Command: train-backbone
# Hardware: 1 CPU core
# Time: 20 minutes
#
# Add env.data=FOLDER, a folder with ProntoQA's validation and test files in Coconut's format.
# The training tasks are generated to match those files, and the easy ones come first.
env:
  name: prontoqa
  like_data: true
  train: 64000
  easy_share: 0.7
backbone:
  model: scratch
  size: {layers: 3, width: 128, heads: 8, window: 4}
acot:
  methods: [cot]
  short_first_share: 0.7
  steps: 4000
  batch_size: 16
  optimizer: muon
  learning_rate: 5e-3
  save_every: 500
decoding:
  length: 96
logging:
  every: 100
