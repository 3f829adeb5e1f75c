# GRPO on real weights from a reward alone, sized for 2 CPU cores. DistilGPT2 with LoRA steers frozen ModernBERT-base,
# which continues reviews. Half the prompts ask for a positive one, and half for a negative one. There are no references.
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
warm_start:  # it teaches only the format, on random spans of the backbone's own drafts, and sees no reward
  steps: 100
  batch_size: 8
  learning_rate: 2e-3
  search_tasks: 0
  draft_steps: 6  # one token a step; from the junk of two steps, GRPO learns only to shorten its spans
grpo:
  validate_every: 1000  # so only at the start and the end
  steps: 100
  batch_size: 36
  group_size: 6
  learning_rate: 6e-4
  scale_rewards: batch  # scaled by group, an anchor that scores 1 or 0 can outrank one that always scores 0.95
  beta: 0.2  # with no KL penalty, the policy can settle on a common span such as " in the" before it finds a good one
  save_every: 10
rewards:
  - name: sentiment/rewards.py:review
    options: {classifier: distilbert/distilbert-base-uncased-finetuned-sst-2-english, judge: distilbert/distilgpt2}
  # Its two factors get their own columns, and add nothing to the total.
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
