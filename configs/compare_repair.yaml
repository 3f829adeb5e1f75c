# Purpose: Compare ways to repair HumanEvalFix's programs, with one try and with ten.
# Command: compare
# Hardware: 1 CPU core
# Time: over 2 hours
#
# A masked LM edits each program, and a left-to-right model rewrites it. The time is summed from runs of its parts.
# To add a trained reviser, set policies=[runs/repair]. Arms that need tuning are tuned on faults planted in MBPP.
# Both sets are downloaded from the hub. To use copies on disk, set envs.0.data and envs.0.tune_on.data.
seeds: [0]
envs:
  - name: repair
    source: humanevalfix
    tune_on: {name: repair, source: mbpp, faults_per_problem: 1, validation: 150, test: 1}
backbones:
  - model: answerdotai/ModernBERT-large
  - {model: HuggingFaceTB/SmolLM2-360M-Instruct, engine: transformers, decoding: {length: 768}}
decoding:
  tries: 1
sweeps:
  tries: [10]
sweep_arms: [none, best_of_n, random_spans, mutations, untrained, policy]
evaluation:
  fixed_tasks: 150
probes: null
