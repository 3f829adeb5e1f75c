# AnCoder from scratch on real Python functions, for train-backbone. It writes a function's whole body under its def line.
# The functions are the standard library's; for more, set env.data=[stdlib, FOLDER].
env:
  name: python_functions
backbone:
  model: scratch
  size: {layers: 3, width: 192, heads: 6, vocabulary: 4096, window: 4}
finetune:
  objective: anchored
  labels: anchortree
  anchor_weight: 0.3
  ramp_share: 0.1
  predict_weights: true
  denoiser_layers: 1
  group_by_length: true
  steps: 4800
  batch_size: 32
  optimizer: muon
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
  samples: 12
logging:
  every: 100
