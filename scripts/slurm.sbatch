#!/usr/bin/env bash
# From the checkout, after scripts/setup: sbatch scripts/slurm.sbatch train llada15_code --out runs/llada
# Ten minutes before its time limit the job saves a checkpoint and requeues itself. It then resumes from its run folder.
# PROCESSES sets the processes on a node, where a backbone needs several GPUs. By default each GPU has one.
#SBATCH --job-name=anchordlm
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --time=12:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

out_of_time=
trap 'out_of_time=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1  # that signals the job's steps, and not this script

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
# From Slurm 22.05 to 23.02, srun doesn't inherit --cpus-per-task.
TORCH_ELASTIC_SHUTDOWN_TIMEOUT=480 srun --cpus-per-task "$SLURM_CPUS_PER_TASK" \
  .venv/bin/torchrun --nnodes "$SLURM_NNODES" --nproc-per-node "${PROCESSES:-gpu}" \
  --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$first:29500" -m anchordlm "$@" &

status=0
wait $! || status=$?
if [ -n "$out_of_time" ]; then
  wait  # the signal has interrupted the first wait
  exec scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
