#!/bin/bash
# A training job that saves and requeues itself shortly before each time limit, until it is finished.
#
#   sbatch --nodes=4 --ntasks-per-node=8 --gpus-per-node=8 scripts/train.sbatch \
#       experiment=paper_1_5b data.cache_dir=/cluster/cache run_dir=/cluster/runs/paper
#
# Submit it with freetf's environment active, and with one task for each GPU. Options before the
# script's name replace those below; arguments after it go to `freetf train`.
#
#SBATCH --job-name=freetf
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --output=freetf-%j.log
#SBATCH --open-mode=append
#SBATCH --requeue
# The warning must leave time for one step, a validation, and the save under way plus one more.
#SBATCH --signal=USR1@300

# Any task writes to this file once it has kept some work: a checkpoint, or a piece of the prepared data.
FREETF_PROGRESS_FILE=$(mktemp -p "$PWD" .freetf-progress.XXXXXX || mktemp)
export FREETF_PROGRESS_FILE
trap 'rm -f "$FREETF_PROGRESS_FILE"' EXIT

# Some versions of srun do not inherit --cpus-per-task.
srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" freetf train "$@"
status=$?

# Only the warning leads to a requeue: after an error or scancel, the job stays stopped.
if [ "$status" -eq $((128 + $(kill -l USR1))) ]; then
    if grep -q . "$FREETF_PROGRESS_FILE"; then
        scontrol requeue "$SLURM_JOB_ID"
    else
        echo "error: the warning came before the job had kept any work, so it is not requeued." \
            "Raise --time, or run \`freetf prepare\` with the same arguments first." >&2
    fi
fi
exit "$status"
