# GPT-2 with an anchored chain of thought, a plain one and none, for train-backbone. It is sized for 2 CPU cores, so the
# tasks are generated, and shorter than ProntoQA's own. For those, add env.data=FOLDER env.hops=5 decoding.length=128.
seed: 0
env:
  name: prontoqa
  train: 1000
  hops: 2
  distractors: 0
backbone:
  model: openai-community/gpt2
acot:
  slots: 3
  steps: 100
  batch_size: 4
  learning_rate: 1e-4
  save_every: 25
decoding:
  length: 56
evaluation:
  tasks: 200
