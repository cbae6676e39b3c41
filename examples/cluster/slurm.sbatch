#!/bin/bash
# Not run on a real SLURM cluster. The strategy finds the workers from srun's variables.
#SBATCH --job-name=fashion
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --requeue
# SIGTERM two minutes before the time limit makes the workers save their place.
#SBATCH --signal=TERM@120

export TF_NUM_INTRAOP_THREADS="$SLURM_CPUS_PER_TASK"
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit --label \
  python examples/fashion_mnist.py --backup_dir="backup-$SLURM_JOB_ID"
