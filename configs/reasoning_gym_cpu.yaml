# Purpose: Train a tiny backbone and a writer on one kind of reasoning-gym puzzle, with no download.
# Command: train
# Hardware: 1 CPU core
# Time: 4 minutes
#
# It needs `pip install 'anchordlm[reasoning-gym]'`. Each task asks for a palindrome made of five given letters. The
# policy may pin one token, which is about a fifth of the answer, and the backbone writes the rest in two steps.
seed: 0
env:
  name: reasoning_gym
  dataset: palindrome_generation
  size: 10000
  config: {min_length: 5, max_length: 5}
  system_prompt: none
  test_share: 0.05
  validation_share: 0.02
backbone:
  model: scratch
  # This vocabulary just holds the words of the prompt, so most tokens of an answer are single letters.
  size: {layers: 3, width: 64, heads: 4, vocabulary: 425, window: 2}
  batch_size: 64
finetune:
  steps: 1200
  batch_size: 32
  optimizer: muon
  learning_rate: 1e-2
  save_every: 100
decoding:
  length: 6
  steps: 2
policy:
  model: scratch
  size: {layers: 2, width: 64, heads: 4, vocabulary: 425}
  max_tokens: 1
warm_start:
  search_tasks: 0
  no_anchor_share: 0.01
  steps: 800
  batch_size: 32
  optimizer: muon
  learning_rate: 1e-2
  save_every: 100
grpo:
  validate_every: 20
  steps: 80
  batch_size: 64
  group_size: 8
  learning_rate: 1e-3
  save_every: 20
evaluation:
  arms: [none_tuned, none_full, warm_start, shuffled, policy]
logging:
  every: 100
