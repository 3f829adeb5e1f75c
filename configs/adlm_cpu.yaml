# Purpose: Train a tiny anchored diffusion LM (ADLM) from scratch on WikiText-2.
# Command: train-backbone
# Hardware: 1 CPU core
# Time: 6 minutes
#
# The model has two stages: the first predicts a text's rare tokens, and the second predicts all of them.
# The text is downloaded from the hub. To use files on disk, set finetune.data.train and finetune.data.test.
# The time was measured with files on disk.
backbone:
  model: scratch
  size: {layers: 2, width: 96, heads: 4, vocabulary: 2048}
finetune:
  data: {train: Salesforce/wikitext, config: wikitext-2-v1}
  objective: anchored
  labels: rare
  rare_count: 1  # the ADLM paper uses 5, but its rows are 1,024 tokens long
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
