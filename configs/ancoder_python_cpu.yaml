# AnCoder from scratch on real Python functions, for train-backbone. It writes a function's whole body under its def line.
# The functions are the standard library's; for more, set env.data=[stdlib, FOLDER].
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
  order: confidence  # on real code it is far better than anchor_weights
  temperature: 1.0
measures:
  rows: 1000
  draws: 8
  samples: 12
