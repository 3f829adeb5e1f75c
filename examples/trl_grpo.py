"""Train, save and evaluate an anchor policy with TRL's stock trainers. The backbone stays frozen, inside the reward.

Usage: python examples/trl_grpo.py [OUT] [BACKBONE] [POLICY_MODEL] [STEPS]
"""

import sys
from pathlib import Path

import anchordlm  # isort: skip  (ahead of TRL, whose telemetry it turns off)
import torch
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from anchordlm import AnchorReward, Decoding, Hole, Policy, Splits, Task, anchor_dataset

THINGS = ["house", "car", "dress", "wall", "boat", "door", "bird", "book", "chair", "hat", "cake", "lamp", "tent"]
OPENINGS = ["The {} was", "I saw that the {} was", "Her new {} is", "Outside stood a {}, which was"]


def tasks():
    holes = [(thing, Hole(opening.format(thing), ".")) for thing in THINGS for opening in OPENINGS]
    made = [Task(hole.prefix, hole.prefix, hole=hole, language="text", problem=thing) for thing, hole in holes]
    return Splits(train=made[:28], validation=[], test=made[28:])


def variety(task, anchors, text):
    """The reward: the share of the six tokens that are different words. Denoising in parallel tends to repeat."""
    return len({word for word in text.lower().split() if word.isalpha()}) / 6


def main(out="runs/trl_grpo", backbone_name="answerdotai/ModernBERT-base", model="distilbert/distilgpt2", steps=30):
    if Path(out, "policy").exists():
        sys.exit(f"{out} already holds a policy. Name another folder.")
    backbone, decoding, train = anchordlm.load_backbone(backbone_name), Decoding(length=6, steps=2), tasks().train
    policy = Policy.from_model(model, backbone, decoding, lora={"rank": 16}, max_tokens=2)
    on_gpu = torch.cuda.is_available()
    common = {"output_dir": f"{out}/trainer", "use_cpu": not on_gpu, "bf16": on_gpu, "save_strategy": "no"}
    common |= {"per_device_train_batch_size": 16, "max_steps": int(steps), "activation_checkpointing": False}

    # A short supervised warm start teaches the policy how an anchor is written.
    demonstrations = anchor_dataset(backbone, policy, train, demonstrations=16 * int(steps))
    config = SFTConfig(learning_rate=3e-3, **common)
    SFTTrainer(policy.model, config, train_dataset=demonstrations, processing_class=policy.tokenizer).train()

    GRPOTrainer(
        policy.model,
        reward_funcs=AnchorReward(backbone, policy, train, variety),
        args=GRPOConfig(learning_rate=5e-4, max_completion_length=12, disable_dropout=True, **common),
        train_dataset=anchor_dataset(backbone, policy, train),
        processing_class=policy.tokenizer,
    ).train()
    policy.save(f"{out}/policy")

    recipe = {"envs": [tasks], "backbones": [backbone_name], "policies": [f"{out}/policy"], "rewards": [variety]}
    recipe |= {"decoding": decoding, "arms": ["policy"], "probes": None}
    for row in anchordlm.compare(anchordlm.load_comparison(recipe), f"{out}/comparison")["rows"]:
        print(f"{row['arm']}: reward {row['rewards']['total']['mean']:.3f}, p = {row['p_value']:.2g}")


if __name__ == "__main__":
    main(*sys.argv[1:])
