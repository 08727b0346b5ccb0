#!/bin/bash
# Submit with: sbatch examples/train.sbatch python train.py
# The job saves two minutes before its time is up, requeues itself, and resumes, until the run is finished.
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# One supervisor on each node. srun hands it Slurm's warning signal.
srun onward run \
  --nproc "${SLURM_GPUS_ON_NODE:-1}" \
  --nnodes "$SLURM_NNODES" \
  --rdzv-endpoint "$first_node:$((20000 + SLURM_JOB_ID % 10000))" \
  -- "$@"
