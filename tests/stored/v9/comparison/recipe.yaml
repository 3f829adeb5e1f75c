device: cpu
envs:
- name: generated
  train: 3
  validation: 2
  test: 3
backbones:
- model: /tmp/stored/v9/backbone
  dtype: float32
arms:
- oracle
decoding:
  length: 96
  steps: 2
rewards:
- name: success
- name: /tmp/stored/v9/mine.py:letters
  weight: 0.5
