#!/bin/bash
# From the root of a clone: sbatch examples/cluster/slurm.sbatch [the script's flags]
# The strategy finds the workers from srun's variables.
#SBATCH --job-name=fashion
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# SIGTERM two minutes before the time limit makes the workers save a backup.
#SBATCH --signal=TERM@120

# The secret that keeps strangers out; srun hands it to every task. Where the nodes share your home
# folder you can leave this out, and the key file there serves.
TF_CROSSDEV_JOB=$(python -c "import secrets; print(secrets.token_hex(32))")
export TF_CROSSDEV_JOB
export TF_NUM_INTRAOP_THREADS="$SLURM_CPUS_PER_TASK"
# The backup goes by the job's name, so a job that is submitted again also finds it.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --wait=60 --label \
  python examples/fashion_mnist.py --backup_dir="backup-$SLURM_JOB_NAME" "$@"
status=$?

# SLURM does not requeue a job for its time limit. After scancel, this line is not reached.
if [ "$status" -eq 143 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
