# Purpose: Compare five masked LMs and a left-to-right model at filling one line of an MBPP solution.
# Command: compare
# Hardware: 2 CPU cores
# Time: 30 minutes
#
# MBPP is downloaded from the hub. To use a copy on disk, add envs.0.data=path/to/mbpp.jsonl.
seeds: [0]
envs:
  - {name: infill, source: mbpp, max_program_chars: 250}
backbones:
  - model: answerdotai/ModernBERT-base
  - model: FacebookAI/roberta-base
  - model: distilbert/distilroberta-base
  - model: FacebookAI/roberta-large
  - model: answerdotai/ModernBERT-large
  - {model: HuggingFaceTB/SmolLM2-135M-Instruct, engine: transformers}
arms: [none]
decoding:
  length: 32  # the most tokens that the left-to-right model may write; a backbone is told the line's length
  steps: 4
sweeps:
  order: [confidence, random]
evaluation:
  tasks: 100
probes: {tasks: 8, spans: 2, positions: 6}
anchors: {max_tokens: 3}
