# AnCoder from scratch on the generated tasks, for train-backbone: two stages, with AnchorTree's labels.
# The anchor network also learns to predict those labels, and the backbone decodes by them, with the adaptive schedule.
env:
  name: generated
backbone:
  model: scratch
  size: {layers: 2, width: 64, heads: 4, window: 2}
finetune:
  objective: anchored
  labels: anchortree
  anchor_weight: 0.3
  ramp_share: 0.1
  predict_weights: true
  denoiser_layers: 1
  steps: 3000
  batch_size: 32
  optimizer: muon
  learning_rate: 7e-3
  save_every: 500
decoding:
  length: 44
  steps: 5
measures:
  draws: 16
logging:
  every: 100
