# Purpose: Fine-tune ModernBERT-base with AnCoder's objective on the lines of MBPP's solutions.
# Command: train-backbone
# Hardware: 1 CPU core
# Time: 13 minutes
#
# It trains a LoRA adapter and a new denoiser layer.
# MBPP is downloaded from the hub. To use a copy on disk, add env.data=path/to/mbpp.jsonl.
env:
  name: infill
  source: mbpp
  max_program_chars: 250
backbone:
  model: answerdotai/ModernBERT-base
finetune:
  objective: anchored
  labels: anchortree
  denoiser_layers: 1
  lora: {rank: 16, alpha: 32}
  steps: 120
  batch_size: 4
  learning_rate: 2e-4
  save_every: 20
decoding:
  steps: 4
measures:
  rows: 100
  draws: 2
evaluation:
  overlap: drop  # drops the one training line that is also a test line
  tasks: 150
logging:
  every: 20
