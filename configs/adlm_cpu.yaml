# ADLM from scratch on WikiText-2, for train-backbone: two stages, with rare tokens as the labels.
# The text comes from the hub; for files on disk, set finetune.data.train and finetune.data.test.
backbone:
  model: scratch
  size: {layers: 2, width: 96, heads: 4, vocabulary: 2048}
finetune:
  data: {train: Salesforce/wikitext, config: wikitext-2-v1}
  objective: anchored
  labels: rare
  rare_count: 1  # the paper's 5 is for rows of 1,024 tokens
  anchor_weight: 0.003
  denoiser_layers: 1
  steps: 800
  batch_size: 32
  optimizer: muon
  learning_rate: 5e-3
  save_every: 200
decoding:
  length: 64
  steps: 64
  order: random
  temperature: 1.0
measures:
  rows: 1000
  texts: 200
  judge: openai-community/gpt2
  mauve: true
logging:
  every: 100
