from anchordlm.training.trl_grpo import AnchorReward as AnchorReward  # MOVED
from anchordlm.training.trl_grpo import anchor_dataset as anchor_dataset  # MOVED
