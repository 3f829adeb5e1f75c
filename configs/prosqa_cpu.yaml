# A small causal LM learns a plain chain of thought from scratch, for train-backbone. Add env.data=FOLDER, with ProsQA's
# validation and test files. The training tasks are generated to match them, and easy ones come first.
extends: prontoqa_cpu
env:
  name: prosqa
  like_data: true
  train: 32000
  easy_share: 0.6
acot:
  short_first_share: 0.6
  drop_steps: true
  steps: 2000
decoding:
  length: 64
rewards:
  - {name: success, weight: 1.0}
  - {name: "anchordlm.envs.logic:right_or_guess", weight: 0}
