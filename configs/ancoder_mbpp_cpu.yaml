# AnCoder on real weights and real Python, for train-backbone: ModernBERT-base, with LoRA and a denoiser, learns the
# lines of MBPP's training solutions. MBPP comes from the hub; for a copy on disk, add env.data=path/to/mbpp.jsonl.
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
  overlap: drop  # one training line is also a test line
  tasks: 150
logging:
  every: 20
