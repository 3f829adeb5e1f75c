# Repair on HumanEvalFix with one try and with ten: a masked LM's arms beside a left-to-right model that rewrites the
# function. Add a trained reviser with policies=[runs/repair]. Tuned arms choose on faults planted in MBPP.
# Both sets come from the hub; for copies on disk, add envs.0.data=... and envs.0.tune_on.data=path/to/mbpp.jsonl.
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
