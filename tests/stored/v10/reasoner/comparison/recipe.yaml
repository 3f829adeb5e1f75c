seeds:
- 0
device: cpu
envs:
- name: prosqa
  data: /tmp/stored/v10/data/logic
  train: 4
  hops: 2
  distractors: 0
backbones:
- model: /tmp/stored/v10/reasoner/acot/model
  dtype: float32
  batch_size: null
  label: acot
  engine: transformers
arms:
- none
decoding:
  length: 8
rewards:
- name: success
  weight: 1.0
  options: {}
  label: null
evaluation:
  split: test
  tasks: null
