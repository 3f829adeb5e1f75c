# A small policy learns to pin a few words, called an anchor, and a frozen model writes the rest.
# Here each sentence must mention its task's topic: a colour, a price or an age.
# First put your own prompts in tasks.jsonl, and your own function in rewards.py. Then check `decoding` below.

# The tasks. Each line of tasks.jsonl has a "prompt", which is text or a list of chat messages, and any other columns.
# <hole> marks a gap to fill. Without it, the reply follows the prompt. Twenty tasks will run, and hundreds are better.
env:
  name: text
  data: tasks.jsonl
  test_share: 0.3  # held out for the final table; tasks with the same "problem" column stay together
  validation_share: 0.15  # held out to choose the best checkpoint

# The frozen model. This one suits a CPU, but it writes only short phrases, and it doesn't follow instructions well.
# It does best when the prompt begins the sentence.
backbone:
  model: answerdotai/ModernBERT-base
decoding:
  length: 6  # the tokens in a reply; raise it if your reward needs longer text
  steps: 2  # denoising steps; raise them with the length, since few steps give poor text

# The model that is trained. A writer is a language model that writes an anchor and its position.
policy:
  kind: writer
  model: distilbert/distilgpt2
  lora: {rank: 16}
  max_tokens: 3  # in an anchor

# Training has two stages. The warm start samples replies, and teaches the policy the spans that earn the most reward.
warm_start:
  source: rollouts
  draft_tasks: 40
  draft_samples: 8  # replies for each task; raise this if your reward is rarely earned
  draft_temperature: 1.0
  draft_steps: 6
  search_spans: 6
  steps: 60
  batch_size: 8
  learning_rate: 3e-3
# GRPO, a kind of reinforcement learning, then raises the reward.
grpo:
  steps: 40  # raise this if the reward is still rising at the end
  batch_size: 24
  group_size: 6
  learning_rate: 5e-4
  scale_rewards: batch
  validate_every: 10
  validation_tasks: 60
rewards:  # to add another, add a line such as `- {name: rewards.py:brevity, weight: 0.5}`
  - {name: rewards.py:reward, weight: 1.0}

# The rows of the final table: no anchor, one anchor for all tasks, and the policy before and after GRPO.
evaluation: {arms: [none, fixed, warm_start, policy], tasks: 200, fixed_candidates: 8, fixed_tasks: 30}

# For a real diffusion LM on a GPU of 40 GB, add these untuned settings to the command, with a new --out folder:
#   backbone.model=GSAI-ML/LLaDA-1.5 policy.model=Qwen/Qwen2.5-0.5B-Instruct
#   decoding.length=128 decoding.steps=32 warm_start.draft_steps=128 grpo.steps=300 grpo.learning_rate=2e-5
