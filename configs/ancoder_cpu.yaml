# AnCoder from scratch on the generated tasks, for train-backbone: two stages, with AnchorTree's labels.
# Training stops well before the tasks are mastered, so that objectives can be told apart.
env:
  name: generated
backbone:
  model: scratch
  size: {layers: 2, width: 96, heads: 4}
finetune:
  objective: anchored
  labels: anchortree
  anchor_weight: 0.03
  denoiser_layers: 1
  steps: 600
  batch_size: 32
  optimizer: muon
  learning_rate: 5e-3
  save_every: 200
decoding:
  length: 44
  steps: 22
measures:
  draws: 16
logging:
  every: 100
