# Purpose: Train a writer from a reward alone to make ModernBERT-base's reviews positive or negative.
# Command: train
# Hardware: 1 CPU core
# Time: 22 minutes
#
# The writer is DistilGPT2 with LoRA. Half the prompts ask for a positive review, and half for a negative one.
# The tasks have no references.
seed: 0
env:
  name: text
  data: sentiment/prompts.jsonl
backbone:
  model: answerdotai/ModernBERT-base
decoding:
  length: 6
  steps: 2
policy:
  model: distilbert/distilgpt2
  lora: {rank: 16, alpha: 32}
  max_tokens: 3
warm_start:  # teaches only the anchors' format, from random spans of the backbone's drafts, with no reward
  steps: 100
  batch_size: 8
  learning_rate: 2e-3
  search_tasks: 0
  draft_steps: 6  # one token a step, since drafts made in two steps are too poor to take spans from
grpo:
  validate_every: 1000  # more than grpo.steps, so it validates only at the start and the end
  steps: 100
  batch_size: 36
  group_size: 6
  learning_rate: 6e-4
  scale_rewards: batch  # scaling by group can rank an anchor that scores 1 or 0 above one that always scores 0.95
  beta: 0.2  # with no KL penalty, the policy can settle on a common span such as " in the" before it finds a good one
  save_every: 10
rewards:
  - name: sentiment/rewards.py:review
    options: {classifier: distilbert/distilbert-base-uncased-finetuned-sst-2-english, judge: distilbert/distilgpt2}
  # That reward is the product of the next two. With weight 0 they are reported, but not trained on.
  - name: sentiment/rewards.py:sentiment
    weight: 0
    options: {classifier: distilbert/distilbert-base-uncased-finetuned-sst-2-english}
  - name: sentiment/rewards.py:fluency
    weight: 0
    options: {judge: distilbert/distilgpt2}
evaluation:
  arms: [none_tuned, warm_start, fixed, in_prompt, policy]
  fixed_candidates: 8
  fixed_tasks: 40
logging:
  every: 10
