#!/usr/bin/env bash
# From the checkout, after scripts/setup: sbatch scripts/slurm.sbatch train llada15_code --out runs/llada
# A job that is requeued resumes from its run folder.
#SBATCH --job-name=anchordlm
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --time=12:00:00
#SBATCH --requeue
set -euo pipefail

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
exec srun .venv/bin/torchrun --nnodes "$SLURM_NNODES" --nproc-per-node gpu \
  --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$first:29500" -m anchordlm "$@"
