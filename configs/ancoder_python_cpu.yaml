# Purpose: Train a small AnCoder backbone from scratch to write the bodies of Python functions.
# Command: train-backbone
# Hardware: 1 CPU core
# Time: about 33 minutes
#
# The functions come from the standard library. To add your own, set env.data=[stdlib, FOLDER].
# The time is an estimate from the measured time of one step.
extends: ancoder_cpu
env:
  name: python_functions
backbone:
  size: {layers: 3, width: 192, heads: 6, vocabulary: 4096, window: 4}
finetune:
  group_by_length: true
  steps: 4800
  learning_rate: 5e-3
  save_every: 400
decoding:
  length: 256
  steps: 16
  schedule: even
  order: confidence  # on real code this order is far better than anchor_weights
  temperature: 1.0
measures:
  rows: 1000
  draws: 8
  samples: 12
